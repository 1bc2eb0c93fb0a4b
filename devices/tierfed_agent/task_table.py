"""The kinds of task that the agent takes, and the one place where the methods are plugged into them.

To add a kind, write a module that defines `KIND`, and give it a line in `TASK_KINDS`.
"""

from dataclasses import replace
from importlib import import_module

from tierfed.card import FRONT
from tierfed.protocol.messages import PASS_KINDS, Task
from tierfed_agent.methods import personal, split
from tierfed_agent.tasks.asking import Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Draft, Outcome
from tierfed_agent.tasks.plain import plain_procedure
from tierfed_agent.tasks.procedure import Procedure, TaskKind
from tierfed_agent.tasks.train import Trainer, sgd


def _kind_in(module: str) -> TaskKind:
    kind: TaskKind = import_module(f"tierfed_agent.{module}").KIND
    return kind


TASK_KINDS: dict[str, TaskKind] = {
    "train": _kind_in("tasks.kinds.train"),
    "poll": _kind_in("tasks.kinds.poll"),
    "measure": _kind_in("tasks.kinds.measure"),
    "evaluate": _kind_in("tasks.kinds.evaluate"),
    "count": _kind_in("tasks.kinds.count"),
    "sum": _kind_in("tasks.kinds.sum"),
    "gradient": _kind_in("tasks.kinds.gradient"),
    "keep": _kind_in("methods.personal"),
}
"""Every kind of task, by the word in a task's `kind`."""

_OTHER_ABILITIES = ("predict", "split", "mask", "noise")


def abilities() -> str:
    """Return the words of a report's `can`: the kinds of task, and then what else the agent can do."""
    kinds = [kind for kind in TASK_KINDS if kind not in PASS_KINDS]
    return ",".join([*kinds, *_OTHER_ABILITIES])


def assemble(task: Task, trainer: Trainer = sgd) -> Procedure:
    """Return the procedure for a task of a known kind: the plain one, varied by the methods that the task uses."""
    procedure = plain_procedure(TASK_KINDS[task.kind], trainer)
    if task.model == FRONT:
        procedure = split.vary(procedure)
    procedure = personal.vary(procedure, task)  # A device's own layers apply to any task, once it has some.
    if task.masked:
        procedure = replace(procedure, deliver=_deliver_masked)
    return procedure


def _deliver_masked(context: TaskContext, procedure: Procedure, draft: Draft) -> Asking[Outcome]:
    """Import secure aggregation only when it is used, which spares other jobs the cryptography's memory."""
    from tierfed_agent.methods.secure_aggregation import deliver_masked

    return deliver_masked(context, draft)
