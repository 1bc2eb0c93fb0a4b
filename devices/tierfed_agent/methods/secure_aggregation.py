"""The device's side of secure aggregation (Bonawitz et al., 2017), with one instance for each band.

    keys -> the roster;  shares -> the others' shares;  masked vector -> the survivors;  shares that unmask

A band is the weights that a tier has beyond the next narrower one in the round. Only the devices that hold it mask it.

The protocol starts once the device has trained, so one that fails in training is no dropout.
Its keys are never stored.
"""

import secrets
from dataclasses import replace
from io import BytesIO

import numpy as np

from tierfed.errors import ProtocolError, RunError
from tierfed.privacy import shamir
from tierfed.privacy.bands import (
    KEY_BYTES,
    MOST_MEMBERS,
    SHARE_BYTES,
    TAG_BYTES,
    Band,
    bands_of,
    decode_members,
    sealed_size,
)
from tierfed.privacy.contributors import contributors, would_expose
from tierfed.privacy.keys import Channel, KeyPair, own_mask
from tierfed.privacy.pass_sums import PassSums
from tierfed.privacy.words import Layout
from tierfed.protocol import upload
from tierfed.screening.findings import is_odd
from tierfed.submodels.runs import Runs
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array
from tierfed_agent.tasks.asking import Ask, Asking
from tierfed_agent.tasks.compress import privatised, residual_owner, update_of, update_runs
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Draft, Outcome


class Member:
    """One device's cryptography in one round. Call `keys`, `share`, `mask` and `reveal`, in that order and each once.

    Members are numbered by their place in the roster. Member `n` holds each Shamir share at `x = n + 1`, since the
    secret itself lies at 0.
    """

    def __init__(self, level: int, sums_by_class: bool = False) -> None:
        """`level` is the place of the device's tier, from 0 for the narrowest. It holds the bands up to that level.

        With `sums_by_class`, the difference between two bands' sums must not give a device away either.
        """
        self._level = level
        self._sums_by_class = sums_by_class
        self._sealing = KeyPair(_secret())
        """Encrypts the shares that pass through the gateway."""
        self._masking = [KeyPair(_secret()) for _ in range(level + 1)]
        """For each band, the key that pairwise masks come from."""
        self._seeds = [_secret() for _ in range(level + 1)]
        """For each band, the seed of the device's own mask."""
        self._held: dict[tuple[int, int], list[int]] = {}
        """By a band's level and a member, this device's share of that member's seed and of its key."""

    def keys(self) -> bytes:
        """Return the public keys, from which the gateway makes the roster."""
        return b"".join(pair.public for pair in (self._sealing, *self._masking))

    def share(self, roster: bytes) -> bytes:
        """Split each band's seed and key into shares, and return them, sealed for each other member."""
        self._read_roster(BytesIO(roster))
        own = self._own
        outbox = dict.fromkeys(self._channels_to, b"")
        for band in self.bands:
            polynomials = self._polynomials(band)
            self._held[band.level, own] = [shamir.value_at(points, own + 1) for points in polynomials]
            for member in band.holders:
                if band.is_sent(own, member):
                    for points in polynomials:
                        outbox[member] += shamir.to_bytes(shamir.value_at(points, member + 1))
        sealed = (self._channels_to[member].seal(shares) for member, shares in outbox.items() if shares)
        return b"\0" + b"".join(sealed)

    def contributes_to(self, band: Band) -> bool:
        """Say whether the device's sums go into this band, or zeros in their place."""
        return not self._sums_by_class or self._own in contributors(self._all_bands)[band]

    def mask(self, inbox: bytes, vectors: list[Array]) -> bytes:
        """Take the others' shares, add the masks to the vector of each band in place, and return the masked vector."""
        self._sharers, sealed = decode_members(inbox, self._count)
        self._require(self._sharers)
        others = self._sharers - {self._own}
        self._take_shares(others, BytesIO(sealed))
        for band, vector in zip(self.bands, vectors, strict=True):
            vector += own_mask(self._seeds[band.level], len(vector))
            for member in band.among(others):
                vector += self._masking[band.level].pair_mask(self._publics[band.level, member], len(vector))
        return np.concatenate(vectors).astype("<u4").tobytes()

    def reveal(self, listed: bytes) -> bytes:
        """Return the share of each survivor's seed and of each dropout's key, and never both of one member."""
        members, _ = decode_members(listed, self._count)
        survivors = members & self._sharers
        self._require(survivors)
        shares = []
        for band in self.bands:
            for member in band.among(self._sharers):
                seed_share, key_share = self._held[band.level, member]
                shares.append(seed_share if member in survivors else key_share)
        return b"".join(map(shamir.to_bytes, shares))

    def _polynomials(self, band: Band) -> list[dict[int, int]]:
        """Return the points that fix the polynomial of the band's seed, and those that fix the one of its key.

        Some members' shares need not be sent, because both ends draw them from their channel.
        """
        seed_points = {0: self._seeds[band.level]}
        key_points = {0: self._masking[band.level].secret}
        for member in band.holders:
            if member != self._own and not band.is_sent(self._own, member):
                seed_points[member + 1], key_points[member + 1] = self._channels_to[member].drawn_shares(band.level)
        return [seed_points, key_points]

    def _take_shares(self, senders: set[int], sealed: BytesIO) -> None:
        """Open the shares that were sent to this device, and draw those that were not."""
        for member in sorted(senders):
            channel = self._channels_from[member]
            size = sealed_size(self.bands, member, self._own)
            opened = BytesIO(channel.open(sealed.read(size)) if size else b"")
            for band in self.bands:
                if member not in band.holders:
                    continue
                if band.is_sent(member, self._own):
                    self._held[band.level, member] = shamir.from_bytes(opened.read(2 * SHARE_BYTES))
                else:
                    self._held[band.level, member] = channel.drawn_shares(band.level)

    def _read_roster(self, roster: BytesIO) -> None:
        """Read the number of members, this device's place, every member's level, and the others' public keys."""
        self._count, self._own = roster.read(2).ljust(2, b"\0")
        levels = roster.read(self._count)
        self._all_bands = bands_of(levels)
        self.bands = [band for band in self._all_bands if self._own in band.holders]
        if not self.bands or len(levels) < self._count or levels[self._own] != self._level:
            raise ProtocolError("the roster has too few devices, or not this one")
        self._channels_to: dict[int, Channel] = {}
        self._channels_from: dict[int, Channel] = {}
        self._publics: dict[tuple[int, int], bytes] = {}
        """By a band's level and a member, that member's public key for pairwise masks."""
        ours = self._sealing.public
        for member in range(self._count):
            if member == self._own:
                continue
            theirs = roster.read(KEY_BYTES)
            agreed = self._sealing.agree(theirs)
            self._channels_to[member] = Channel(agreed, ours, theirs)
            self._channels_from[member] = Channel(agreed, theirs, ours)
            for band in self.bands:
                if member in band.holders:
                    self._publics[band.level, member] = roster.read(KEY_BYTES)

    def _require(self, members: set[int]) -> None:
        """Refuse to go on unless the members include this device, and reach the threshold of each of its bands."""
        if self._own not in members or any(len(band.among(members)) < band.threshold for band in self.bands):
            raise ProtocolError("too few devices are left to hide its update")
        if self._sums_by_class and would_expose(self._all_bands, members):
            raise ProtocolError("too few devices are left to hide its classes")


def deliver_masked(context: TaskContext, draft: Draft) -> Asking[Outcome]:
    """Send the update, and whatever else the draft has that adds up, as one masked vector, in three exchanges.

    None of the draft's sections is sent. The upload holds only the shares that unmask the sum.
    """
    task = context.task
    tiers = context.model.tiers
    norms = draft.norms
    if not norms.keys() >= set(task.measured_tiers):
        raise RunError(f"{context.meter.stopped} before it had norm statistics")
    if is_odd(draft.outcome.finding):  # The statistics of odd data get no weight in the sum.
        norms = {tier: NormStatistics(0, statistics.moments) for tier, statistics in norms.items()}

    update = update_of(context, draft.weights) if draft.change is None else draft.change
    runs = update_runs(context)
    residual = context.state.residual
    vote = 0.0
    if task.bound:
        update, vote = privatised(task, update)
    if task.feedback:
        residual = residual.owed_to(residual_owner(context))
        residual.add_to(update, runs)

    member = Member(tiers[::-1].index(context.tier), sums_by_class=task.features)
    largest_answer = 64 + MOST_MEMBERS * (1 + KEY_BYTES + TAG_BYTES + 2 * SHARE_BYTES * len(tiers))
    roster = yield Ask(member.keys(), largest_answer)
    inbox = yield Ask(member.share(roster), largest_answer)

    vectors = []
    unsent = np.zeros_like(update)
    for band in member.bands:
        layout = Layout(context.model, band, task, context.schema.outputs)
        is_sent = runs.among(Runs.of(layout.coordinates))
        passes = _pass_sums(draft) if member.contributes_to(band) else None
        vectors.append(layout.encode(task.masked * update[is_sent], norms, vote, draft.classes, passes))
        is_unsent = runs.among(Runs.of(layout.held)) & ~is_sent
        unsent[is_unsent] = task.feedback * update[is_unsent]
    if task.feedback:
        residual = residual.replaced(runs, unsent)

    outcome = replace(draft.outcome, sections={}, residual=residual)
    survivors = yield Ask(member.mask(inbox, vectors), largest_answer, outcome.as_pending(context))
    shares = member.reveal(survivors)
    if shares:
        outcome.sections[upload.SHARES] = shares
    return outcome


def _pass_sums(draft: Draft) -> PassSums:
    """Return what a `count`, `sum` or `gradient` task has summed. Of odd data, only the labels are counted."""
    if is_odd(draft.outcome.finding):
        return PassSums(draft.census)
    return PassSums(draft.census, draft.norms, draft.features, draft.fit, draft.outcome.loss)


def _secret() -> int:
    return secrets.randbelow(shamir.PRIME)
