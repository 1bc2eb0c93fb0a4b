"""Where things lie in each chip's flash. Builds, loaders and the emulator all take their addresses from here."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tierfed.errors import UsageError
from tierfed.util.names import suggest

KB = 1024


class Region(NamedTuple):
    """A range of addresses in flash or RAM."""

    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size

    def overlaps(self, other: "Region") -> bool:
        return self.address < other.end and other.address < self.end


@dataclass(frozen=True)
class Chip:
    """The layout of one chip's flash. No two of its `regions` share a sector, so that each can be erased alone."""

    name: str
    image: Region
    settings: Region
    samples: Region
    slots: tuple[Region, Region]
    """The places for the newest model and the one before it. They have the same size."""
    processor: str = ""
    """The maker's name for an Espressif or Raspberry Pi chip, as esptool and picotool spell it."""
    log: Region | None = None
    """Where the board records samples of its own."""
    state: Region | None = None
    """Where it keeps what must outlast a sleep.

    This and `log` may lie at the end of `image` or `samples`. A board goes without one that those have grown into.
    """
    annex: Region | None = None
    """The end of `samples` takes code that is too large for `image`, which then holds only the vector table."""

    @property
    def regions(self) -> dict[str, Region]:
        slots = {f"slot{index}": slot for index, slot in enumerate(self.slots)}
        return {"image": self.image, "settings": self.settings, "samples": self.samples, **slots}

    @property
    def defines(self) -> list[str]:
        """The compiler flags that define `TF_SETTINGS_ADDRESS`, `TF_SLOT0_SIZE` and so on."""
        return [
            f"-DTF_{name.upper()}_{part.upper()}={number:#x}u"
            for name, region in self.regions.items()
            for part, number in region._asdict().items()
        ]

    def samples_reach_annex(self, size: int) -> bool:
        """Say whether so many bytes of samples would leave no room for code in the annex."""
        return bool(self.annex and self.annex.overlaps(Region(self.samples.address, size)))

    def check_fit(self, region: str, contents: bytes) -> None:
        """Refuse contents that are too large for the region of that name."""
        room = self.regions[region].size
        if len(contents) > room:
            raise UsageError(f"the {self.name} has {room:,} bytes of flash for {region}, not {len(contents):,}")


# Offsets into its flash, which it maps in pages of 64 KB. The slot for an update follows the image, and is as large.
_ESP32 = Chip(
    "esp32",
    processor="esp32",
    image=Region(0x01_0000, 1344 * KB),
    settings=Region(0x2B_0000, 4 * KB),
    slots=(Region(0x2C_0000, 128 * KB), Region(0x2E_0000, 128 * KB)),
    samples=Region(0x30_0000, 1024 * KB),
    log=Region(0x36_0000, 256 * KB),
    state=Region(0x3A_0000, 384 * KB),
)
CHIPS = {
    chip.name: chip
    for chip in (
        # Four sectors of 16 KB, one of 64 KB and seven of 128 KB. The second slot uses half of its sector.
        Chip(
            "stm32f4",
            image=Region(0x0800_0000, 48 * KB),
            settings=Region(0x0800_C000, 4 * KB),
            slots=(Region(0x0801_0000, 64 * KB), Region(0x0802_0000, 64 * KB)),
            samples=Region(0x0804_0000, 768 * KB),
            annex=Region(0x080E_0000, 128 * KB),
        ),
        Chip(
            "nrf51",
            image=Region(0x0000_0000, 64 * KB),
            settings=Region(0x0001_0000, 4 * KB),
            slots=(Region(0x0001_1000, 14 * KB), Region(0x0001_4800, 14 * KB)),
            samples=Region(0x0001_8000, 160 * KB),
        ),
        # QEMU's `virt` board. The image lies in RAM, and the rest in flash with sectors of 256 KB.
        Chip(
            "riscv",
            image=Region(0x8000_0000, 256 * KB),
            settings=Region(0x2200_0000, 4 * KB),
            slots=(Region(0x2204_0000, 256 * KB), Region(0x2208_0000, 256 * KB)),
            samples=Region(0x2210_0000, 1024 * KB),
            log=Region(0x2220_0000, 2048 * KB),
            state=Region(0x2240_0000, 2048 * KB),
        ),
        # A Pico with no radio. Its settings, slots and samples lie where the Pico W's do.
        Chip(
            "rp2040",
            processor="rp2040",
            image=Region(0x1000_0000, 256 * KB),
            log=Region(0x1004_0000, 256 * KB),
            state=Region(0x1008_0000, 508 * KB),
            settings=Region(0x100F_F000, 4 * KB),
            slots=(Region(0x1010_0000, 128 * KB), Region(0x1012_0000, 128 * KB)),
            samples=Region(0x1014_0000, 764 * KB),
        ),
        _ESP32,
        replace(_ESP32, name="esp32-c3", processor="esp32c3"),
        # With 8 MB. A board with 4 MB takes the ESP32's partition table, which has the same settings and samples.
        replace(
            _ESP32,
            name="esp32-s3",
            processor="esp32s3",
            slots=(Region(0x40_0000, 512 * KB), Region(0x48_0000, 512 * KB)),
            log=Region(0x50_0000, 1024 * KB),
            state=Region(0x60_0000, 2048 * KB),
        ),
        # The last 4 KB are left for Arduino's EEPROM library. The 512 KB before them may be a file system, in which
        # Arduino-Pico stages an update.
        Chip(
            "pico-w",
            processor="rp2040",
            image=Region(0x1000_0000, 1020 * KB),
            settings=Region(0x100F_F000, 4 * KB),
            slots=(Region(0x1010_0000, 128 * KB), Region(0x1012_0000, 128 * KB)),
            samples=Region(0x1014_0000, 764 * KB),
            log=Region(0x1015_0000, 188 * KB),
            state=Region(0x100B_0000, 316 * KB),
        ),
        # The samples are followed by 1 MB for that file system, and by 8 KB that Arduino-Pico keeps for itself.
        Chip(
            "pico-2-w",
            processor="rp2350",
            image=Region(0x1000_0000, 1020 * KB),
            settings=Region(0x100F_F000, 4 * KB),
            slots=(Region(0x1010_0000, 192 * KB), Region(0x1013_0000, 192 * KB)),
            samples=Region(0x1016_0000, 1656 * KB),
            log=Region(0x101D_E000, 384 * KB),
            state=Region(0x1023_E000, 768 * KB),
        ),
    )
}


def find_chip(name: str) -> Chip:
    if name not in CHIPS:
        raise UsageError(f"there is no chip {name!r}; {suggest(name, CHIPS)}")
    return CHIPS[name]
