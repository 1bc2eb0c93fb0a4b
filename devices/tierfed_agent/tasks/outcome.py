"""What a task produces, and how that becomes a result for the gateway."""

from dataclasses import dataclass, field

from tierfed.digests import digest
from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import FitSums
from tierfed.protocol import upload
from tierfed.protocol.messages import Result, brief, rounded
from tierfed.scoring.classes import ClassCounts
from tierfed.screening.findings import Finding, is_odd
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Floats
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import Keep, Pending
from tierfed_agent.tasks.context import TaskContext


@dataclass
class Outcome:
    """What a task's function returns: what goes to the gateway, and what stays on the device."""

    sections: dict[str, bytes] = field(default_factory=dict)
    """The sections of the upload, by name."""
    steps: int = 0
    """The number of training steps that were taken."""
    loss: float | None = None
    """The mean loss, which is withheld if the task is `quiet`."""
    finding: Finding | None = None
    """What the device found wrong with its own data."""
    residual: Residual | None = None
    """The new error-feedback residual, if it has changed."""
    own: Residual | None = None
    """The new weights that never leave the device, if they have changed."""
    keep: Keep | None = None
    """A finished model for the device to store."""

    def as_pending(self, context: TaskContext) -> Pending:
        """Pack the upload, and write the result that announces it."""
        blob = upload.pack(self.sections)
        result = Result(
            task=context.task.id,
            upload=digest(blob),
            size=len(blob),
            samples=len(context.rows),
            steps=self.steps,
            loss=None if context.task.quiet else rounded(self.loss),
            stopped=context.meter.stopped,
            suspect=brief(self.finding.cause) if self.finding else None,
            odd=is_odd(self.finding),
        )
        return Pending(result, blob, self.residual or context.state.residual, self.own or context.state.own)


@dataclass
class Draft:
    """An outcome in the making, with the values whose encoding depends on whether the upload is masked."""

    outcome: Outcome
    weights: Floats
    """The tier's weights, after any training."""
    norms: dict[str, NormStatistics]
    """Batch-norm statistics, by tier."""
    guesses: bytes = b""
    """The labels of some samples, each with the class that the model predicts."""
    classes: ClassCounts | None = None
    """An evaluation's counts for each class."""
    change: Floats | None = None
    """The update, if it is no difference of weights. It may be far too small to survive being added to them."""
    census: Census | None = None
    features: dict[str, FeatureSums] = field(default_factory=dict)
    """The sums of each tier's features."""
    fit: FitSums | None = None

    @property
    def has_trained(self) -> bool:
        return self.outcome.steps > 0
