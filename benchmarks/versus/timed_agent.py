"""`tierfed agent`, with a clock around its loops over training batches.

The first argument is a file for their CPU seconds, and the rest is the command line.
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tierfed.cli import main
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.kinds import gradient


def timed(batches: Callable[..., Iterator], record: Path) -> Callable[..., Iterator]:
    """Return `batches`, noting the time from the first batch until the caller has done with the last."""

    def noting(*arguments: object) -> Iterator:
        started = time.thread_time()
        yield from batches(*arguments)
        with record.open("a") as lines:
            print(time.thread_time() - started, file=lines)

    return noting


if __name__ == "__main__":
    record = Path(sys.argv.pop(1))
    TaskContext.batches = timed(TaskContext.batches, record)
    gradient.metered_batches = timed(gradient.metered_batches, record)
    main()
