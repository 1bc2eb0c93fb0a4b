"""The gateway's part in secure aggregation: it relays keys and shares, sums masked words, and strips the masks."""

from collections.abc import Collection, Sequence
from io import BytesIO

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.privacy import shamir
from tierfed.privacy.bands import KEY_BYTES, SHARE_BYTES, Band, bands_of, encode_members, sealed_size
from tierfed.privacy.keys import KeyPair, own_mask
from tierfed.util.arrays import Array


def keys_size(level: int) -> int:
    """One key for sealing shares, and one for each band that a device of this level could hold."""
    return KEY_BYTES * (level + 2)


class Unmasking:
    def __init__(self, keys: Sequence[bytes]) -> None:
        """Each member's public keys. There are fewer of them for a narrower tier."""
        self._keys = [[one[at : at + KEY_BYTES] for at in range(0, len(one), KEY_BYTES)] for one in keys]
        self._levels = bytes(len(one) - 2 for one in self._keys)
        self.bands = bands_of(self._levels)
        self._sealed: dict[int, dict[int, bytes]] = {}
        self._sums: dict[Band, Array] = {}
        self._survivors: set[int] = set()
        self._revealed: dict[int, dict[tuple[Band, int], int]] = {}

    def bands_held(self, member: int) -> list[Band]:
        return [band for band in self.bands if member in band.holders]

    def short_band(self, members: Collection[int]) -> Band | None:
        return next((band for band in self.bands if len(band.among(members)) < band.threshold), None)

    def roster(self, member: int) -> bytes:
        parts = [bytes([len(self._keys), member]), self._levels]
        for other, (sealing, *masking) in enumerate(self._keys):
            if other != member:
                parts += [sealing, *(masking[band.level] for band in self.bands_held(member) if other in band.holders)]
        return b"".join(parts)

    def shares_size(self, member: int) -> int:
        return 1 + sum(sealed_size(self.bands, member, other) for other in range(len(self._keys)))

    def take_shares(self, member: int, blob: bytes) -> None:
        sealed = BytesIO(blob[1:])
        others = range(len(self._keys))
        self._sealed[member] = {other: sealed.read(sealed_size(self.bands, member, other)) for other in others}

    def inbox(self, member: int, sharers: Collection[int]) -> bytes:
        """Those who shared, and then left, are forgotten."""
        self._sealed = {sender: self._sealed[sender] for sender in sorted(sharers)}
        return encode_members(sharers, len(self._keys)) + b"".join(one[member] for one in self._sealed.values())

    def take_words(self, member: int, blob: bytes, lengths: Sequence[int]) -> None:
        parts = np.split(np.frombuffer(blob, "<u4"), np.cumsum(lengths)[:-1])
        for band, words in zip(self.bands_held(member), parts, strict=True):
            self._sums[band] = self._sums.get(band, np.uint32(0)) + words
        self._survivors.add(member)

    def survivors(self) -> bytes:
        return encode_members(self._survivors, len(self._keys))

    def revealed_size(self, member: int) -> int:
        return SHARE_BYTES * len(self._asked(member))

    def take_revealed(self, member: int, blob: bytes) -> None:
        if len(blob) != self.revealed_size(member):
            raise ProtocolError("it revealed the wrong number of shares")
        self._revealed[member] = dict(zip(self._asked(member), shamir.from_bytes(blob), strict=True))

    def unmasked(self, band: Band) -> Array:
        """The sum of the survivors' words."""
        total = self._sums[band].copy()
        helpers = band.among(self._revealed)[: band.threshold]
        for member in band.among(self._sealed):
            secret = shamir.value_at({helper + 1: self._revealed[helper][band, member] for helper in helpers}, 0)
            if member in self._survivors:
                total -= own_mask(secret, len(total))
                continue
            for other in band.among(self._survivors):
                total += KeyPair(secret).pair_mask(self._keys[other][1 + band.level], len(total))
        return total

    def _asked(self, member: int) -> list[tuple[Band, int]]:
        return [(band, other) for band in self.bands_held(member) for other in band.among(self._sealed)]
