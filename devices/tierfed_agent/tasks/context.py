"""All that the arithmetic of one task works on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, islice

import numpy as np

from tierfed.card import Model, Tier
from tierfed.data import Dataset
from tierfed.data.keyed import batch_of
from tierfed.data.lazy import Rows
from tierfed.protocol.messages import Task
from tierfed.schema import Schema
from tierfed.screening.survey import Survey
from tierfed.training.batches import count_steps, epoch
from tierfed.training.feeds import batch_inputs
from tierfed.util.arrays import Floats, Indices, Mask
from tierfed.util.onnx_session import Graph
from tierfed_agent.storage.state import AgentState
from tierfed_agent.tasks.front_ends import FrontEnds
from tierfed_agent.tasks.meter import Meter


@dataclass(frozen=True)
class SentPart:
    """The part of a tier that an update covers, where that is not the whole tier."""

    mask: Mask
    """True for each of the tier's weights that is sent."""
    tensor_sizes: list[int]
    """The number of weights in each tensor that is sent."""


@dataclass
class TaskContext:
    """The task, weights, samples and graphs that one task works on."""

    task: Task
    model: Model
    schema: Schema
    weights: Floats
    """The tier's weights as they were sent, with any layers of the device's own in their place."""
    data: Dataset
    rows: Indices
    """The rows of `data` that are not held out."""
    labels: Mask | None
    """Which classes those rows have."""
    session: Callable[[Tier, str], Graph]
    """Loads a tier's graph by name."""
    meter: Meter
    """Watches time and battery. It is replaced after each exchange with the gateway."""
    held_out: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows of `data` that are kept for scoring."""
    survey: Survey | None = None
    """A summary of the inputs, if the task screens them."""
    state: AgentState = field(default_factory=AgentState)
    """The agent's state when the task began."""
    blobs: Mapping[str, bytes] = field(default_factory=dict)
    """What was downloaded for the task, by digest."""
    sent_part: SentPart | None = None
    """What an update covers, if a method keeps some layers on the device."""
    residual_prefix: str = ""
    """Marks the error-feedback residual, if a method trains something other than the whole model."""
    front_ends: FrontEnds | None = None
    """Keeps the features of the model's fixed front end, if it has one."""
    release_memory: Callable[[], None] = lambda: None
    """Has the runtime give back what its runs have taken."""

    @property
    def tier(self) -> Tier:
        return self.model.tier(self.task.tier)

    @property
    def tiers(self) -> list[Tier]:
        """Its own tier, and then each nested one."""
        return list(map(self.model.tier, self.task.tiers))

    @property
    def used_rows(self) -> Indices:
        """The rows that it trains on, and then those that it holds out."""
        return np.concatenate([self.rows, self.held_out])

    def samples(self, rows: Indices) -> Rows:
        """Return these samples as they are, for a graph's `x`."""
        return batch_of(self.data.x, rows)

    def batches(self) -> Iterator[Indices]:
        """Yield the rows of each training step."""
        task = self.task
        samples = len(self.rows)
        order = np.random.default_rng(self.task.seed)
        batches = chain.from_iterable(epoch(samples, task.batch, order) for _ in count())
        steps = count_steps(samples, task.batch, task.epochs, task.steps)
        return (self.rows[rows] for rows in islice(batches, steps))

    def inputs(self, rows: Indices, rng: np.random.Generator) -> dict[str, Rows]:
        """Return what a training graph takes for a batch, beside weights and dropout masks."""
        inputs = batch_inputs(self.schema, self.data, rows, rng)
        if self.labels is not None:
            classes_in_loss = self.labels if self.task.mask_loss else np.ones_like(self.labels)
            inputs["label_mask"] = classes_in_loss.astype(np.float32)
        return inputs
