"""An agent whose training only marks three weights that belong to its task, so that each update can be traced."""

import sys

from tierfed import UsageError
from tierfed_agent import Device
from tierfed_agent.tasks.train import Trained

TASKS_A_START = 400


def marks(task: str) -> slice:
    starts, number = map(int, task.split("."))
    assert number < TASKS_A_START
    first = 3 * (starts * TASKS_A_START + number)
    return slice(first, first + 3)


def mark(context) -> Trained:
    weights = context.weights.copy()
    weights[marks(context.task.id)] += 1
    return Trained(weights, 1, 1.0)


if __name__ == "__main__":
    try:
        Device(*sys.argv[1:], site="devices", trainer=mark).run(exit_when_done=True)
    except UsageError as error:  # As `tierfed agent` does when it finds no server.
        print(error, file=sys.stderr)
        sys.exit(2)
