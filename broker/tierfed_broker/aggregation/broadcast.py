"""What each device must download to hold a task's weights: nothing, a patch, or the whole slice."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from tierfed.card import Blob
from tierfed.compression import codec, weight_delta
from tierfed.digests import describe, digest
from tierfed.util.arrays import Floats

Named = tuple[Blob, bytes]
SHORT_RUN = 256


def named(contents: bytes) -> Named:
    return describe(contents), contents


@dataclass(frozen=True)
class BroadcastWeights:
    """Weights that devices start from. Each form of them is encoded once, however many devices take it."""

    values: Floats
    sizes: list[int]
    patches: dict[str, Named] = field(default_factory=dict)

    @cached_property
    def plain(self) -> Named:
        return named(codec.encode(self.values))

    @cached_property
    def whole(self) -> Named:
        return named(weight_delta.encode(self.values, self.sizes))

    @cached_property
    def in_short_runs(self) -> Named:
        """For the C client, which decodes in place and has room for one such run."""
        runs = [min(SHORT_RUN, size - at) for size in self.sizes for at in range(0, size, SHORT_RUN)]
        return named(weight_delta.encode(self.values, runs))

    @cached_property
    def check(self) -> str:
        return digest(self.values.astype("<f4", copy=False).tobytes())


@dataclass(frozen=True)
class WeightPayload:
    whole: Named
    check: str | None = None
    patch: Named | None = None
    held: bool = False
    """The device has these very weights."""

    @property
    def blobs(self) -> dict[str, bytes]:
        return {blob.digest: contents for blob, contents in filter(None, (self.whole, self.patch))}

    @property
    def expected_bytes(self) -> int:
        return 0 if self.held else (self.patch or self.whole)[0].size


class DeltaCache:
    """Keeps the slices that devices were last sent, encoded, and drops the oldest beyond its limit.

    A device that turns out not to hold its slice takes the whole one, so a wrong belief here costs only bytes.
    """

    def __init__(self, compressed: bool, limit: float) -> None:
        self.size = 0
        self._compressed = compressed
        self._limit = limit
        self._sent: dict[tuple[str, str], str] = {}
        self._holders = Counter[str]()
        self._past: dict[str, bytes] = {}

    def parcel(self, device: str, tier: str, start: BroadcastWeights, in_place: bool = False) -> WeightPayload:
        if not self._compressed:
            return WeightPayload(start.plain)
        before = self._sent.get((device, tier))
        self._sent[device, tier] = start.check
        patch = self._patch(start, before) if before and before != start.check else None
        self._remember(start, before)
        return WeightPayload(
            start.in_short_runs if in_place else start.whole, start.check, patch, held=before == start.check
        )

    def _patch(self, start: BroadcastWeights, before: str) -> Named | None:
        if before not in start.patches and before in self._past:
            held = weight_delta.decode(self._past[before], len(start.values))
            start.patches[before] = named(weight_delta.encode(start.values, start.sizes, held))
        patch = start.patches.get(before)
        return patch if patch and patch[0].size < start.whole[0].size else None

    def _remember(self, start: BroadcastWeights, before: str | None) -> None:
        self._holders[start.check] += 1
        if start.check not in self._past:
            self._past[start.check] = start.whole[1]
            self.size += start.whole[0].size
        if before:
            self._holders[before] -= 1
            if not self._holders[before]:
                del self._holders[before]
                self.size -= len(self._past.pop(before, b""))
        while self.size > self._limit:
            self.size -= len(self._past.pop(next(iter(self._past))))
