"""Loading through a running gdb server: a probe's, or QEMU's."""

import re
from collections.abc import Sequence

from tierfed.errors import RunError, UsageError
from tierfed_flash.chips import Chip
from tierfed_flash.loaders import intel_hex, programs
from tierfed_flash.loaders.images import Part

ADDRESS = re.compile(r"([A-Za-z0-9][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:]+\]|):([0-9]{1,5})")


def prepare(chip: Chip, port: str | None) -> programs.Load:
    """Check the gdb server's address and find gdb, and return the function that loads the chip.

    The server is not tried yet, because a connection halts the board.
    """
    found = ADDRESS.fullmatch(port or "")
    if not found or not 0 < int(found[2]) < 1 << 16:
        raise UsageError("give the gdb server's address with --port, as HOST:PORT")
    address = f"{found[1] or 'localhost'}:{found[2]}"
    program = programs.find("gdb-multiarch", "arm-none-eabi-gdb", install="on Debian, install gdb-multiarch")
    commands = (
        "set architecture arm",
        "set tcp auto-retry off",
        "set remotetimeout 30",
        "exec-file flash.hex",
        f"target remote tcp:{address}",
        "monitor reset halt",
        "load",
        "compare-sections",
        # gdb carries on after an error, so each server ignores the other kind's word for a reset.
        "monitor reset",
        "monitor system_reset",
        "detach",
    )
    command = [program, "-nx", "-batch", *(word for line in commands for word in ("-ex", line))]

    def load(parts: Sequence[Part]) -> None:
        advice = f"check that the {chip.name}'s gdb server runs at {address}, with no other debugger attached"
        output = programs.run(command, {"flash.hex": intel_hex.encode(parts)}, advice)
        if "MIS-MATCHED" in output or "Transfer rate" not in output or ": matched." not in output:
            raise RunError(
                f"the flash behind {address} did not take the load; check that the board's chip is the {chip.name} "
                f"and is not write-protected. gdb said:\n{programs.last_words(output)}"
            )

    return load
