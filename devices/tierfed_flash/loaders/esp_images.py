"""An ESP32's application, with the bootloader and partition table that its build leaves beside it."""

import struct
from pathlib import Path

from tierfed.errors import UsageError
from tierfed_flash.chips import Chip, Region
from tierfed_flash.loaders.images import Part, read_file

_BOOTLOADER = Region(0x1000, 0x7000)
_TABLE = Region(0x8000, 0x1000)
_ENTRY = struct.Struct("<2sBxII16s4x")
_APPLICATION = 0


def esp_image(chip: Chip, path: Path) -> list[Part]:
    """Read and check an application, and the bootloader and partition table beside it."""
    application = _program(path)
    chip.check_fit("image", application)
    bootloader = _beside(path, "bootloader.bin")
    table = _beside(path, "partitions.bin")
    _check_table(chip, table)
    parts = [
        Part("the bootloader", _BOOTLOADER.address, _program(bootloader)),
        Part("the partition table", _TABLE.address, read_file(table)),
    ]
    for part, region in zip(parts, (_BOOTLOADER, _TABLE), strict=True):
        if len(part.contents) > region.size:
            raise UsageError(f"{part.name} beside {path} takes {len(part.contents):,} bytes of {region.size:,}")
    return [*parts, Part(f"the image {path.name}", chip.image.address, application)]


def _program(path: Path) -> bytes:
    """Read a file, and check that it is a program for the ESP32."""
    file = read_file(path)
    if len(file) < 24 or file[0] != 0xE9:
        raise UsageError(f"{path} is not an ESP32 program; give the firmware.bin from the build's folder")
    if model := int.from_bytes(file[12:14], "little"):
        raise UsageError(f"{path} is built for another Espressif chip (number {model}), not for the ESP32")
    return file


def _beside(application: Path, name: str) -> Path:
    """Find a file that the build left beside the application.

    PlatformIO writes `name`, and the Arduino IDE puts the sketch's name before it.
    """
    if application.name.endswith(name):
        raise UsageError(f"{application} is not the application; give the firmware.bin beside it")
    for path in (application.with_name(f"{application.stem}.{name}"), application.with_name(name)):
        if path.exists():
            return path
    raise UsageError(f"there is no {name} beside {application}; give the image in the folder where it was built")


def _check_table(chip: Chip, path: Path) -> None:
    """Refuse a partition table that does not have each of the chip's regions where tierfed expects it."""
    file = read_file(path)
    found: dict[str, Region] = {}
    for magic, kind, address, size, label in _ENTRY.iter_unpack(file[: len(file) - len(file) % _ENTRY.size]):
        if magic != b"\xaa\x50":
            break
        name = "image" if kind == _APPLICATION else label.rstrip(b"\0").decode("latin-1")
        found.setdefault(name, Region(address, size))
    for name, region in chip.regions.items():
        if found.get(name if name == "image" else f"tf_{name}") != region:
            raise UsageError(
                f"{path} has no partition for {name} of {region.size:#x} bytes at {region.address:#x}; "
                "build with the partitions.csv of tierfed's ESP32 project"
            )
