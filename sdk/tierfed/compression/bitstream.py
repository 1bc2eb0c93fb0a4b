"""What every encoding is made of: bit planes, Golomb-Rice lists, and sets of positions.

A list's quotients and each bit of its remainders lie apart, so that it decodes in a few passes over plain arrays.
"""

from math import ceil, log, log2
from struct import Struct
from typing import Any

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.util.arrays import Array, Floats, Indices, Mask

BLOCK = 32
"""Large entries cluster in some layers and rows, so a list may have a Rice parameter for each so many numbers."""
UNARY_BITS = 3
"""The most unary bits for each number, on average. Any more, and the next Rice parameter would be shorter."""
_PARAMETER_BITS = 5
_IN_BLOCKS = 1 << _PARAMETER_BITS
_COUNT = Struct("<I")
_PLACE_VALUES = 1 << np.arange(32, dtype=np.uint32)


def whole_bytes(bits: int) -> int:
    return (bits + 7) // 8


def planes(numbers: Array, width: int) -> bytes:
    """Encode numbers of `width` bits as bit planes: bit 0 of every number, then bit 1, and so on."""
    return np.packbits(_bit_planes(numbers, width)).tobytes()


def rice_list(numbers: Array) -> bytes:
    """Encode numbers in a Golomb-Rice code, with one parameter, or one for each block if that is shorter.

    An empty list takes no bytes.
    """
    count = len(numbers)
    if not count:
        return b""
    largest = int(numbers.max())
    blocks = np.zeros((-(-count // BLOCK), BLOCK), np.min_scalar_type(largest))
    blocks.ravel()[:count] = numbers
    numbers = blocks.ravel()[:count]
    widths = np.arange(largest.bit_length() + 1)
    quotients = _quotient_sums(blocks, largest)
    bits_as_one_list = quotients.sum(axis=1) + widths * count
    bits_by_block = quotients + widths[:, None] * BLOCK
    if bits_as_one_list.min() <= bits_by_block.min(axis=0).sum() + _PARAMETER_BITS * len(blocks) + 8:
        parameter = int(bits_as_one_list.argmin())
        return bytes([parameter]) + planes(numbers, parameter) + _unary(numbers >> parameter)
    parameters = bits_by_block.argmin(axis=0)
    is_used = widths[: parameters.max()] < parameters[:, None]
    remainders = _bit_planes(blocks, int(parameters.max())).swapaxes(0, 1)[is_used]
    head = bytes([_IN_BLOCKS]) + planes(parameters, _PARAMETER_BITS) + np.packbits(remainders).tobytes()
    return head + _unary(numbers >> np.repeat(parameters.astype(blocks.dtype), BLOCK)[:count])


def _quotient_sums(blocks: Array, largest: int) -> Array:
    """Return, for each Rice parameter and each block, the sum of the block's quotients."""
    sums = np.zeros((largest.bit_length() + 1, len(blocks)), np.int64)
    quotients = np.array(blocks.T, np.min_scalar_type(BLOCK * largest), order="C")  # Long rows add up quickly.
    for row in sums[:-1]:
        row[:] = quotients.sum(axis=0, dtype=quotients.dtype)
        quotients >>= 1
    return sums


def _unary(numbers: Array) -> bytes:
    """Encode each number as that many zeros, and a one."""
    ends = np.add(numbers, 1, dtype=np.intp, casting="unsafe")
    ends[0] -= 1
    np.cumsum(ends, out=ends)
    bits = np.zeros(ends[-1] + 1, np.uint8)
    bits[ends] = 1
    return np.packbits(bits).tobytes()


def _bit_planes(numbers: Array, width: int) -> Array:
    bits = np.empty((width, *numbers.shape), np.uint8)
    for place in range(width):
        np.right_shift(numbers, place, out=bits[place], casting="unsafe")
    bits &= 1
    return bits


def position_set(chosen: Mask) -> bytes:
    """Encode a set of positions by its gaps.

    Whichever are fewer are listed: the positions chosen, or those left out.
    """
    count = int(np.count_nonzero(chosen))
    if count == len(chosen):
        return _COUNT.pack(count)
    return _COUNT.pack(count) + _gaps(np.flatnonzero(chosen if 2 * count <= len(chosen) else ~chosen))


def sparse_set(positions: Indices) -> bytes:
    """Encode ascending positions as `position_set` does, if they are at most half of all."""
    return _COUNT.pack(len(positions)) + _gaps(positions)


def _gaps(positions: Indices) -> bytes:
    gaps = positions.copy()
    gaps[1:] -= positions[:-1]
    gaps[1:] -= 1
    return rice_list(gaps)


def signed_list(integers: Array) -> bytes:
    """Encode integers other than zero as a Rice list of `2 * (magnitude - 1) + sign`, where 1 means negative."""
    codes = np.abs(integers)
    codes -= 1
    codes += codes
    codes |= integers < 0
    return rice_list(codes)


def _signed(codes: Array) -> Floats:
    """Return the integers that these numbers of a signed list stand for."""
    integers: Floats = (((codes >> 1) + 1) * (1 - 2 * (codes & 1))).astype(np.float32)
    return integers


_SMALL_INTEGERS = _signed(np.arange(1024))


def expected_set_size(length: int, count: int) -> int:
    """Estimate the bytes of a set of positions that are scattered evenly (Sattler et al., 2019)."""
    listed = min(count, length - count)
    if not listed:
        return _COUNT.size
    skip = 1 - listed / length
    rice = max(0, 1 + int(log2(log(0.618034) / log(skip)) // 1))
    return _COUNT.size + 1 + whole_bytes(ceil(listed * (rice + 1 / (1 - skip ** (1 << rice)))))


def largest_set_size(length: int, count: int) -> int:
    """Return the most bytes that a set of up to `count` positions takes. The best Rice code never loses to a bitmap."""
    return _COUNT.size + min(whole_bytes(length), 5 * count) + 3


def _numbers(ends: Indices, shifts: int | Array, remainders: Array) -> Indices:
    """Put a Rice list's numbers together."""
    numbers = ends - 1
    numbers[0] += 1
    numbers[1:] -= ends[:-1]
    numbers <<= shifts
    numbers += remainders
    return numbers


def _positions(ends: Indices, shifts: int | Array, remainders: Array) -> Indices:
    """Return the positions whose gaps are a Rice list's numbers."""
    if not isinstance(shifts, int):
        gaps = _numbers(ends, shifts, remainders)
        gaps[1:] += 1
        return np.cumsum(gaps, out=gaps)
    # Each end is already the sum of the quotients so far, and of one more for each earlier number.
    rest = remainders.astype(np.int64)
    rest[1:] += 1 - (1 << shifts)
    np.add.accumulate(rest, out=rest)
    ends <<= shifts
    ends += rest
    return ends


class Reader:
    """A reader takes a blob apart from its start. Nothing is allocated for a part until the blob is seen to hold it."""

    def __init__(self, blob: bytes) -> None:
        self._rest = np.frombuffer(blob, np.uint8)

    def take(self, size: int) -> Array:
        self._expect(8 * size)
        taken = self._rest[:size]
        self._rest = self._rest[size:]
        return taken

    def fields(self, layout: Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size).data)

    def array(self, count: int, kind: str) -> Array:
        return self.take(count * np.dtype(kind).itemsize).view(kind)

    def planes(self, count: int, width: int) -> Array:
        """Read `count` numbers that `planes` encoded."""
        bits = self._bits(count * width).reshape(width, count)
        place_values = _PLACE_VALUES[:width]
        numbers: Array = np.einsum("ij,i->j", bits, place_values.astype(np.uint8) if width <= 8 else place_values)
        return numbers

    def rice_list(self, count: int) -> Indices:
        """Read `count` numbers that `rice_list` encoded."""
        if not count:
            return np.zeros(0, np.int64)
        return _numbers(*self._rice_parts(count))

    def signed_list(self, count: int) -> Floats:
        """Read `count` integers that `signed_list` encoded, as floats."""
        codes = self.rice_list(count)
        if count and codes.max() < len(_SMALL_INTEGERS):
            return _SMALL_INTEGERS.take(codes, mode="wrap")
        return _signed(codes)

    def position_set(self, length: int) -> tuple[int, Indices | slice]:
        """Read how many of `length` positions were chosen, and which. A bit or more must follow for each."""
        (count,) = self.fields(_COUNT)
        if count > length:
            raise ProtocolError(f"the vector has {count:,} entries where {length:,} are expected")
        if count == length:
            return count, slice(None)
        listed = _positions(*self._rice_parts(min(count, length - count))) if count else np.zeros(0, np.int64)
        if len(listed) and not 0 <= listed[-1] < length:
            raise ProtocolError("the vector has a position past its end")
        if 2 * count <= length:
            return count, listed
        self._expect(count)
        chosen = np.ones(length, bool)
        chosen[listed] = False
        return count, np.flatnonzero(chosen)

    def end(self) -> None:
        """Raise ProtocolError if any of the blob is left."""
        if len(self._rest):
            raise ProtocolError("the vector is longer than its entries")

    def _expect(self, bits: int) -> None:
        if bits > 8 * len(self._rest):
            raise ProtocolError("the vector is cut short")

    def _bits(self, count: int) -> Array:
        return np.unpackbits(self.take(whole_bytes(count)), count=count)

    def _rice_parts(self, count: int) -> tuple[Indices, int | Array, Array]:
        """Read a Rice list. Return where each unary quotient ends, the parameter or each one's, and the remainders."""
        self._expect(count)
        form = int(self.take(1)[0])
        if form > _IN_BLOCKS:
            raise ProtocolError("the vector has an unknown Rice parameter")
        shifts, remainders = self._blocks(count) if form == _IN_BLOCKS else (form, self.planes(count, form))
        unary = np.unpackbits(self._rest[: whole_bytes(UNARY_BITS * (count + BLOCK))])
        ends = unary.view(bool).nonzero()[0][:count]
        if len(ends) < count:
            raise ProtocolError("the vector is cut short, or a list in it does not match its count")
        self.take(whole_bytes(int(ends[-1]) + 1))
        return ends, shifts, remainders

    def _blocks(self, count: int) -> tuple[Array, Array]:
        """Read the head of a Rice list in blocks, and return each number's parameter and remainder."""
        parameters = self.planes(-(-count // BLOCK), _PARAMETER_BITS).astype(np.int64)
        bits = self._bits(BLOCK * int(parameters.sum())).reshape(-1, BLOCK)
        firsts = np.cumsum(parameters) - parameters
        remainders = np.zeros((len(parameters), BLOCK), np.uint8 if parameters.max() <= 8 else np.uint32)
        for place in range(parameters.max()):
            # A block whose parameter has no bit at this place adds nothing.
            place_values = np.where(parameters > place, 1 << place, 0).astype(remainders.dtype)
            remainders += bits.take(firsts + place, axis=0, mode="clip") * place_values[:, None]
        return np.repeat(parameters.astype(np.uint8), BLOCK)[:count], remainders.ravel()[:count]
