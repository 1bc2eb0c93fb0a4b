"""Where things lie in each chip's flash. Builds, loaders and the emulator all take their addresses from here."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Chip:
    """The layout of one chip's flash. No two regions share a sector, so that each can be erased alone."""

    name: str
    image: Region
    settings: Region
    samples: Region
    slots: tuple[Region, Region]
    """The places for the newest model and the one before it. They have the same size."""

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

    def check_fit(self, region: str, contents: bytes) -> None:
        """Refuse contents that are too large for the region of that name."""
        room = self.regions[region].size
        if len(contents) > room:
            raise UsageError(f"the {self.name} has {room:,} bytes of flash for {region}, not {len(contents):,}")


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
        ),
        Chip(
            "nrf51",
            image=Region(0x0000_0000, 64 * KB),
            settings=Region(0x0001_0000, 4 * KB),
            slots=(Region(0x0001_1000, 14 * KB), Region(0x0001_4800, 14 * KB)),
            samples=Region(0x0001_8000, 160 * KB),
        ),
        # Offsets into its flash, which it maps in pages of 64 KB.
        Chip(
            "esp32",
            image=Region(0x01_0000, 2560 * KB),
            settings=Region(0x2B_0000, 4 * KB),
            slots=(Region(0x2C_0000, 128 * KB), Region(0x2E_0000, 128 * KB)),
            samples=Region(0x30_0000, 1024 * KB),
        ),
        # The last 4 KB are left for Arduino's EEPROM library.
        Chip(
            "pico-w",
            image=Region(0x1000_0000, 1020 * KB),
            settings=Region(0x100F_F000, 4 * KB),
            slots=(Region(0x1010_0000, 128 * KB), Region(0x1012_0000, 128 * KB)),
            samples=Region(0x1014_0000, 764 * KB),
        ),
    )
}


def find_chip(name: str) -> Chip:
    if name not in CHIPS:
        raise UsageError(f"there is no chip {name!r}; {suggest(name, CHIPS)}")
    return CHIPS[name]
