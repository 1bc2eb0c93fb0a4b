"""The part of a layer table that describes a fixed spectral front end. docs/protocol.md specifies it."""

import struct
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tierfed.util.arrays import Array

LARGEST_RADIX = 1021
"""The greatest prime factor that a transform's size may have."""
MOST_STEPS = 255
LARGEST_COUNT = 65535
"""The most signals, frames, values in a signal or a frame, and groups in a step."""
_HEADER = struct.Struct("<3Ii6H4B")
_STEP = struct.Struct("<2BH2I")
_REFLECTS = 1
_AVERAGES = 2

Operation = IntEnum(
    "Operation",
    "ADD MULTIPLY DIVIDE AT_LEAST AT_MOST POWER LOG ABSOLUTE GREATEST LEAST PEAK MEAN VARIANCE TRANSPOSE KEEP FILTERS",
    start=0,
)


@dataclass(frozen=True)
class Step:
    """One operation on an array, whose value at `i` belongs to group `i // stride % count`."""

    operation: Operation
    count: int = 1
    stride: int = 1
    constants: bytes = b""
    """Each group's operand as float32. An operation that needs operands and has none here takes the statistics."""
    on_statistics: bool = False
    """Whether it changes the statistics that an earlier step found, and not the array."""

    @staticmethod
    def by(operation: Operation, operand: float) -> "Step":
        """Make a step that has the same operand for every value."""
        return Step(operation, constants=np.array(operand, "<f4").tobytes())

    @staticmethod
    def filters(bank: Array) -> "Step":
        """Make the step of a filter bank with a row for each filter. The zeros at a row's ends are not stored."""
        places = []
        weights = []
        for row in bank:
            used = np.flatnonzero(row)
            first = used[0] if len(used) else 0
            taps = used[-1] + 1 - first if len(used) else 0
            places.append((first, taps))
            weights.append(row[first : first + taps])
        constants = np.array(places, "<u2").tobytes() + np.concatenate(weights).astype("<f4").tobytes()
        return Step(Operation.FILTERS, len(bank), constants=constants)

    @property
    def takes_statistics(self) -> bool:
        return Operation.GREATEST <= self.operation <= Operation.VARIANCE

    def encode(self) -> bytes:
        words = len(self.constants) // 4
        return _STEP.pack(self.operation, self.on_statistics, self.count, self.stride, words) + self.constants


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """The power spectra of a sample's frames, with steps on the sample, on each spectrum, and on all the features."""

    signals: int
    first: int
    """Where the first signal starts in the sample. Each further one starts `pitch` later."""
    pitch: int
    length: int
    reflects: bool
    """Whether a signal is reflected at its ends. Otherwise it is zero beyond them."""
    frames: int
    start: int
    """Where the first frame starts in a signal. Each further one starts `hop` later."""
    hop: int
    size: int
    window: bytes = b""
    """The float32 weights of a frame's first values, after which it is zero. Without any, all of it counts."""
    averages: bool = False
    """Whether the features are the mean of each signal's frames."""
    sample_steps: tuple[Step, ...] = ()
    frame_steps: tuple[Step, ...] = ()
    feature_steps: tuple[Step, ...] = ()

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.sample_steps, *self.frame_steps, *self.feature_steps)

    @property
    def points(self) -> int:
        """The size of the complex transform that the C client takes."""
        return self.size if self.size % 2 else self.size // 2

    @property
    def radix(self) -> int:
        """The greatest prime factor of `points`."""
        rest = self.points
        factor = 1
        while rest > 1:
            factor += 1
            while rest % factor == 0:
                rest //= factor
        return factor

    @property
    def spectrum_floats(self) -> int:
        """The room in which one frame is transformed, and then goes through its steps."""
        return 2 * self.points + 2

    def scratch_floats(self, values: int) -> int:
        """Count the room that tf_front_end.c needs for a sample of so many values."""
        spare = [step.count for step in self.steps if step.takes_statistics or step.operation == Operation.FILTERS]
        return values + self.spectrum_floats + max([4 * self.radix, *spare])

    def encode(self) -> bytes:
        body = self.window + b"".join(step.encode() for step in self.steps)
        header = _HEADER.pack(
            *((_HEADER.size + len(body)) // 4, self.first, self.pitch, self.start),
            *(self.signals, self.length, self.frames, self.hop, self.size, len(self.window) // 4),
            *(len(self.sample_steps), len(self.frame_steps), len(self.feature_steps)),
            (_REFLECTS if self.reflects else 0) | (_AVERAGES if self.averages else 0),
        )
        return header + body
