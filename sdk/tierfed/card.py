"""The card: all that a gateway or a device needs to know about a job's models and data, with no torch.

A model is one flat float32 vector: its tensors in order, each in C order. A tier's vector is laid out the
same way, with the tier's own shapes. Axes that shrink together with the width share an index group.
Frozen tensors lie outside the vector, among each tier's constants.
"""

from math import prod
from typing import Annotated, Literal

import msgspec

from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.names import MAX_TIER_NAME, name_pattern, suggest
from tierfed.util.record import Record

MAIN = "main"
"""The name of `[model]`. A group's model has the group's name."""
FRONT = "front"
"""The name of the first layers of one of its tiers, which a device runs in split learning."""
FRONT_END = "front-end"
"""The name of the graph of a tier's fixed front end."""
BATCH = "batch"
"""The input by whose length the part of a graph that follows the front end knows the batch's size."""
FROZEN = "frozen/"
"""With a tensor's name, this names the input that holds a frozen tensor."""
OFFSET = "offset/"
"""With a tensor's name, this names the input that a tier adds to its slice of that tensor."""
Shared = Literal["all", "extractor", "head", "none"]
"""Which layers leave a device in a personal job."""

BYTES_IN_VECTORS = 16
"""For each parameter: the weights, the round's starting copy, momentum and the residual, all float32."""
TRAINING_BYTES_PER_PARAMETER = BYTES_IN_VECTORS + 8
"""The runtime holds the gradient twice, by tensors and as a vector."""
IDLE_AGENT_BYTES = 72_000_000
"""An agent that has joined a job and has no samples, on 64-bit Linux."""
RUNTIME_BYTES = 28_000_000
"""What an agent grows by for any task: the runtime's code, loaded graphs, and the allowance."""
_ALLOWANCE = 3_000_000
_MOST_KEPT_BY_MALLOC = 24_000_000
"""An agent keeps the memory of freed arrays for the next ones: that of about two vectors, and at most this."""
BYTES_PER_CONSTANT = 6
"""An agent holds a constant as float32, and for a moment also in the 16 bits in which it came."""
_MOST_LEFT_BY_CONSTANTS = 48_000_000
"""Unpacking them and running their layers leaves gaps of about their size in memory, and at most this."""
BYTES_BESIDE_FEATURES = 64
"""About what an agent stores with a sample's features, to find and to check them."""


def beyond_allowance(size: int) -> int:
    """Return what a task's own figure has to count of an overhead. `RUNTIME_BYTES` covers that of a small model."""
    return max(0, size - _ALLOWANCE)


def after_front_end(graph: str) -> str:
    """Name the part of a graph that follows the fixed front end."""
    return f"{graph}-rest"


def fixed_input(place: int) -> str:
    """Name the input by which that part takes one of the front end's outputs."""
    return f"fixed{place}"


class Axis(Record, frozen=True, kw_only=True):
    """An axis that follows a group: unit `g` of `G` owns positions `(o * G + g) * inner + i`."""

    group: str
    outer: int = 1
    """Repeats of the whole group, such as heads or gates."""
    inner: int = 1
    """Positions within a unit, as when channels are flattened."""


Pattern = Axis | tuple[Axis | int, ...] | None
"""How one axis of a tensor follows the width.

None is an axis that is whole in every tier. A tuple's parts lie end to end, and its numbers are stretches that are
always whole.
"""


class Tensor(Record, frozen=True, kw_only=True):
    """One tensor of a model's weights, and how each of its axes shrinks with the width."""

    name: str
    """Its key in the user's `state_dict`."""
    shape: tuple[int, ...]
    """Its shape in the widest tier."""
    axes: tuple[Pattern, ...]
    role: Literal["extractor", "head", "frozen"] = "extractor"
    """A frozen tensor is in the vector only if slices move over its units, or if the bundle has no constants."""
    label_axis: int | None = None
    """The axis that has one row for each class or token. A further row, the mask token's, is no label's."""

    @property
    def size(self) -> int:
        return prod(self.shape)


class Layer(Record, frozen=True, kw_only=True):
    """One module of the user's model, with the names of its tensors."""

    name: str
    kind: str
    """The module's class name."""
    tensors: tuple[str, ...] = ()


class Blob(Record, frozen=True, kw_only=True):
    """The digest and size of some bytes, by which a peer asks for them and checks them."""

    digest: str
    size: int


class Constants(Record, frozen=True, kw_only=True):
    """What a tier's graphs take that no round changes: frozen tensors, and offsets on the tensors that train."""

    blob: Blob
    """Their values in order: as float32 in a bundle, and as they travel in the card that a device gets."""
    shapes: dict[str, tuple[Annotated[int, msgspec.Meta(ge=0)], ...]]
    """The shape of each, by the name of the input that takes it."""
    is_rounded: bool = False
    """Whether devices get the large ones in 16 bits."""

    def count(self, kind: str = "") -> int:
        """Count all the values, or only the `FROZEN` or `OFFSET` ones."""
        return sum(prod(shape) for name, shape in self.shapes.items() if name.startswith(kind))


class Dropout(Record, frozen=True, kw_only=True):
    """A training graph's input that holds 0 with probability `p`, and otherwise `1 / (1 - p)`."""

    input: str
    shape: tuple[int, ...]
    """The input's shape for one sample."""
    p: float


class BatchNorm(Record, frozen=True, kw_only=True):
    """One use of a batch norm that devices measure."""

    channels: int
    eps: float
    gain: str | None = None
    shift: str | None = None
    """The names of its two tensors, if it has both to itself and they learn."""


class Table(Record, frozen=True, kw_only=True):
    """A tier's layer table for the C client, and the bytes of its work area: `fixed`, and `each` for every sample."""

    blob: Blob
    fixed: int
    each: int
    slack: int
    """The bytes by which a download or an upload may outgrow the weights."""
    forward: int = 0
    """The whole work area for one sample that only runs forward, or 0 in a bundle that does not say."""
    needs: tuple[str, ...] = ()
    """The words that a client's `can` must have for it to read this table."""
    frozen: int = 0
    """The number of frozen weights that follow the tier's vector in the C client's."""


class FrontEnd(Record, frozen=True, kw_only=True):
    """What a tier computes from each sample alone before any weight that trains: a spectrogram, or frozen layers."""

    operations: int
    """Its part of the tier's operations for one sample, in training and in prediction alike."""
    size: int
    """The bytes of one sample's features."""
    is_kept: bool
    """Whether local steps can use kept features, which they cannot if they augment the samples."""
    has_weights: bool = False
    """Whether it has frozen layers, and so takes some of the tier's constants."""
    memory: int = 0
    """The bytes of activations that it holds at once. An agent runs it on one sample at a time."""

    @property
    def kept_size(self) -> int:
        """The bytes that an agent needs to keep one sample's features."""
        return self.size + BYTES_BESIDE_FEATURES


class Tier(Record, frozen=True, kw_only=True):
    """One width of a model. Its graphs take any batch size `N`:

    - `train`: `weights [parameters]`, `x [N, *input]`, `y` (int64 `[N]`, or float32 `[N, outputs]`), for
      classification `label_mask [outputs]`, and each dropout's input -> `loss []`, `gradient [parameters]`, and
      the model's own `output`. `tierfed.training.feeds` makes these inputs.
    - `distil`, if the job distils into this tier: as `train`, with a wider tier's `output` as `teacher`, and no `y`.
    - `norm`, if the tier has `norm_channels`: `weights`, `x` -> `norm [2, norm_channels]`, the batch's mean and
      biased variance at the input of each norm that is not frozen.
    - `infer`: `weights`, `norm` if the tier has `norm_channels`, `x` -> `output [N, outputs]`.
    - `evaluate`: as `infer`, and also -> `ranges [2, activations]`, each activation's least and greatest value.
    - `sums`, with `norm_channels` or a `head`: as `infer` -> `output`; `features [N, features]`, the head's input;
      and `moments [2, norm_channels]`, the batch's mean and biased variance at each norm's input.
    - `gradient`, with a `head`: as `infer`, with `y` -> `loss`, the squared distance of the outputs from one-hot
      labels, summed over the batch; and its `gradient`, with `norm` held constant.

    - `features`, for FedGH: `weights`, `x` -> `activations`, the head's input.
    - `back`, if the tier is split: as `train`, with `activations [N, cut]` for `x` -> `loss`, `gradient`, and their
      `slope`, the loss's gradient there. With batch norm, `back-norm`: `weights`, `activations` -> `norm`.

    A front has `forward`: `weights`, `x` and dropout -> `activations`; `train`, which also takes `slope` ->
    `gradient`; and `norm`: `weights`, `x` -> `activations`, and `norm` if it has batch norm.

    With a `front_end`, the graph `front-end` takes `x` -> features, and `train-rest` and the like take those too, as
    `fixed0` and so on, and `batch [N]`. Each of those declares only the inputs that it uses. An agent runs the two
    parts in place of the whole graph.

    With `constants`, each graph also takes those, by name.

    `x` and `y` are unscaled, and NaN in `x` stands for the mean.
    """

    name: Annotated[str, msgspec.Meta(pattern=name_pattern(MAX_TIER_NAME))]
    width: float
    groups: dict[str, int]
    """The units that it keeps of each group."""
    parameters: int
    """The length of its vector."""
    norm_channels: int
    """The channels of the batch norms that devices measure. A frozen norm has its statistics in the weights."""
    norms: tuple[BatchNorm, ...] = ()
    """The norms that those channels belong to, in the order in which they run."""
    activations: int
    train_operations: int
    """Floating-point operations to train on one sample."""
    infer_operations: int
    activation_bytes: int
    """Memory that training holds for each sample of a batch."""
    step_bytes: tuple[tuple[int, int], ...] | msgspec.UnsetType = msgspec.UNSET
    """Some batch sizes in ascending order, each with the memory that onnxruntime takes for a training step.

    Earlier bundles do not say, and nor does the card that devices get, by which a child gateway knows its parent's job.
    """
    dropouts: tuple[Dropout, ...] = ()
    graphs: dict[str, Blob]
    table: Table | None = None
    cut: int = 0
    """For the device's half of a split tier, the activations of one sample at the cut layer. Otherwise 0."""
    front_end: FrontEnd | None = None
    constants: Constants | None = None

    @property
    def all_parameters(self) -> int:
        """The number of its weights, with the frozen ones that lie outside its vector."""
        return self.parameters + (self.constants.count(FROZEN) if self.constants else 0)

    @property
    def table_parameters(self) -> int:
        """The length of the C client's vector."""
        return self.parameters + (self.table.frozen if self.table else 0)

    @property
    def constants_name(self) -> str:
        """The word by which a device reports that it holds the tier's constants."""
        return f"{self.name}.{FRONT}" if self.cut else self.name

    @property
    def constants_ram(self) -> int:
        """The bytes that an agent needs for the tier's constants."""
        return BYTES_PER_CONSTANT * self.constants.count() if self.constants else 0

    @property
    def vectors_ram(self) -> int:
        """The bytes that an agent needs for its copies of the weights, outside the runtime."""
        return BYTES_IN_VECTORS * self.parameters + min(8 * self.all_parameters, _MOST_KEPT_BY_MALLOC)

    @property
    def front_end_ram(self) -> int:
        """The bytes that an agent needs to run the fixed front end."""
        return self.front_end.memory if self.front_end else 0

    @property
    def scoring_graph(self) -> str:
        """The name of the graph by which an agent scores the tier."""
        return "infer" if after_front_end("infer") in self.graphs else "evaluate"

    def agent_graphs(self, name: str) -> tuple[Blob, ...]:
        """Return what an agent runs for a graph: that graph, or else the front end and the rest."""
        if self.front_end and {FRONT_END, after_front_end(name)} <= self.graphs.keys():
            return self.graphs[FRONT_END], self.graphs[after_front_end(name)]
        return (self.graphs[name],)

    def ram(self, batch: int) -> int:
        """Return the bytes that training needs, beyond the runtime and the data."""
        tensors = self.parameters * TRAINING_BYTES_PER_PARAMETER + batch * self.activation_bytes
        with_gaps = self.vectors_ram + self._step_ram(batch)
        training = max(tensors, beyond_allowance(with_gaps)) + self.constants_ram + self.front_end_ram
        return max(training, beyond_allowance(self._finishing_ram))

    @property
    def _finishing_ram(self) -> int:
        """The bytes that an agent needs to put the finished model's file together, beside the tier's constants."""
        size = 4 * self.constants.count() if self.constants else 0
        return 2 * size + min(size, _MOST_LEFT_BY_CONSTANTS) + self.vectors_ram

    def _step_ram(self, batch: int) -> int:
        """Interpolate `step_bytes`. Beyond their last batch, they grow in proportion."""
        if not self.step_bytes:
            return 0
        low = 0
        at_low = self.step_bytes[0][1]
        for high, at_high in self.step_bytes:
            if batch <= high:
                return at_low + (at_high - at_low) * (batch - low) // (high - low)
            low = high
            at_low = at_high
        return at_low * batch // low

    def arena(self, batch: int, copies: int = 0, accumulates: bool = True) -> int:
        """Return exactly the bytes that the C client needs.

        Momentum takes one further copy of the weights, and so does FedProx. A client that `accumulates` gradients can
        take the samples one at a time, for the price of one more copy, unless the tier has a batch norm or is split.
        """
        table = self.table
        assert table
        work = table.fixed + max(batch * table.each, table.slack + table.each)
        if accumulates and not (self.norm_channels or self.cut):
            work = min(work, table.fixed + table.each + max(table.slack, 4 * self.table_parameters))
        return table.blob.size + 4 * (2 + copies) * self.table_parameters + 8 * self.norm_channels + work

    def pass_arena(self, vectors: int, sums: int, backward: bool = False) -> int:
        """Return the bytes that the C client needs to take samples one at a time, with the fleet's statistics.

        It holds so many `vectors` of the weights' length, and `sums` further floats.
        Going `backward` takes one more vector, and every stage's activations at once.
        """
        table = self.table
        assert table
        work = table.forward or table.fixed + table.each
        if backward:
            work = 4 * self.table_parameters + table.fixed + table.each
        floats = vectors * self.table_parameters + 2 * self.norm_channels + sums
        return table.blob.size + 4 * floats + table.slack + work


class Ancestor(Record, frozen=True, kw_only=True):
    """A model with fewer classes, from which a switch carried the weights over."""

    run: str
    shapes: tuple[tuple[int, ...], ...]
    """The shape that each tensor had."""
    rows: tuple[int, ...]
    """The number that each of its classes has now."""
    words: dict[str, int] = {}
    """The number of words that each of its columns of categories had."""


class Cut(Record, frozen=True, kw_only=True):
    """How export came to cut a model's narrow tiers from the widest, where `build` did not make them."""

    reason: str
    whole: tuple[str, ...]
    """The layers whose output could not be narrowed, apart from the last."""


class Model(Record, frozen=True, kw_only=True):
    """One network as the card describes it: its tensors, its layers, and the tiers that are cut from it."""

    groups: dict[str, int]
    """Each group's units in the widest tier."""
    tensors: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    """The layers, in the order in which they run."""
    tiers: tuple[Tier, ...]
    """The tiers, widest first."""
    no_table: str | None = None
    """Why the C client cannot run it."""
    stored_statistics: tuple[tuple[str, str], ...] = ()
    """The names of each frozen batch norm's mean and variance, which are frozen tensors of the whole model."""
    head: tuple[str, str] | None = None
    """The names of the weight and bias of the last layer, if that is a dense one whose outputs are the logits."""
    cut: Cut | None = None
    ancestors: tuple[Ancestor, ...] = ()
    """In a personal job, the latest models that it grew from, by which devices carry their own layers over."""
    order: dict[str, tuple[int, ...]] = {}
    """For each group that export reordered by importance, the number that each unit has in the user's own model."""

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    def tier(self, name: str) -> Tier:
        for tier in self.tiers:
            if tier.name == name:
                return tier
        raise UsageError(f"the job has no tier {name!r}; {suggest(name, (tier.name for tier in self.tiers))}")


class Card(Record, frozen=True, kw_only=True):
    """The card describes a job's models and data to the gateway and its devices."""

    data: Schema
    models: dict[str, Model]
    schemas: dict[str, Schema] = {}
    """Each group's data."""

    def schema(self, model: str) -> Schema:
        """Return the schema of the data that this model reads."""
        return self.schemas.get(model, self.data)

    def for_group(self, group: str) -> "Card":
        """Return the card as the group's devices get it, without the other groups' models."""
        models = {name: model for name, model in self.models.items() if name in (group, FRONT)}
        return Card(data=self.schema(group), models=models)
