"""All that the arithmetic of one task works on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice

import numpy as np

from tierfed.card import Model, Tier
from tierfed.data import Dataset
from tierfed.protocol.messages import Task
from tierfed.schema import Schema
from tierfed.training.batches import count_steps, epoch
from tierfed.training.feeds import batch_inputs
from tierfed.util.arrays import Array, Floats, Indices, Mask
from tierfed.util.onnx_session import Session
from tierfed_agent.tasks.meter import Meter


@dataclass
class TaskContext:
    task: Task
    model: Model
    schema: Schema
    weights: Floats
    """The tier's, as they were sent, with any layers of the device's own in their place."""
    data: Dataset
    rows: Indices
    """The rows of `data` that are not held out."""
    labels: Mask | None
    """The classes that those rows have."""
    session: Callable[[Tier, str], Session]
    """Loads a tier's graph by name."""
    meter: Meter
    """Replaced after each exchange with the gateway."""

    @property
    def tier(self) -> Tier:
        return self.model.tier(self.task.tier)

    def batches(self) -> Iterator[Indices]:
        """The rows of each training step."""
        task = self.task
        samples = len(self.rows)
        order = np.random.default_rng(self.task.seed)
        batches = chain.from_iterable(epoch(samples, task.batch, order) for _ in count())
        return (self.rows[rows] for rows in islice(batches, count_steps(samples, task.batch, task.epochs, task.steps)))

    def inputs(self, rows: Indices, rng: np.random.Generator) -> dict[str, Array]:
        """What a training graph takes for a batch, beside weights and dropout masks."""
        inputs = batch_inputs(self.schema, self.data, rows, rng)
        if self.labels is not None:
            inputs["label_mask"] = (self.labels | (not self.task.mask_loss)).astype(np.float32)
        return inputs
