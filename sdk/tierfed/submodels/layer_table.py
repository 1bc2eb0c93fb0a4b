"""The layer table, from which the C client trains and predicts. docs/protocol.md specifies it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from math import prod
from typing import NamedTuple

import numpy as np

from tierfed.card import Table, Tier
from tierfed.digests import describe
from tierfed.schema import Schema
from tierfed.submodels.branches import Array, Term, place
from tierfed.submodels.front_end import FrontEnd
from tierfed.util.arrays import Floats
from tierfed.util.joined import Joined

MAGIC = b"TFL1"
MAGIC_WITH_FLAGS = b"TFL2"
"""Clients from before the flags would not heed them, and refuse a table that starts with this."""
MOST_FLOATS = 1 << 24
"""The most floats in a model's weights, and in one sample at any stage."""
MOST_STAGES = 255
MOST_CLASSES = 256
LONGEST_AXIS = 65535
LONGEST_STRIDE = 4096
HISTOGRAM_FLOATS = 226
"""The room in which the C client counts an autoencoder's scores."""
ROLES = ("weight", "bias", "gain", "shift")
_HEADER = struct.Struct("<4sI3f8H4B")
_STAGES_FIELD = 8
_FLAGS_FIELD = -1
_LANES = 4
_NOTE_ROOM = 64
_STAGE = struct.Struct("<4I4f27H6B")
_ABSENT = 0xFFFFFFFF
_DROPS_CHANNELS = 0x10
_LABEL_ROWS = 0x20
_JOINS = 0x40
_TRANSPOSES = 0x80

Norm = IntEnum("Norm", "NONE BATCH GROUP FROZEN_BATCH", start=0)
Activation = IntEnum("Activation", "NONE IDENTITY RELU RELU6 SIGMOID TANH SILU HARDSWISH HARDSIGMOID ELU", start=0)
Pooling = IntEnum("Pooling", "NONE MAX MEAN_OF_WINDOW MEAN_OF_INPUT", start=0)
Flag = IntFlag("Flag", "READS_CHANNELS_LAST TAKES_CHANNELS_LAST SPECTRA CODES LABELS ONE_LOGIT BRANCHES AUTOENCODER")
_FLAGS_OF_WORD = {
    "transpose": Flag.READS_CHANNELS_LAST | Flag.TAKES_CHANNELS_LAST,
    "front-end": Flag.SPECTRA | Flag.CODES,
    "multi-label": Flag.LABELS | Flag.ONE_LOGIT,
    "branches": Flag.BRANCHES,
    "autoencoder": Flag.AUTOENCODER,
}
"""A client that has one of these words in its `can` knows those flags."""


class Dims(NamedTuple):
    """The shape of one sample's activations."""

    channels: int
    height: int = 1
    width: int = 1

    @property
    def plane(self) -> int:
        """The values in one channel."""
        return self.height * self.width

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Dims":
        """Make the dimensions from one sample's shape. A signal is one line high."""
        return cls(shape[0], *[1] * (3 - len(shape)), *shape[1:])


class Window(NamedTuple):
    """The window of a convolution or a pool along one axis. A pool with a stride of 0 is adaptive."""

    size: int = 1
    stride: int = 1
    pad: int = 0
    dilation: int = 1


@dataclass
class Stage:
    """A dense layer or convolution, a norm, an activation, a pool and dropout, in that order. Any may be left out.

    A join may stand in the place of the dense layer.
    """

    input: Dims
    mid: Dims
    """The shape after the dense layer or convolution, and before the pool."""
    output: Dims
    tensors: dict[str, int] = field(default_factory=dict)
    """Where each of the stage's tensors starts in the weights, by its role."""
    frozen: set[str] = field(default_factory=set)
    scale: float = 1.0
    groups: int = 1
    filter: tuple[Window, Window] = (Window(), Window())
    is_transposed: bool = False
    norm: Norm = Norm.NONE
    norm_groups: int = 0
    statistics: int = 0
    """Where a frozen batch norm's means start in the weights. Its variances follow them."""
    eps: float = 0.0
    activation: Activation = Activation.NONE
    slope: float = 0.0
    pooling: Pooling = Pooling.NONE
    pool: tuple[Window, Window] = (Window(), Window())
    dropout: float = 0.0
    drops_channels: bool = False
    label_rows: bool = False
    skips: int = 0
    """So many stages lie between this one and the one whose output it takes."""
    terms: tuple[Term, ...] = ()
    """A join is the sum of these. It takes no other input."""

    @property
    def in_place(self) -> bool:
        """Whether the stage has neither weights nor a join to write an array of its own, and so works on its input."""
        return not (self.fan_in or self.terms)

    def reads(self, index: int) -> list[int]:
        """List the values that the stage reads, given its own index."""
        return [value for term in self.terms for value in term.values] if self.terms else [index - self.skips]

    @property
    def bare(self) -> bool:
        """Whether nothing follows the dense layer or convolution."""
        return not (self.norm or self.activation or self.pooling or self.dropout)

    @property
    def dense(self) -> bool:
        """Whether the stage is a dense layer, and no convolution."""
        return self.input.plane == self.mid.plane == 1 and all(
            window.size == 1 and not window.pad for window in self.filter
        )

    @property
    def fan_in(self) -> int:
        """The inputs that each output is summed from, or 0 if the stage has no dense layer or convolution."""
        if "weight" not in self.tensors:
            return 0
        return self.input.channels // self.groups * prod(window.size for window in self.filter)

    def encode(self) -> bytes:
        flags = sum(1 << ROLES.index(role) for role in self.frozen)
        if self.drops_channels:
            flags |= _DROPS_CHANNELS
        if self.label_rows:
            flags |= _LABEL_ROWS
        if self.terms:
            flags |= _JOINS
        if self.is_transposed:
            flags |= _TRANSPOSES
        # A frozen batch norm has no groups, so their field holds the low 16 bits of where its statistics start.
        statistics_high, statistics_low = divmod(self.statistics, 1 << 16)
        return _STAGE.pack(
            *(self.tensors.get(role, _ABSENT) for role in ROLES),
            *(self.scale, self.eps, self.slope, self.dropout),
            *(*self.input, *self.mid, *self.output, self.groups, self.norm_groups or statistics_low),
            *(number for window in (*self.filter, *self.pool) for number in window),
            *(self.norm, self.activation, self.pooling),
            flags,
            statistics_high,
            self.skips,
        )


@dataclass
class Layers:
    """All that a model does to a scaled sample: any fixed front end, and then the stages."""

    stages: list[Stage]
    features: int = 0
    """The floats of one sample that the stages start from."""
    takes_channels_last: bool = False
    front_end: FrontEnd | None = None
    codes: tuple[int, ...] = ()
    """If categories are made one-hot, the codes that each channel can hold, or 0 for a channel of numbers."""
    label_weights: tuple[float, ...] = ()
    """For multi-label, the weight in the loss of a sample that has each label."""
    one_logit: bool = False
    """Whether the last stage gives one logit for two classes."""

    @property
    def has_branches(self) -> bool:
        """Whether the stages are more than a chain, or have a layer that only a client with branches knows."""
        return any(
            stage.skips or stage.terms or stage.is_transposed or stage.activation > Activation.HARDSWISH
            for stage in self.stages
        )

    def flags(self, schema: Schema) -> Flag:
        has_two_axes = 1 < schema.channels < prod(schema.input)
        wanted = {
            Flag.READS_CHANNELS_LAST: schema.channels_last and has_two_axes,
            Flag.TAKES_CHANNELS_LAST: self.takes_channels_last,
            Flag.SPECTRA: self.front_end,
            Flag.CODES: self.codes,
            Flag.LABELS: schema.task == "multi-label",
            Flag.ONE_LOGIT: self.one_logit,
            Flag.BRANCHES: self.has_branches,
            Flag.AUTOENCODER: schema.task == "autoencoder",
        }
        return Flag(sum(flag for flag, is_wanted in wanted.items() if is_wanted))


def channels_first(schema: Schema) -> tuple[int, ...]:
    """Return a sample's shape as the C client augments and scales it."""
    if schema.channels_last:
        return (schema.channels, *schema.input[:-1])
    return schema.input if schema.input[0] == schema.channels else (1, *schema.input)


def encode(layers: Layers, tier: Tier, schema: Schema) -> bytes:
    """Return a tier's layer table: a header, the stages, the scaling of inputs and targets, and what its flags add."""
    flags = layers.flags(schema)
    scales = np.broadcast_arrays(schema.mean, schema.std)
    if tier.cut or schema.task != "regression":  # The gateway's half of a split model scales the targets.
        targets = np.broadcast_arrays((0,), (1,))
    else:
        targets = np.broadcast_arrays(schema.target_mean, schema.target_std)
    header = _HEADER.pack(
        *(MAGIC_WITH_FLAGS if flags else MAGIC, tier.all_parameters),
        *(tier.train_operations, tier.infer_operations, schema.noise),
        *Dims.of(channels_first(schema)),
        *(len(layers.stages), schema.outputs, len(scales[0]), len(targets[0]), schema.crop),
        *(not schema.has_classes, schema.flip, bool(tier.cut), flags),
    )
    additions = [
        np.concatenate([*scales, *targets], dtype="<f4").tobytes(),
        _encode_branches(layers) if layers.has_branches else b"",
        np.array(layers.label_weights, "<f4").tobytes(),
        np.pad(np.array(layers.codes, "<u2"), (0, len(layers.codes) % 2)).tobytes(),
        layers.front_end.encode() if layers.front_end else b"",
    ]
    return b"".join([header, *map(Stage.encode, layers.stages), *additions])


def _encode_branches(layers: Layers) -> bytes:
    terms = [term.encode(index) for index, stage in enumerate(layers.stages) for term in stage.terms]
    places = [struct.pack("<2I", z.start, output.start) for z, output in _forward_arrays(layers)]
    return b"".join([struct.pack("<I", len(terms)), *places, *terms])


def measure(contents: bytes, layers: Layers, tier: Tier, schema: Schema) -> Table:
    """Work out the memory that the C client counts for this table, in tf_table.c and tf_arena.c."""
    stages = layers.stages
    first_trained = next(index for index, stage in enumerate(stages) if set(stage.tensors) - stage.frozen)
    scratch = max(max(stage.mid.plane, stage.fan_in * (1 if stage.dense else _LANES)) for stage in stages)
    if layers.front_end:
        scratch = max(scratch, layers.front_end.scratch_floats(prod(schema.input)))
    if layers.one_logit:
        scratch = max(scratch, schema.outputs)
    fixed = scratch + sum(2 * stage.mid.channels for stage in stages if stage.norm) + tier.norm_channels
    fixed += sum(stage.mid.channels for stage in stages if stage.norm == Norm.FROZEN_BATCH)
    targets = schema.outputs if schema.has_targets else 1
    if schema.task == "autoencoder":  # It keeps each sample as it should be rebuilt.
        targets += prod(schema.input)
        fixed += HISTOGRAM_FLOATS
    each = max(prod(stage.output) for stage in stages[first_trained:]) + targets
    for stage in stages:
        if not stage.in_place:
            each += prod(stage.mid)
        if not stage.bare:
            each += prod(stage.output)
        each += stage.norm_groups
    if stages[0].in_place and not stages[0].norm:
        fixed += layers.features
    else:
        each += layers.features
    if tier.cut:  # Room for a batch's note, and then for the answer.
        fixed += _NOTE_ROOM
        each += tier.cut + tier.cut // 16 + targets
    parameters = tier.all_parameters
    slack = 256 + parameters // 128 + parameters // 32 + 8 * len(stages) + 2 * tier.norm_channels
    forward = scratch + targets + _forward_span(layers)
    needs = tuple(word for word, flags in _FLAGS_OF_WORD.items() if flags & layers.flags(schema))
    sizes = {"fixed": 4 * fixed, "each": 4 * each, "slack": 4 * slack, "forward": 4 * forward}
    return Table(blob=describe(contents), needs=needs, frozen=parameters - tier.parameters, **sizes)


def _forward_span(layers: Layers) -> int:
    """Count the floats that one sample's activations take, in a pass that only runs forward."""
    if not layers.has_branches:
        return max(map(_forward_floats, layers.stages))
    return max(layers.features, *(array.end for pair in _forward_arrays(layers) for array in pair))


def _forward_arrays(layers: Layers) -> list[tuple[Array, Array]]:
    """Place each stage's arrays before and after its pool, so that each lasts until its last reader has run."""
    values = [Array(layers.features, 0, 0)]
    made = []
    pairs = []
    for index, stage in enumerate(layers.stages):
        for value in stage.reads(index):
            values[value].last = index
        if stage.in_place:
            z = values[index - stage.skips]
        else:
            z = Array(prod(stage.mid), index, index)
            made.append(z)
        output = z
        if stage.pooling:
            output = Array(prod(stage.output), index, index)
            made.append(output)
        values.append(output)
        pairs.append((z, output))
    place(values[0], made)
    return pairs


def _forward_floats(stage: Stage) -> int:
    """Count the activations that a chain's stage holds at once, in a pass that lets go of each as the next is made."""
    before = prod(stage.input) if stage.fan_in else 0
    after = prod(stage.output) if stage.pooling else 0
    return prod(stage.mid) + max(before, after)


def with_scaling(table: bytes, scaling: bytes) -> bytes:
    """Return a table with other means and deviations for its input, of which there must be as many as before."""
    start = _HEADER.size + _STAGE.size * _HEADER.unpack_from(table)[_STAGES_FIELD]
    return table[:start] + scaling + table[start + len(scaling) :]


def model_blob(
    table: bytes, rounds: int, norm: Floats | None, weights: Floats, threshold: float | None = None
) -> Joined:
    """Return a finished model as the C client stores it. An autoencoder's ends with its threshold, or 0 for none."""
    arrays = [weights] if norm is None else [norm.ravel(), weights]
    if _HEADER.unpack_from(table)[_FLAGS_FIELD] & Flag.AUTOENCODER:
        arrays.append(np.array([threshold or 0], np.float32))
    return Joined([table, struct.pack("<I", rounds), *(np.ascontiguousarray(array, "<f4").data for array in arrays)])
