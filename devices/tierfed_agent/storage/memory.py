"""What this process has done with its memory, from which follows how much of it a task may take."""

import mmap
from pathlib import Path
from weakref import WeakValueDictionary

from tierfed.util.arrays import Array

UNPACKED: dict[str, bytes] = {}
"""The constants as float32, by digest. Agents in one process share them, so that an emulated fleet holds one copy."""
SAMPLE_BYTES: dict[Path | None, int] = {}
"""The memory that the device's samples take, by where they come from."""
_vectors = WeakValueDictionary[int, Array]()


def note_held(vector: Array) -> None:
    """Note a vector that stays from one task to the next, such as the weights or the residual."""
    _vectors[id(vector)] = vector


def bytes_held_for_tasks() -> int:
    """Count what is in memory now, and is also a part of every plan."""
    vectors = [reference() for reference in _vectors.valuerefs()]
    return sum(map(len, list(UNPACKED.values()))) + sum(vector.nbytes for vector in vectors if vector is not None)


def bytes_resident() -> int:
    """Return the memory that this process takes, or 0 where the system does not say."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
