"""How much data a reader takes on."""

from pathlib import Path

from tierfed.errors import UsageError

MAX_SAMPLES = 20_000_000
MAX_BYTES = 2 << 30
MAX_CSV_BYTES = 512 << 20
MAX_LOG_BYTES = 2 << 30
MAX_LINE = 4 << 20
MAX_FILES = 100_000
MAX_NAMES = 100_000
"""The most different labels, or different owners, in one table."""
MAX_CATEGORIES = 1000
"""The most different words that export takes from one input column."""


def check_size(place: Path | str, samples: int, size: int) -> None:
    """Refuse data of too many samples, or whose `size` in bytes is too great."""
    if samples > MAX_SAMPLES:
        raise UsageError(f"{place} has over {MAX_SAMPLES:,} samples, which is the limit; use fewer")
    if size > MAX_BYTES:
        raise UsageError(
            f"{place} needs {size >> 20:,} MiB of memory or more, and the limit is {MAX_BYTES >> 20:,} MiB; "
            "use fewer samples"
        )
