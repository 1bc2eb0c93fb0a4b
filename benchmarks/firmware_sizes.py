"""Measuring the flash and RAM that the C client takes. Needs the ARM compiler."""

import re
import subprocess
from pathlib import Path

from tierfed_flash import building


def core_size(chip: str, passes: bool = True) -> int:
    """Count the bytes of flash for every function in tierfed.h, with all that they take from libc, libm and libgcc.

    Without `passes`, the core has no `count`, `sum` or `gradient` task.
    """
    functions = re.findall(r"\b(tf_\w+)\(", (building.CORE / "tierfed.h").read_text())
    kept = [f"-Wl,--entry={functions[0]}", *(f"-Wl,--undefined={name}" for name in functions)]
    switches = ["-DTF_SPLIT=1", "-DTF_PASSES=1" if passes else "-DTF_PASSES=0"]
    return flash_size(building.for_chip(chip, sorted(building.CORE.glob("*.[ch]")), [*kept, *switches]))


def flash_size(elf: Path) -> int:
    """Count the bytes of flash that an image takes."""
    text, data, *_ = _size(elf).splitlines()[1].split()
    return int(text) + int(data)


def variables_size(elf: Path) -> int:
    """Count the bytes of RAM that an image takes beside the stack and the arena."""
    return sum(map(int, re.findall(r"^\.(?:data|bss) +(\d+)", _size(elf, "-A"), re.MULTILINE)))


def _size(elf: Path, *options: str) -> str:
    return subprocess.run(["arm-none-eabi-size", *options, elf], capture_output=True, text=True, check=True).stdout
