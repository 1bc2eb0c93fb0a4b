"""Reading a firmware file, and checking that it is for the chip and keeps to its part of the flash."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tierfed.errors import UsageError
from tierfed_flash.chips import Chip, Region
from tierfed_flash.loaders import pico_images, uf2

_LARGEST = 256 << 20
_ELF_MACHINE_ARM = 40
_ELF_SEGMENT_LOAD = 1


class Part(NamedTuple):
    """Bytes for one place in flash."""

    name: str
    address: int
    contents: bytes

    def __repr__(self) -> str:
        """Describe the part without its contents, which may hold passwords."""
        return f"{self.name} ({len(self.contents):,} bytes at {self.address:#x})"


def read_file(path: Path) -> bytes:
    try:
        if path.is_dir() or path.is_block_device() or path.is_char_device() or path.stat().st_size > _LARGEST:
            raise UsageError(f"{path} is not a firmware file")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def arm_image(chip: Chip, path: Path) -> list[Part]:
    """Read an Arm chip's image from an ELF file, a UF2 file or a raw binary, and check that the chip would start it.

    Any code in the chip's annex is a second part.
    """
    file = read_file(path)
    region = chip.image
    try:
        if file.startswith(b"\x7fELF"):
            pieces = list(_segments(file))
        elif file.startswith(uf2.MAGIC):
            pieces = list(uf2.decode(file, chip.processor))
        else:
            pieces = [(region.address, file)]
    except ValueError as error:
        raise UsageError(f"{path} {error}") from None
    annex = []
    if chip.annex and (far := [piece for piece in pieces if piece[0] >= chip.annex.address]):
        annex = [Part("its annex", chip.annex.address, _joined(far, chip.annex, chip, path))]
        pieces = [piece for piece in pieces if piece not in far]
    image = _joined(pieces, region, chip, path)
    parts = [Part(f"the image {path.name}", region.address, image), *annex]
    if chip.processor in uf2.FAMILIES:
        built_for = pico_images.processor_of(image)
        if built_for and built_for != chip.processor:
            raise UsageError(f"{path} is built for the {built_for.upper()}, not for the {chip.name}")
        would_start = built_for is not None
    else:
        would_start = _has_vectors(parts)
    if not would_start:
        raise UsageError(f"the {chip.name} would not start from {path}; give an ELF, UF2 or raw image built for it")
    return parts


def _joined(pieces: list[tuple[int, bytes]], region: Region, chip: Chip, path: Path) -> bytes:
    """Return a region's contents from the pieces of a file, which must lie within it. Gaps are left erased."""
    image = bytearray()
    for address, contents in sorted(pieces):
        if address < region.address or address + len(contents) > region.end:
            raise UsageError(
                f"{path} writes from {address:#x} to {address + len(contents):#x}, and the {chip.name}'s image must "
                f"lie between {region.address:#x} and {region.end:#x}"
            )
        offset = address - region.address
        image = image.ljust(offset, b"\xff")
        image[offset : offset + len(contents)] = contents
    return bytes(image)


def _segments(elf: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield an ELF file's segments, each at its load address, which for initialised data is not where it runs."""
    try:
        machine, table, stride, count = struct.unpack_from("<18xH8xI10xHH", elf)
        if elf[4:6] != b"\1\1" or machine != _ELF_MACHINE_ARM:
            raise ValueError("is not built for a 32-bit Arm processor")
        for index in range(count):
            kind, offset, address, size = struct.unpack_from("<II4xII", elf, table + index * stride)
            if kind == _ELF_SEGMENT_LOAD and size:
                yield address, struct.unpack_from(f"{size}s", elf, offset)[0]
    except struct.error:
        raise ValueError("is cut short") from None


def _has_vectors(parts: list[Part]) -> bool:
    """Say whether the image has a reset vector. A Cortex-M starts at the Thumb address in the image's second word."""
    reset = int.from_bytes(parts[0].contents[4:8], "little")
    return reset % 2 == 1 and any(part.address < reset < part.address + len(part.contents) for part in parts)
