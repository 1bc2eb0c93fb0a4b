"""What an image for a Raspberry Pi Pico says of itself: its processor, and where its file system lies."""

import struct

from tierfed.errors import UsageError
from tierfed_flash.chips import KB, Chip, Region

_BLOCK_START = struct.pack("<I", 0xFFFF_DED3)
_IMAGE_TYPE_ITEM = b"\x42\x01"
_KIND_CPU_AND_CHIP = 0x770F
_EXECUTABLE_ARM_RP2350 = 0x1001
_SEARCHED_BY_ROM = 4 * KB

_ARDUINO_TABLE = struct.Struct("<4I")
_ARDUINO_TABLE_OFFSET = 0x2FF0


def processor_of(image: bytes) -> str | None:
    """Name the processor whose boot ROM would start the image, if there is one."""
    if _has_second_stage(image):
        return "rp2040"
    return "rp2350" if _has_image_definition(image) else None


def check_file_system(chip: Chip, image: bytes, samples_size: int) -> None:
    """Refuse an Arduino-Pico image whose file system lies over the board's records, since mounting it erases them."""
    file_system = _file_system(chip, image)
    if file_system is None:
        return
    records = [region for region in (chip.settings, *chip.slots, chip.log, chip.state) if region]
    room = file_system.end - max(region.end for region in records)
    if file_system.size > room:
        raise UsageError(
            f"the image has a file system of {file_system.size // KB:,} KB, and the {chip.name} has room for "
            f"{room // KB:,} KB; build it with a smaller one"
        )
    if file_system.overlaps(Region(chip.samples.address, samples_size)):
        raise UsageError(
            f"the samples take {samples_size:,} bytes, and the image's file system leaves "
            f"{file_system.address - chip.samples.address:,}; give fewer, or build with a file system of size 0"
        )


def _file_system(chip: Chip, image: bytes) -> Region | None:
    """Read the table that Arduino-Pico writes for its update loader. Other images have code in its place."""
    if len(image) < _ARDUINO_TABLE_OFFSET + _ARDUINO_TABLE.size:
        return None
    start, end, eeprom, sketch_room = _ARDUINO_TABLE.unpack_from(image, _ARDUINO_TABLE_OFFSET)
    is_table = end == eeprom and start == chip.image.address + sketch_room
    return Region(start, end - start) if is_table and start < end else None


def _has_image_definition(image: bytes) -> bool:
    """Say whether the image starts with the block that marks an RP2350's program, and for its Arm cores."""
    for offset in range(0, _SEARCHED_BY_ROM, 4):
        if image.startswith(_BLOCK_START + _IMAGE_TYPE_ITEM, offset):
            image_type = int.from_bytes(image[offset + 6 : offset + 8], "little")
            return image_type & _KIND_CPU_AND_CHIP == _EXECUTABLE_ARM_RP2350
    return False


def _has_second_stage(image: bytes) -> bool:
    """Say whether the image has a second-stage bootloader.

    The RP2040's ROM runs the first 252 bytes only if their CRC-32/MPEG-2 follows them.
    """
    crc = 0xFFFF_FFFF
    for byte in image[:252]:
        crc ^= byte << 24
        for _ in range(8):
            crc <<= 1
            if crc >> 32:
                crc ^= 0x1_04C1_1DB7
    return image[252:256] == crc.to_bytes(4, "little")
