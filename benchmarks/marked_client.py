"""The C client for kills.py: building it with marked_client.c, setting one up, and reading its residual."""

import struct
from pathlib import Path

import numpy as np

from marked_agent import TASKS_A_START
from tierfed.link.client import Server
from tierfed_flash import building, settings
from tierfed_flash.order import Order

BLOCK = 32
ENTRY = 10 * BLOCK
SEAL = np.dtype([("magic", "S4"), ("version", "<u4"), ("number", "<u4"), ("at", "<u4"), ("rest", "V16")])
PART = struct.Struct("<8xII4x")
RESIDUAL_PART = 1
PREVIOUS_PART = 4
NOTE = struct.Struct("<108x36sx?B")
"""Of a `tf_note`: the last task, whether its result is pending, and its kind."""
TRAIN = 0


def build(inputs: int) -> Path:
    sources = [*building.posix_sources(), Path(__file__).with_suffix(".c")]
    flags = ["-O2", "-fno-math-errno", f"-DINPUTS={inputs}", f"-DTASKS_A_START={TASKS_A_START}", "-Wl,--wrap=tf_init"]
    return building.compiled("cc", sources, flags, "marked-client")


def command(program: Path, url: str, folder: Path) -> list[object]:
    """Set up a device that is named after its folder, and return what starts it."""
    folder.mkdir()
    (folder / "settings").write_bytes(settings.encode(Order(folder.name, Server.from_url(url), site="devices")))
    return ["env", "-C", folder, program, "--settings", "settings", "--state", ".", "--exit-when-done"]


def residual(folder: Path, last_used: str | None, weights: int) -> np.ndarray:
    """Read the lasting state as docs/ports.md specifies it, and return the residual that counts after `last_used`."""
    region = np.fromfile(folder / "lasting", np.uint8)

    def read(at: int, size: int) -> bytes:
        return region.take(np.arange(at, at + size), mode="wrap").tobytes()

    blocks = region.view(SEAL)
    seals = blocks[(blocks["magic"] == b"TFJS") & (blocks["at"] == BLOCK * np.arange(len(blocks)))]
    entry = read(int(seals["at"][seals["number"].argmax()]) - ENTRY, ENTRY)
    task, is_pending, kind = NOTE.unpack_from(entry, (PREVIOUS_PART + 1) * PART.size)
    is_undone = is_pending and kind == TRAIN and task.partition(b"\0")[0].decode() != last_used
    at, size = PART.unpack_from(entry, (PREVIOUS_PART if is_undone else RESIDUAL_PART) * PART.size)
    return np.frombuffer(read(at, size), "<f4") if size else np.zeros(weights, np.float32)
