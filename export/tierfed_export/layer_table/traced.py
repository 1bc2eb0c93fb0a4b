"""What a tensor within a front end holds, in terms of what the C client can compute.

The C client keeps one array for a sample, in the order of signals, frames and bins. A model may reshape, transpose and
slice its tensors as it likes, so each is paired with a tensor of `places` in that array, which goes through the same.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import combinations
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tierfed.submodels.front_end import LARGEST_COUNT, FrontEnd, Operation, Step
from tierfed_export.layer_table.calls import BATCH, NoTable

PADDING = -1
"""The place of a zero that padding has added."""
IMAGINARY = 0.5
"""This is added to the place of a complex value, to stand for its imaginary part."""


class Shape(NamedTuple):
    """The axes of the C client's array. Before the transform, a signal is one frame, and its values are the bins."""

    signals: int
    frames: int
    bins: int

    @property
    def size(self) -> int:
        return prod(self)

    def places(self) -> Tensor:
        """Number the values of a whole batch."""
        return torch.arange(BATCH * self.size, dtype=torch.float64).view(BATCH, *self)

    def coordinates(self, places: Tensor) -> tuple[Tensor, ...]:
        """Return the sample, the signal, the frame and the bin of each place."""
        return torch.unravel_index(places.long(), (BATCH, *self))

    def groupings(self) -> list[tuple[int, int]]:
        """List each `count` and `stride` by which a step can go along neighbouring axes, the fewest groups first."""
        spans = [(prod(self[start:end]), prod(self[end:])) for start, end in combinations(range(4), 2)]
        return [(1, 1), *sorted(span for span in spans if 1 < span[0] <= LARGEST_COUNT)]

    def transposes(self) -> list[list[tuple[int, int]]]:
        """List the matrices that must be transposed in turn, for each of the six orders of the axes."""
        signals, frames, bins = self
        spectrogram = (frames, bins)
        signals_last = (signals, frames * bins)
        orders = [
            [],
            [spectrogram],
            [signals_last],
            [(signals * frames, bins)],
            [spectrogram, signals_last],
            [spectrogram, (signals * bins, frames)],
        ]
        return [[matrix for matrix in matrices if min(matrix) > 1] for matrices in orders]


class Form(Enum):
    """How far a transform's result is on its way to a power. The C client has only the last."""

    COMPLEX = auto()
    CONJUGATE = auto()
    PARTS = auto()
    SQUARED_PARTS = auto()
    NUMBERS = auto()


@dataclass(frozen=True, eq=False)
class Traced:
    """The values of one tensor: how the C client computes its array, and where in that each of them lies."""

    places: Tensor
    shape: Shape
    front_end: FrontEnd | None = None
    """The transform with all that comes before `steps`, or None if that has yet to come."""
    steps: tuple[Step, ...] = ()
    form: Form = Form.NUMBERS
    """In any other form than numbers, the steps apply to the power."""
    window: Tensor | None = None
    """Constants by which a signal has been multiplied last, in the shape of `places`."""
    source: "Traced | None" = None
    """For statistics, what they were taken of. Their first step takes them, and the others change them."""

    def is_like(self, other: "Traced") -> bool:
        """Say whether both tensors take their values from the same array."""
        fields = ("shape", "front_end", "steps", "form", "source")
        has_windows = self.window is not None or other.window is not None
        return not has_windows and all(getattr(self, name) == getattr(other, name) for name in fields)

    def is_same(self, other: "Traced") -> bool:
        return self.is_like(other) and torch.equal(self.places, other.places)

    def groups(self, axes: list[int]) -> Tensor:
        """Return a row of places for each result of a reduction over these axes."""
        others = [axis for axis in range(self.places.ndim) if axis not in axes]
        return self.places.permute(*others, *axes).reshape(-1, prod(self.places.shape[axis] for axis in axes))

    def then(self, *steps: Step) -> "Traced":
        """Return the values after further steps."""
        values = self.without_window()
        if values.form != Form.NUMBERS or (values.places == PADDING).any():
            raise NoTable("computes with complex numbers, or on a signal after padding it")
        return replace(values, steps=values.steps + steps)

    def with_operand(self, operation: Operation, operand: Tensor) -> "Traced":
        """Return the values after an operation with constants, which broadcast over them."""
        values = self.without_window()
        places, operand = torch.broadcast_tensors(values.places.long(), operand.float())
        for count, stride in values.shape.groupings():
            groups = places // stride % count
            constants = torch.ones(count).index_put((groups,), operand)
            if torch.equal(constants[groups], operand):
                step = Step(operation, count, stride, constants.numpy().astype("<f4").tobytes())
                return replace(values, places=places.double()).then(step)
        raise NoTable("has constants that do not go by channel, frame or frequency")

    def without_window(self) -> "Traced":
        """Make an ordinary step of a multiplication that no transform has taken for its window."""
        if self.window is None:
            return self
        return replace(self, window=None).with_operand(Operation.MULTIPLY, self.window)

    def statistics(self, operation: Operation, axes: list[int], shape: torch.Size) -> "Traced":
        """Return a statistic over some of the tensor's axes, in that shape."""
        values = self.as_array().then()
        groups = self.groups(axes)
        coordinates = self.shape.coordinates(groups)
        is_kept = [bool((coordinate == coordinate[:, :1]).all()) for coordinate in coordinates]
        kept = Shape(*(size if keeps else 1 for size, keeps in zip(self.shape, is_kept[1:], strict=True)))
        if not is_kept[0] or not groups[0].unique().numel() == groups.shape[1] == self.shape.size // kept.size:
            raise NoTable("takes a statistic over several samples, or over a part of an axis")
        firsts = [coordinate[:, 0] % size for coordinate, size in zip(coordinates, (BATCH, *kept), strict=True)]
        return Traced(kept.places()[*firsts].view(shape), kept, steps=(Step(operation),), source=values)

    def with_statistics(self, operation: Operation, statistics: "Traced", *changes: Step) -> "Traced":
        """Return the values after an operation with their own statistics, which first go through `changes`."""
        values = self.as_array().then()
        taken = values._statistic_for(statistics)
        places, given = torch.broadcast_tensors(values.places.long(), statistics.places.long())
        count, stride = values._grouping_of(statistics.shape)
        if not torch.equal(given, places // values.shape.size * count + places // stride % count):
            raise NoTable("applies a statistic to other values than it was taken of")
        return replace(values, places=places.double()).then(
            Step(taken, count, stride),
            *(replace(step, on_statistics=True) for step in (*statistics.steps[1:], *changes)),
            Step(operation, count, stride),
        )

    def _statistic_for(self, statistics: "Traced") -> Operation:
        """Return the statistic of these values that equals the given one, which may be of an earlier or later stage."""
        source = statistics.source
        assert source
        operation = statistics.steps[0].operation
        if (source.front_end, source.shape) == (self.front_end, self.shape):
            if source.steps == self.steps:
                return operation
            if operation == Operation.GREATEST and source.steps == (*self.steps, Step(Operation.ABSOLUTE)):
                return Operation.PEAK
            if operation == Operation.VARIANCE and self.steps[: len(source.steps)] == source.steps:
                since = [step for step in self.steps[len(source.steps) :] if not step.on_statistics]
                grouping = self._grouping_of(statistics.shape)
                shifts = (step.takes_statistics or step.operation == Operation.ADD for step in since)
                if all(shifts) and all((step.count, step.stride) in (grouping, (1, 1)) for step in since):
                    return operation  # A shift leaves a variance as it is.
        raise NoTable("applies a statistic to other values than it was taken of")

    def _grouping_of(self, kept: Shape) -> tuple[int, int]:
        """Return the `count` and `stride` of statistics that keep these axes."""
        axes = [axis for axis, size in enumerate(kept) if size > 1]
        if not axes:
            return 1, 1
        if prod(self.shape[axes[0] : axes[-1] + 1]) != kept.size or kept.size > LARGEST_COUNT:
            raise NoTable("normalises each frequency of several channels by itself")
        return kept.size, prod(self.shape[axes[-1] + 1 :])

    def as_array(self) -> "Traced":
        """Return values that the C client's array can hold. Of all statistics, that is only a mean over the frames."""
        if self.source is None:
            return self
        is_over_frames = self.shape == self.source.shape._replace(frames=1)
        if self.steps[0].operation != Operation.MEAN or not is_over_frames or not self.source.front_end:
            raise NoTable("takes a statistic for its input; of those, the C client has only a mean over the frames")
        front_end = replace(self.source.by_frame(), averages=True)
        return replace(self, front_end=front_end, steps=self.steps[1:], source=None)

    def by_frame(self, *steps: Step) -> FrontEnd:
        """Return the front end that runs all steps so far on each frame by itself, and then these."""
        assert self.front_end
        if not self.then().goes_by_frame():
            raise NoTable("filters, slices or averages a spectrum after a step that needs more than one frame")
        return replace(self.front_end, frame_steps=(*self.front_end.frame_steps, *self.steps, *steps))

    def goes_by_frame(self) -> bool:
        """Say whether the steps so far can run on each frame by itself."""
        if self.front_end and self.front_end.averages:
            return not self.steps
        by_bin = ((1, 1), (self.shape.bins, 1))
        return all((step.count, step.stride) in by_bin and not step.takes_statistics for step in self.steps)

    def trimmed(self) -> "Traced":
        """Leave out of a spectrogram's array whatever has been sliced off the tensor."""
        if self.form != Form.NUMBERS or not (self.front_end or self.source):
            return self
        sample, *coordinates = self.shape.coordinates(self.places)
        firsts = [int(coordinate.min()) for coordinate in coordinates]
        moved = [coordinate - first for coordinate, first in zip(coordinates, firsts, strict=True)]
        shape = Shape(*(int(coordinate.max()) + 1 for coordinate in moved))
        if shape == self.shape:
            return self
        keeping = [Step(Operation.KEEP, shape.bins, firsts[2])] if shape.bins < self.shape.bins else []
        whole = self.as_array().by_frame(*keeping)
        front_end = replace(
            whole,
            signals=shape.signals,
            first=whole.first + firsts[0] * whole.pitch,
            frames=whole.frames if whole.averages else shape.frames,
            start=whole.start + firsts[1] * whole.hop,
        )
        return Traced(shape.places()[sample, *moved], shape, front_end)

    def finished(self) -> FrontEnd:
        """Return the front end whose features lie in the order of this tensor."""
        values = self.as_array().then()
        assert values.front_end
        for matrices in self.shape.transposes():
            if torch.equal(_transposed(self.shape.places(), matrices), self.places.flatten()):
                steps = (*values.steps, *(Step(Operation.TRANSPOSE, *matrix) for matrix in matrices))
                return replace(values.front_end, feature_steps=steps)
        raise NoTable("takes its spectra with gaps, or in an order that is no transpose")


def _transposed(places: Tensor, matrices: list[tuple[int, int]]) -> Tensor:
    """Do what some steps that transpose do."""
    for rows, columns in matrices:
        places = places.reshape(-1, rows, columns).mT
    return places.flatten()
