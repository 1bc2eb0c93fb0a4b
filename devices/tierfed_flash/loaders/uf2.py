"""The UF2 format, as the RP2040's boot ROM takes it."""

import struct
from collections.abc import Iterable, Iterator

MAGIC = b"UF2\n"
RP2040 = 0xE48B_FF56
_SECOND_MAGIC = 0x9E5D_5157
_LAST_MAGIC = 0x0AB1_6F30
_NOT_FLASH = 0x1
_HAS_FAMILY = 0x2000
_BLOCK = struct.Struct("<4s7I476sI")
_PAGE = 256
_SECTOR = 4096


def encode(pieces: Iterable[tuple[int, bytes]]) -> bytes:
    """Encode addresses and their bytes as a UF2 file.

    Each piece starts a sector, and is padded to whole ones: the ROM erases by block number (erratum RP2040-E14).
    """
    pages = []
    for address, contents in sorted(pieces):
        padded = contents + b"\xff" * (-len(contents) % _SECTOR)
        pages += [(address + offset, padded[offset : offset + _PAGE]) for offset in range(0, len(padded), _PAGE)]
    return b"".join(
        _BLOCK.pack(MAGIC, _SECOND_MAGIC, _HAS_FAMILY, address, _PAGE, index, len(pages), RP2040, page, _LAST_MAGIC)
        for index, (address, page) in enumerate(pages)
    )


def decode(file: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield a UF2 file's addresses and their bytes. A `ValueError`'s text is written to follow the file's name."""
    if len(file) % _BLOCK.size:
        raise ValueError("is cut short")
    for first, second, flags, address, size, _, count, family, page, last in _BLOCK.iter_unpack(file):
        if (first, second, last) != (MAGIC, _SECOND_MAGIC, _LAST_MAGIC) or size > len(page):
            raise ValueError("has a damaged UF2 block")
        if flags & _HAS_FAMILY and family != RP2040:
            raise ValueError(f"is for the UF2 family {family:#x}, which is not the RP2040's")
        if count * _BLOCK.size > len(file):
            raise ValueError("is cut short")
        if not flags & _NOT_FLASH:
            yield address, page[:size]
