"""Shamir's secret sharing (1979), over the largest prime field whose elements fit 32 bytes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod

PRIME = 2**256 - 189
BYTES = 32


def value_at(points: Mapping[int, int], x: int) -> int:
    """Evaluate the polynomial of least degree through the points at `x`. The secret is its value at 0."""
    return sum(map(int.__mul__, _lagrange(tuple(points), x), points.values())) % PRIME


@lru_cache(maxsize=256)
def _lagrange(places: tuple[int, ...], x: int) -> Sequence[int]:
    """Return the value at `x` of each place's Lagrange basis polynomial."""
    whole = prod(x - place for place in places)
    return [whole // (x - place) * weight % PRIME for place, weight in zip(places, _weights(places), strict=True)]


@lru_cache(maxsize=16)
def _weights(places: tuple[int, ...]) -> Sequence[int]:
    """Return the barycentric weight of each place."""
    return [pow(prod(place - other for other in places if other != place), -1, PRIME) for place in places]


def to_bytes(element: int) -> bytes:
    return element.to_bytes(BYTES, "little")


def from_bytes(contents: bytes) -> list[int]:
    return [int.from_bytes(contents[at : at + BYTES], "little") for at in range(0, len(contents), BYTES)]
