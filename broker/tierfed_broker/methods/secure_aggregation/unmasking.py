"""The gateway's part in secure aggregation: it relays keys and shares, sums masked vectors, and unmasks them."""

from collections.abc import Collection, Sequence
from io import BytesIO

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.privacy import shamir
from tierfed.privacy.bands import KEY_BYTES, SHARE_BYTES, Band, bands_of, encode_members, sealed_size
from tierfed.privacy.keys import KeyPair, own_mask
from tierfed.util.arrays import Array


def keys_size(level: int) -> int:
    """Return the bytes of a member's public keys: one to seal shares, and one for each band that it could hold."""
    return KEY_BYTES * (level + 2)


def _split_keys(blob: bytes) -> list[bytes]:
    return [blob[at : at + KEY_BYTES] for at in range(0, len(blob), KEY_BYTES)]


class Unmasking:
    """The gateway's state in one round of secure aggregation. Members are known by their numbers, from 0."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        """Start from each member's public keys. There are fewer of them for a narrower tier."""
        self._keys = [_split_keys(blob) for blob in keys]
        """For each member, its sealing key and then a masking key for each level."""
        self._levels = bytes(len(member_keys) - 2 for member_keys in self._keys)
        self.bands = bands_of(self._levels)
        self._sealed: dict[int, dict[int, bytes]] = {}
        """The encrypted shares, by sender and then by receiver."""
        self._sums: dict[Band, Array] = {}
        """For each band, the sum of the masked vectors modulo 2**32."""
        self._survivors: set[int] = set()
        """The members whose masked vectors are in the sums."""
        self._revealed: dict[int, dict[tuple[Band, int], int]] = {}
        """The shares that each member has revealed, by band and by the member whose secret they are of."""

    def bands_held(self, member: int) -> list[Band]:
        return [band for band in self.bands if member in band.holders]

    def short_band(self, members: Collection[int]) -> Band | None:
        """Return a band that has too few holders among these members to be unmasked, if there is one."""
        return next((band for band in self.bands if len(band.among(members)) < band.threshold), None)

    def roster(self, member: int) -> bytes:
        """Encode what a member needs to begin: its number, all members' levels, and the others' keys that it uses."""
        parts = [bytes([len(self._keys), member]), self._levels]
        for other, (sealing_key, *masking_keys) in enumerate(self._keys):
            if other != member:
                parts.append(sealing_key)
                parts += [masking_keys[band.level] for band in self.bands_held(member) if other in band.holders]
        return b"".join(parts)

    def shares_size(self, member: int) -> int:
        """Return the bytes of the note in which a member sends its encrypted shares."""
        return 1 + sum(sealed_size(self.bands, member, other) for other in range(len(self._keys)))

    def take_shares(self, member: int, blob: bytes) -> None:
        """Keep a member's encrypted shares, to pass each on to its receiver."""
        sealed = BytesIO(blob[1:])
        others = range(len(self._keys))
        self._sealed[member] = {other: sealed.read(sealed_size(self.bands, member, other)) for other in others}

    def inbox(self, member: int, sharers: Collection[int]) -> bytes:
        """Encode who the sharers are, and their shares for this member. Those who shared and left are forgotten."""
        self._sealed = {sender: self._sealed[sender] for sender in sorted(sharers)}
        shares = b"".join(by_receiver[member] for by_receiver in self._sealed.values())
        return encode_members(sharers, len(self._keys)) + shares

    def take_masked_vectors(self, member: int, blob: bytes, lengths: Sequence[int]) -> None:
        """Add a member's masked vectors to the sums. `lengths` has the number of entries for each of its bands."""
        vectors = np.split(np.frombuffer(blob, "<u4"), np.cumsum(lengths)[:-1])
        for band, vector in zip(self.bands_held(member), vectors, strict=True):
            self._sums[band] = self._sums.get(band, np.uint32(0)) + vector
        self._survivors.add(member)

    def survivors(self) -> bytes:
        """Encode the set of members whose masked vectors have arrived."""
        return encode_members(self._survivors, len(self._keys))

    def revealed_size(self, member: int) -> int:
        """Return the bytes of the shares that a member must reveal."""
        return SHARE_BYTES * len(self._asked(member))

    def take_revealed(self, member: int, blob: bytes) -> None:
        """Keep the shares that a member has revealed."""
        if len(blob) != self.revealed_size(member):
            raise ProtocolError("it revealed the wrong number of shares")
        self._revealed[member] = dict(zip(self._asked(member), shamir.from_bytes(blob), strict=True))

    def unmasked(self, band: Band) -> Array:
        """Return the sum of the survivors' vectors for a band, with the masks taken off."""
        total = self._sums[band].copy()
        revealers = band.among(self._revealed)[: band.threshold]
        for member in band.among(self._sealed):
            shares = {revealer + 1: self._revealed[revealer][band, member] for revealer in revealers}
            secret = shamir.value_at(shares, 0)
            if member in self._survivors:  # The secret is the seed of its own mask.
                total -= own_mask(secret, len(total))
            else:  # It dropped out. The secret is its private key, which gives the pairwise masks that did not cancel.
                for other in band.among(self._survivors):
                    total += KeyPair(secret).pair_mask(self._keys[other][1 + band.level], len(total))
        return total

    def _asked(self, member: int) -> list[tuple[Band, int]]:
        """Return the band and the owner of each secret of which a member must reveal its share, in order."""
        return [(band, other) for band in self.bands_held(member) for other in band.among(self._sealed)]
