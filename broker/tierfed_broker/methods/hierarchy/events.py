"""What passes between a child gateway's coordinator and its link to the parent."""

from dataclasses import dataclass

from tierfed.protocol.messages import Task
from tierfed.util.arrays import Floats
from tierfed_broker.methods.method import MethodAction, MethodEvent


@dataclass(frozen=True)
class ParentTask(MethodEvent):
    """A task from the parent, with all that it names. It takes the place of any earlier one."""

    token: str
    """The parent's run."""
    task: Task
    weights: Floats
    norms: dict[str, Floats]
    """The batch-norm statistics to run with, by tier."""
    heads: dict[str, Floats]
    """The solved heads to run with, by tier."""
    ends: float

    @property
    def norm(self) -> Floats | None:
        """The statistics of the task's own tier."""
        return self.norms.get(self.task.tier)


@dataclass(frozen=True)
class ParentTaskDropped(MethodEvent):
    """The parent no longer waits for its task. A round that is open for it runs on, and its change goes up later."""


@dataclass(frozen=True)
class ParentNews(MethodEvent):
    """The link to the parent has changed, or the parent's job has ended."""

    online: bool
    cut_off: bool
    """The parent has been silent for a whole deadline."""
    done: bool


@dataclass(frozen=True)
class ParentReply(MethodAction):
    """The fleet's result for a parent's task, or why there is none."""

    task: str
    upload: bytes = b""
    samples: int = 0
    loss: float | None = None
    failure: str | None = None
