"""Long arrays as the gateway stores them: in pieces, each named by its digest.

A save writes only the pieces that are new, and needs memory for only one at a time. Arrays that are the same, as a
tier's newest and promoted models often are, share theirs.
"""

import sqlite3
import weakref
from collections.abc import Iterable
from struct import Struct
from typing import NamedTuple

import msgspec
import numpy as np

from tierfed.compression.weight_delta import as_integers
from tierfed.digests import digest
from tierfed.util.arrays import Floats

_PIECE = 1 << 16
"""The values in every piece but an array's last. It is part of the stored format."""
_HEADER = Struct("<?bxx")  # whether the values are int16, and the exponent of their unit
_SHORTS = np.iinfo(np.int16)


class _Listing(NamedTuple):
    """What an array's own part holds: its length, and the digests of its pieces."""

    length: int
    pieces: list[str]


class PieceWriter:
    """Writes the long arrays of one save. A read-only array that it has written before is not read again."""

    def __init__(self, stored: Iterable[str] = ()) -> None:
        """`stored` has the digests of the pieces that the database holds."""
        self._stored = set(stored)
        self._used = set[str]()
        self._known: dict[int, tuple[weakref.ref[Floats], _Listing]] = {}
        """The read-only arrays that have been written, by their `id`."""

    def following(self) -> "PieceWriter":
        """Return the writer of the next save. If that save fails, this one still holds."""
        writer = PieceWriter(self._stored)
        for key, (array, listing) in self._known.items():
            if array() is not None and self._stored.issuperset(listing.pieces):
                writer._known[key] = (array, listing)
        return writer

    def write(self, array: Floats, database: sqlite3.Connection) -> bytes:
        """Add the array's pieces that the database lacks, and return their listing."""
        known = self._known.get(id(array))
        if known and known[0]() is array:
            _, listing = known
        else:
            flat = array.astype(np.float32, copy=False).ravel()
            names = [self._add(_encode(flat[at : at + _PIECE]), database) for at in range(0, len(flat), _PIECE)]
            listing = _Listing(len(flat), names)
            if not array.flags.writeable:
                self._known[id(array)] = (weakref.ref(array), listing)
        self._used.update(listing.pieces)
        return msgspec.json.encode(listing)

    def delete_unused(self, database: sqlite3.Connection) -> None:
        """Delete the pieces that no array of this save has."""
        database.executemany("DELETE FROM pieces WHERE digest = ?", [(name,) for name in self._stored - self._used])
        self._stored = self._used

    def _add(self, piece: bytes, database: sqlite3.Connection) -> str:
        name = digest(piece)
        if name not in self._stored:
            database.execute("REPLACE INTO pieces VALUES (?, ?)", (name, piece))
            self._stored.add(name)
        return name


def read_pieces(listing: bytes, database: sqlite3.Connection) -> Floats:
    """Put an array together, or raise ValueError. It is read-only."""
    length, names = msgspec.json.decode(listing, type=_Listing)
    array = np.empty(length, np.float32)
    for start, name in zip(range(0, length, _PIECE), names, strict=True):
        (piece,) = database.execute("SELECT contents FROM pieces WHERE digest = ?", (name,)).fetchone() or (b"",)
        if digest(piece) != name:
            raise ValueError("a piece of an array does not match its checksum")
        are_integers, exponent = _HEADER.unpack_from(piece)
        values = np.frombuffer(piece, "<i2" if are_integers else "<f4", offset=_HEADER.size)
        array[start : start + _PIECE] = values * np.float32(2.0**exponent) if are_integers else values
    array.flags.writeable = False
    return array


def _encode(values: Floats) -> bytes:
    """Encode a piece without loss. That of a quantized model mostly fits integers of two bytes."""
    may_be_quantized = not values[:16].view(np.uint32).astype(np.uint8).any()  # Their last bits would be zero.
    if may_be_quantized and (quantized := as_integers(values)):
        integers, exponent = quantized
        if _SHORTS.min <= integers.min() and integers.max() <= _SHORTS.max:
            return _HEADER.pack(True, exponent) + integers.astype("<i2").data
    return _HEADER.pack(False, 0) + values.astype("<f4", copy=False).data
