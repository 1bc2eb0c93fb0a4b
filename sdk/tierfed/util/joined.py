"""A blob that is never put together whole, since most of it is in memory already as an array."""

from collections.abc import Sequence

Piece = bytes | memoryview


class Joined:
    """Pieces of bytes that are measured and sliced as if they were one."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = [memoryview(piece).cast("B") for piece in pieces if len(piece)]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        found = []
        for piece in self.pieces:
            found.append(piece[max(start, 0) : max(stop, 0)])
            start -= len(piece)
            stop -= len(piece)
        return b"".join(found)
