"""Measuring the flash that the C client takes. Needs the ARM compiler."""

import re
import subprocess
from collections.abc import Collection

from tierfed_flash import building

PARTS = (
    "TF_PASSES",
    "TF_FRONT_END",
    "TF_ADAM",
    "TF_MULTI_LABEL",
    "TF_BRANCHES",
    "TF_AUTOENCODER",
    "TF_SLEEP",
    "TF_ACCUMULATE",
    "TF_FAST",
)
"""The switches of the optional parts. Split learning has one too, and is counted with the core."""


def core_size(chip: str, parts: Collection[str] = PARTS) -> int:
    """Count the bytes of flash for every function in tierfed.h, with all that they take from libc, libm and libgcc.

    Of the optional parts, it has only those named.
    """
    functions = re.findall(r"\b(tf_\w+)\(", (building.CORE / "tierfed.h").read_text())
    kept = [f"-Wl,--entry={functions[0]}", *(f"-Wl,--undefined={name}" for name in functions)]
    switches = ["-DTF_SPLIT=1", *(f"-D{part}={int(part in parts)}" for part in PARTS)]
    elf = building.for_chip(chip, sorted(building.CORE.glob("*.[ch]")), [*kept, *switches])
    sizes = subprocess.run(["arm-none-eabi-size", elf], capture_output=True, text=True, check=True).stdout
    text, data, *_ = sizes.splitlines()[1].split()
    return int(text) + int(data)
