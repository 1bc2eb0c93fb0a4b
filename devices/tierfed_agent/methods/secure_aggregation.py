"""The device's side of secure aggregation (Bonawitz et al., 2017), with one instance for each band.

    keys -> the roster;  shares -> the others' shares;  masked words -> the survivors;  shares that unmask

It starts once the device has trained, so one that fails in training is no dropout. Its keys are never stored.
"""

import secrets
from collections.abc import Callable, Mapping
from io import BytesIO

import numpy as np

from tierfed.errors import ProtocolError, RunError
from tierfed.privacy import shamir
from tierfed.privacy.bands import KEY_BYTES, MOST_MEMBERS, SHARE_BYTES, TAG_BYTES, bands_of, decode_members, sealed_size
from tierfed.privacy.keys import Channel, KeyPair, own_mask
from tierfed.privacy.words import Layout
from tierfed.scoring.classes import ClassCounts
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array, Floats
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import Pending
from tierfed_agent.tasks.asking import Ask, Asking
from tierfed_agent.tasks.compress import change_of, owner, privatised, shared_coordinates
from tierfed_agent.tasks.context import TaskContext


class Member:
    """The cryptography. Its methods are called in the order in which they stand, and each once."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._sealing = KeyPair(_secret())
        self._masking = [KeyPair(_secret()) for _ in range(level + 1)]
        self._seeds = [_secret() for _ in range(level + 1)]
        self._held: dict[tuple[int, int], list[int]] = {}
        """By a band's level and a member, this device's share of that member's seed and of its key."""

    def keys(self) -> bytes:
        return b"".join(pair.public for pair in (self._sealing, *self._masking))

    def share(self, roster: bytes) -> bytes:
        self._read(BytesIO(roster))
        own = self._own
        sent = dict.fromkeys(self._channels, b"")
        for band in self.bands:
            drawn = {
                member + 1: self._channels[member][0].drawn_shares(band.level)
                for member in band.holders
                if member != own and not band.is_sent(own, member)
            }
            hidden = self._seeds[band.level], self._masking[band.level].secret
            curves = [{0: secret} | {x: pair[at] for x, pair in drawn.items()} for at, secret in enumerate(hidden)]
            self._held[band.level, own] = [shamir.value_at(curve, own + 1) for curve in curves]
            for member in (member for member in band.holders if band.is_sent(own, member)):
                sent[member] += b"".join(shamir.to_bytes(shamir.value_at(curve, member + 1)) for curve in curves)
        return b"\0" + b"".join(self._channels[member][0].seal(one) for member, one in sent.items() if one)

    def mask(self, inbox: bytes, words: list[Array]) -> bytes:
        """The words of each of its bands."""
        self._sharers, rest = decode_members(inbox, self._count)
        self._require(self._sharers)
        sealed = BytesIO(rest)
        own = self._own
        for member in sorted(self._sharers - {own}):
            channel = self._channels[member][1]
            size = sealed_size(self.bands, member, own)
            sent = BytesIO(channel.open(sealed.read(size)) if size else b"")
            for band in (band for band in self.bands if member in band.holders):
                self._held[band.level, member] = (
                    shamir.from_bytes(sent.read(2 * SHARE_BYTES))
                    if band.is_sent(member, own)
                    else channel.drawn_shares(band.level)
                )
        for band, masked in zip(self.bands, words, strict=True):
            masked += own_mask(self._seeds[band.level], len(masked))
            for member in band.among(self._sharers - {own}):
                masked += self._masking[band.level].pair_mask(self._publics[band.level, member], len(masked))
        return np.concatenate(words).astype("<u4").tobytes()

    def reveal(self, listed: bytes) -> bytes:
        """Of a survivor's seed, or a dropout's key, and never both."""
        self._require(survivors := decode_members(listed, self._count)[0] & self._sharers)
        shares = (
            self._held[band.level, member][member not in survivors]
            for band in self.bands
            for member in band.among(self._sharers)
        )
        return b"".join(map(shamir.to_bytes, shares))

    def _read(self, roster: BytesIO) -> None:
        self._count, self._own = count, own = roster.read(2).ljust(2, b"\0")
        levels = roster.read(count)
        self.bands = [band for band in bands_of(levels) if own in band.holders]
        if not self.bands or len(levels) < count or levels[own] != self._level:
            raise ProtocolError("the roster has too few devices, or not this one")
        self._channels: dict[int, tuple[Channel, Channel]] = {}
        """To each other member, and from it."""
        self._publics: dict[tuple[int, int], bytes] = {}
        for member in (member for member in range(count) if member != own):
            ends = self._sealing.public, roster.read(KEY_BYTES)
            agreed = self._sealing.agree(ends[1])
            self._channels[member] = Channel(agreed, *ends), Channel(agreed, *ends[::-1])
            self._publics |= {
                (band.level, member): roster.read(KEY_BYTES) for band in self.bands if member in band.holders
            }

    def _require(self, members: set[int]) -> None:
        if self._own not in members or any(len(band.among(members)) < band.threshold for band in self.bands):
            raise ProtocolError("too few devices are left to hide its update")


def aggregate(
    context: TaskContext,
    trained: Floats,
    norms: Mapping[str, NormStatistics],
    classes: ClassCounts | None,
    residual: Residual,
    pending: Callable[[bytes, Residual], Pending],
) -> Asking[Pending]:
    """`pending` makes the task's outcome, from the shares that it reveals and the residual that is left."""
    task = context.task
    tiers = context.model.tiers
    if norms.keys() != set(task.measured_tiers):
        raise RunError(f"{context.meter.stopped} before it had norm statistics")
    update = change_of(context, trained)
    within = 0.0
    coordinates = shared_coordinates(context)
    if task.bound:
        update, within = privatised(task, update)
    if task.feedback:
        residual = residual.owed_to(owner(task))
        update += residual.at(coordinates)
    member = Member(tiers[::-1].index(context.tier))
    most = 64 + MOST_MEMBERS * (1 + KEY_BYTES + TAG_BYTES + 2 * SHARE_BYTES * len(tiers))
    shares = member.share((yield Ask(member.keys(), most)))
    inbox = yield Ask(shares, most)
    words = []
    left = np.zeros_like(update)
    for layout in (Layout(context.model, band, task, context.schema.outputs) for band in member.bands):
        sent = np.searchsorted(coordinates, layout.coordinates)
        words.append(layout.encode(task.masked * update[sent], norms, within, classes))
        waiting = np.isin(coordinates, np.setdiff1d(layout.held, layout.coordinates, assume_unique=True))
        left[waiting] = task.feedback * update[waiting]
    residual = residual.replaced(coordinates, left) if task.feedback else residual
    survivors = yield Ask(member.mask(inbox, words), most, pending(b"", residual))
    return pending(member.reveal(survivors), residual)


def _secret() -> int:
    return secrets.randbelow(shamir.PRIME)
