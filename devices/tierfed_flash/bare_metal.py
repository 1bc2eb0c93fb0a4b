"""The chips that have a complete image in `firmware/ports`."""

from dataclasses import dataclass

from tierfed.errors import UsageError
from tierfed.util.names import suggest
from tierfed_flash.chips import KB, Region


@dataclass(frozen=True)
class Target:
    """What it takes to compile a chip's image, and to run it in QEMU."""

    flags: tuple[str, ...]
    ram: Region
    stack: int
    """The size of the stack. It lies at the start of RAM, where an overflow faults and harms no data."""
    machine: str
    """QEMU's name for a board with this chip."""


TARGETS = {
    "stm32f4": Target(
        ("-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
        ram=Region(0x2000_0000, 128 * KB),
        stack=2 * KB,
        machine="netduinoplus2",
    ),
    "nrf51": Target(("-mcpu=cortex-m0",), ram=Region(0x2000_0000, 16 * KB), stack=1280, machine="microbit"),
}


def find_target(chip: str) -> Target:
    if chip not in TARGETS:
        raise UsageError(f"there is no bare-metal image for {chip!r}; {suggest(chip, TARGETS)}")
    return TARGETS[chip]
