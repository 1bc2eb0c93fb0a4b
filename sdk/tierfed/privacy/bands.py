"""Who takes part in which instance of secure aggregation. Both sides work it out from the members' tiers.

A band is the weights that a tier has beyond the next narrower one in the round, and its holders are the members of
that width or more. Members are numbered from 0, and tiers by their level: 0 is the narrowest.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

FEWEST_SURVIVORS = 3
MOST_MEMBERS = 255
KEY_BYTES = 32
SHARE_BYTES = 32
TAG_BYTES = 16


@dataclass(frozen=True)
class Band:
    """One instance of secure aggregation: the weights that a tier adds to the next narrower one, and who holds them."""

    level: int
    below: int
    """The level of the band within it, or -1."""
    holders: tuple[int, ...]

    @property
    def threshold(self) -> int:
        """The shares that recover a secret: two thirds of the holders', which leaves room for 30% to drop out."""
        return max(FEWEST_SURVIVORS, -(-2 * len(self.holders) // 3))

    def among(self, members: Collection[int]) -> list[int]:
        """Return the holders that are among these members."""
        return [holder for holder in self.holders if holder in members]

    def is_sent(self, sender: int, receiver: int) -> bool:
        """Say whether the sender's share for this receiver has to be sent.

        A secret and `threshold - 1` drawn shares fix the polynomial. Only the other shares must travel.
        """
        if sender not in self.holders or receiver not in self.holders:
            return False
        return (self.holders.index(receiver) - self.holders.index(sender)) % len(self.holders) >= self.threshold


def bands_of(levels: Sequence[int]) -> list[Band]:
    """Return the bands for members of these levels, narrowest first.

    A band with too few holders is left out, and its weights stay as they are.
    """
    bands: list[Band] = []
    for level in sorted(set(levels)):
        holders = tuple(member for member, own in enumerate(levels) if own >= level)
        if len(holders) >= FEWEST_SURVIVORS:
            bands.append(Band(level, bands[-1].level if bands else -1, holders))
    return bands


def sealed_size(bands: Sequence[Band], sender: int, receiver: int) -> int:
    """Return the bytes of the encrypted shares that one member sends to another."""
    sent = sum(band.is_sent(sender, receiver) for band in bands)
    if not sent:
        return 0
    return 2 * SHARE_BYTES * sent + TAG_BYTES


def encode_members(members: Collection[int], count: int) -> bytes:
    """Encode a set of members as a bitmap of `count` bits."""
    return sum(1 << member for member in members).to_bytes((count + 7) // 8, "little")


def decode_members(blob: bytes, count: int) -> tuple[set[int], bytes]:
    """Return the set of members with which a blob starts, and the bytes that follow it."""
    size = (count + 7) // 8
    bits = int.from_bytes(blob[:size], "little")
    return {member for member in range(count) if bits >> member & 1}, blob[size:]
