"""Settings of the C library's allocator, for a process that makes and frees copies of a model."""

import ctypes
import platform

# The numbers of three of glibc's `mallopt` parameters.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def tune_allocator() -> None:
    """Have glibc give large arrays back to the system. This holds for the whole process, so only commands call it."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Fresh pages cost ten times as much as the arithmetic on them, so the memory of small arrays is used again.
    # Large ones go back to the system, since the gaps that they left would add up. On 32 bits the limit is lower.
    if not mallopt(_M_MMAP_THRESHOLD, 6 << 20):
        mallopt(_M_MMAP_THRESHOLD, 512 << 10)
    mallopt(_M_TRIM_THRESHOLD, 24 << 20)
    mallopt(_M_ARENA_MAX, 1)  # What one thread frees, another can use.


def give_back_gaps() -> None:
    """Have glibc give back the freed memory between arrays that are in use. By itself, it trims only the heap's end."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
