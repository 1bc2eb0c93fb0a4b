"""The gateway's half of split learning. As in SplitFed (Thapa et al., AAAI 2022), each device has a copy of its own.

Both halves' changes then make one ordinary update of the tier, which is averaged with those of whole devices.
"""

from collections.abc import Callable

import numpy as np

from tierfed.card import FRONT, MAIN, Card
from tierfed.compression.codec import Sparse
from tierfed.errors import ProtocolError
from tierfed.protocol.messages import Task
from tierfed.protocol.split_learning import SQUARES, Batch, encode_slope, largest_batch
from tierfed.submodels import slices
from tierfed.submodels.extraction import frozen
from tierfed.training.feeds import dropout_masks
from tierfed.training.norm_statistics import NormStatistics
from tierfed.training.sgd import SGD
from tierfed.util.arrays import Floats, Mask
from tierfed.util.onnx_session import Session


def front_part(card: Card) -> Mask:
    """For each weight of the tier that is split, whether it lies before the cut."""
    model = card.models[MAIN]
    front = card.models[FRONT]
    return slices.of_tensors(model, model.tier(front.tiers[0].name), front.tensors)


class ServerHalf:
    def __init__(self, card: Card, task: Task, weights: Floats, steps: int, session: Callable[[str], Session]) -> None:
        """`weights` are the whole tier's, and `session` loads a graph by its digest."""
        model = card.models[MAIN]
        self._schema = card.data
        self._task = task
        self._start = weights
        self._tier = model.tier(task.tier)
        self._cut = card.models[FRONT].tiers[0].cut
        self._front = front_part(card)
        self.largest_note = largest_batch(self._schema, self._cut, task.batch + 1)
        self.losses: list[float] = []
        fixed = frozen(model, self._tier)
        self._descent = SGD(task, weights, self._front if fixed is None else self._front | fixed)
        self._session = session
        self._left = steps
        self._noise = np.random.default_rng([task.seed, 5])
        self._gradient: Floats | None = None
        self._squares = 0.0
        self._norm: NormStatistics | None = None

    def answer(self, note: bytes) -> bytes:
        batch = Batch.decode(note, self._schema, self._cut, self._task.batch + 1)
        task = self._task
        if (left := self._left - 1) < 0:
            raise ProtocolError("more batches than its task has")
        self._left = left
        rows = len(batch.y)
        self._step(batch.squares)
        inputs = {"weights": self._descent.weights, "activations": batch.activations}
        if task.kind == "measure":
            moments = self._run("back-norm", inputs)[0] if "back-norm" in self._tier.graphs else np.zeros((2, 0))
            self._norm = NormStatistics(rows, moments).pooled(self._norm)
            return SQUARES.pack(0)
        inputs |= dropout_masks(self._tier, rows, self._noise) | {"y": batch.y}
        if batch.labels is not None:
            inputs["label_mask"] = (batch.labels | (not task.mask_loss)).astype(np.float32)
        loss, self._gradient, slope = self._run("back", inputs)
        self._squares = self._descent.weigh(self._gradient)
        if not self._squares < 1e38:
            raise ProtocolError("its activations give a gradient that is not finite")
        self.losses.append(float(loss))
        return encode_slope(self._squares, slope, task.cut_bits)

    def change(self, front: Sparse, squares: float) -> Sparse:
        """The tier's, after the last step."""
        if not self.losses:
            raise ProtocolError("an update from no batches")
        self._step(squares)
        change = self._descent.weights - self._start
        change[self._front] = front.dense()
        return Sparse(len(change), slice(None), change)

    def norm(self, front: NormStatistics) -> NormStatistics:
        if self._norm is None:
            raise ProtocolError("norm statistics from no batches")
        return NormStatistics(front.samples, np.concatenate([front.moments, self._norm.moments], axis=1))

    def _step(self, squares: float) -> None:
        if self._gradient is not None:
            self._descent.step(self._gradient, max(squares, self._squares))
        self._gradient = None

    def _run(self, graph: str, inputs: dict[str, Floats]) -> list[Floats]:
        outputs = self._session(self._tier.graphs[graph].digest).run(inputs)
        if not all(np.isfinite(one).all() for one in outputs):
            raise ProtocolError("its activations give values that are not finite")
        return outputs
