"""What each device must download to hold a task's weights: nothing, a patch, or the whole slice."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from tierfed.card import Blob
from tierfed.compression import codec, weight_delta
from tierfed.compression.weight_delta import CompactWeights
from tierfed.digests import describe, digest
from tierfed.util.arrays import Floats

Named = tuple[Blob, bytes]
"""A blob's digest and size, with its contents."""
SHORT_RUN = 256
"""The most weights that the C client can decode at a time."""
FEWEST_CACHED = 16
"""Weights are cached in their compact form if so many would fit. Others are encoded, which is smaller but slower."""


def named(contents: bytes) -> Named:
    """Return the contents, together with the digest and size that name them."""
    return describe(contents), contents


@dataclass(frozen=True)
class BroadcastWeights:
    """Weights that devices start from. Each form of them is encoded once, however many devices take it."""

    values: Floats
    sizes: list[int]
    """The number of weights in each tensor."""
    patches: dict[str, Named] = field(default_factory=dict)
    """The patches that lead to these weights, by the `check` of the weights that they apply to."""

    @cached_property
    def plain(self) -> Named:
        """The weights without compression."""
        return named(codec.encode(self.values))

    @cached_property
    def compact(self) -> CompactWeights:
        return CompactWeights(self.values, self.sizes)

    @cached_property
    def whole(self) -> Named:
        """The weights, compressed tensor by tensor."""
        return named(self.compact.encode())

    @cached_property
    def in_short_runs(self) -> Named:
        """The weights, compressed in short runs for the C client, which decodes in place with room for one run."""
        runs = [min(SHORT_RUN, size - at) for size in self.sizes for at in range(0, size, SHORT_RUN)]
        return named(weight_delta.encode(self.values, runs))

    @cached_property
    def check(self) -> str:
        """The digest of the decoded weights, which is the same whichever form they came in."""
        return digest(self.values.astype("<f4", copy=False).data)


@dataclass(frozen=True)
class WeightPayload:
    """The forms in which one device may download its task's weights."""

    whole: Named
    check: str | None = None
    patch: Named | None = None
    held: bool = False
    """Whether the device has these very weights already."""

    @property
    def blobs(self) -> dict[str, bytes]:
        """The contents that the device may pull, by digest."""
        return {blob.digest: contents for blob, contents in filter(None, (self.whole, self.patch))}

    @property
    def expected_bytes(self) -> int:
        """The size of the download, if the device still holds what it was last sent."""
        if self.held:
            return 0
        blob, _ = self.patch or self.whole
        return blob.size


class DeltaCache:
    """A cache of the slices that devices were last sent, to make patches from. Beyond its limit it drops the oldest.

    A device that turns out not to hold its slice takes the whole one, so a wrong belief here costs only bytes.
    """

    def __init__(self, compressed: bool, limit: float) -> None:
        self.size = 0
        """The bytes that the cache holds."""
        self._compressed = compressed
        self._limit = limit
        self._sent: dict[tuple[str, str], str] = {}
        """By device and tier, the `check` of the weights that were last sent."""
        self._holders = Counter[str]()
        """By `check`, the number of devices that hold those weights."""
        self._past: dict[str, CompactWeights | bytes] = {}
        """By `check`, the weights, oldest first."""

    def payload_for(self, device: str, tier: str, start: BroadcastWeights, in_place: bool = False) -> WeightPayload:
        """Return the payload that brings a device to the weights `start`, and note that it will hold them.

        `in_place` is for the C client, which needs short runs.
        """
        if not self._compressed:
            return WeightPayload(start.plain)
        before = self._sent.get((device, tier))
        self._sent[device, tier] = start.check
        held = before == start.check
        patch = self._patch(start, before) if before and not held else None
        self._remember(start, before)
        whole = start.in_short_runs if in_place else start.whole
        return WeightPayload(whole, start.check, patch, held=held)

    def _patch(self, start: BroadcastWeights, before: str) -> Named | None:
        """Return a patch from the weights `before`, if they are still cached and it is smaller than the whole."""
        if before not in start.patches and before in self._past:
            held = self._past[before]
            if isinstance(held, bytes):
                held = CompactWeights(weight_delta.decode(held, len(start.values)), start.sizes)
            if held.sizes == start.sizes:  # The C client's weights may have further tensors.
                start.patches[before] = named(start.compact.encode(held))
        patch = start.patches.get(before)
        return patch if patch and patch[0].size < start.whole[0].size else None

    def _remember(self, start: BroadcastWeights, before: str | None) -> None:
        """Cache the weights `start`, and drop the weights `before` once no device holds them."""
        self._holders[start.check] += 1
        if start.check not in self._past:
            is_small = FEWEST_CACHED * start.compact.nbytes <= self._limit
            self._past[start.check] = start.compact if is_small else start.whole[1]
            self.size += _size(self._past[start.check])
        if before:
            self._holders[before] -= 1
            if not self._holders[before]:
                del self._holders[before]
                self.size -= _size(self._past.pop(before, b""))
        while self.size > self._limit:
            oldest = next(iter(self._past))
            self.size -= _size(self._past.pop(oldest))


def _size(cached: CompactWeights | bytes) -> int:
    return len(cached) if isinstance(cached, bytes) else cached.nbytes
