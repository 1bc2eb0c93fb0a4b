"""Split learning at export: where a tier can be cut, which cut suits a board, and the graphs of both halves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from rich.filesize import decimal
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from tierfed.boards import Board, find_board
from tierfed.card import Model, Tier
from tierfed.digests import describe
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.submodels import slices
from tierfed.util.arrays import Mask
from tierfed.util.names import suggest
from tierfed.util.onnx_session import Session
from tierfed.workload import SMALLEST_BATCH, USEFUL_BATCH
from tierfed_export.graphs import costs
from tierfed_export.graphs.emit import emit
from tierfed_export.graphs.trace import Trace, trace
from tierfed_export.layer_table import NoTable, with_table
from tierfed_export.model.functional import Network
from tierfed_export.model.layer_hooks import WEIGHTED, watching
from tierfed_export.model.modes import Measure, Survey
from tierfed_export.model.split_halves import Features, Front, Place, ServerHalf, at_input
from tierfed_export.verify.graphs import BATCHES, GRADIENT_TOLERANCE, close, on_every_draw, random_inputs


@dataclass(frozen=True)
class Option:
    front: Front
    tier: Tier
    """The front's, with estimates and no graphs."""
    table: bytes | str
    """Or why there is none."""

    def ram(self, batch: int) -> int:
        return self.tier.arena(batch) if self.tier.table else self.tier.ram(batch)

    def seconds(self, board: Board, bits: int) -> float:
        """For one sample."""
        return self.tier.train_operations / board.speed + self.tier.cut * bits / 4 / board.link


def with_split(
    job: Job, model: Model, network: Network, tier: Tier, probe: Tensor, report: Callable[[str], None]
) -> tuple[Model, Model, dict[str, bytes]]:
    """The model with the back's graphs in that tier, the front as a model of its own, and their files."""
    option = _choose(job, list(_options(model, network, tier)), report)
    front = option.front
    back = ServerHalf.of(network, option.front.place)
    traces = {graph: trace(front, graph) for graph in front.graphs}
    held = costs.activation_bytes(traces["train"])
    graphs = {name: emit(_without_loss(one), name) for name, one in traces.items()}
    rest = {graph: emit(trace(back, graph), graph) for graph in back.graphs}
    part = slices.of_tensors(model, tier, tensors := tuple(one for one in model.tensors if one.name in front.shapes))
    if problem := on_every_draw(lambda draw: _compare(network, front, graphs | rest, probe, part, draw)):
        raise UsageError(f"cut before {front.place.layer!r}, the halves do not match the model: {problem}")
    own = replace(option.tier, activation_bytes=held, graphs={name: describe(one) for name, one in graphs.items()})
    whole = replace(tier, graphs=tier.graphs | {name: describe(one) for name, one in rest.items()})
    layers = model.layers[: [layer.name for layer in model.layers].index(front.place.layer)]
    files = [*graphs.values(), *rest.values(), *[option.table] * isinstance(option.table, bytes)]
    return (
        replace(model, tiers=tuple(whole if one.name == tier.name else one for one in model.tiers)),
        replace(model, tensors=tensors, layers=layers, tiers=(own,), no_table=None if own.table else str(option.table)),
        {describe(one).digest: one for one in files if isinstance(one, bytes)},
    )


def features_graph(model: Model, network: Network) -> bytes:
    """FedGH's. The gateway trains the head with arithmetic of its own, so that must be one dense layer."""
    head = {tensor.name for tensor in slices.shared_tensors(model, "head")}
    layer = next(layer for layer in model.layers if head & set(layer.tensors))
    if layer.kind != "Linear" or layer != model.layers[-1] or head != set(layer.tensors):
        raise UsageError(f"FedGH needs a Linear as the model's last layer, and the head starts at {layer.name!r}")
    return emit(trace(Features.of(network, Place(layer.name, ())), "features"), "features")


def _without_loss(traced: Trace) -> Trace:
    return Trace(traced.program, traced.inputs, {name: one for name, one in traced.outputs.items() if name != "loss"})


def _choose(job: Job, options: list[Option], report: Callable[[str], None]) -> Option:
    """The quickest cut that leaves room for a useful batch, or else for any."""
    names = [one.front.place.layer for one in options]
    rules = job.split
    if not options:
        raise UsageError("the model cannot be split: it has no layer, after its first, through which everything passes")
    if rules.cut is not None:
        if rules.cut not in names:
            raise UsageError(f"split.cut is {rules.cut!r}, where the model cannot be cut; {suggest(rules.cut, names)}")
        return options[names.index(rules.cut)]
    board = find_board(rules.board or "", job.folder)
    useful = min(USEFUL_BATCH, job.train.batch)
    least = min(SMALLEST_BATCH, useful)
    chosen = min(
        options,
        key=lambda one: (
            one.ram(least) > board.memory,
            not one.tier.table,
            one.ram(useful) > board.memory,
            one.seconds(board, rules.bits),
        ),
    )
    for name, one in zip(names, options, strict=True):
        each = f"{one.tier.cut:,} activations and {1e3 * one.seconds(board, rules.bits):,.1f} ms for each sample"
        verb = "Cutting" if one is chosen else "Could cut"
        report(f"{verb} before layer {name!r}: {decimal(one.ram(useful))} at batch {useful}, with {each}")
    if chosen.ram(least) > board.memory:
        needed = min(one.ram(least) for one in options)
        raise UsageError(
            f"no cut fits {rules.board}: it has {board.memory:,} bytes, and the smallest front needs {needed:,}; "
            "start the model with a smaller layer"
        )
    return chosen


def _options(model: Model, network: Network, tier: Tier) -> Iterator[Option]:
    before: set[str] = set()
    for at, layer in enumerate(model.layers):
        learns = before - set(network.frozen) and isinstance(network.module.get_submodule(layer.name), WEIGHTED)
        if learns and (found := _survey(network, layer.name, before)):
            front = Front.of(network, found[0])
            (place, operations, values) = found
            own = replace(tier, parameters=front.parameters, norm_channels=place.norm_channels, dropouts=front.dropouts)
            own = replace(
                own, train_operations=3 * operations, infer_operations=operations, activation_bytes=4 * values
            )
            own = replace(own, activations=0, graphs={}, table=None, cut=place.size)
            try:
                yield Option(front, *with_table(own, front))
            except NoTable as error:
                yield Option(front, own, str(error))
        before |= set(model.layers[at].tensors)


def _survey(network: Network, layer: str, before: set[str]) -> tuple[Place, int, int] | None:
    """The place, and one sample's operations and values before it. None unless all that follows depends on it alone."""
    tensors = {name: one.clone().requires_grad_() for name, one in network.unpack(network.first_weights()).items()}
    x = torch.ones(2, *network.schema.input, requires_grad=True)
    counter = FlopCounterMode(display=False)
    survey = Survey()
    measure = Measure()
    sizes = [x.numel()]
    seen = []

    def note(given: Tensor) -> Tensor:
        channels = sum(map(len, measure.means))
        seen.append((given.shape, len(survey.masks), channels, counter.get_total_flops(), sum(sizes)))
        return given.detach()

    def count(_: str, output: object) -> None:
        sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    with at_input(network.module, layer, note), watching(network.module, count):
        with counter:
            output = network.forward(tensors, {"x": x}, survey)
        with torch.no_grad():
            network.forward(tensors, {"x": x}, measure)
    leaks = torch.autograd.grad(output.sum(), [x, *(tensors[name] for name in before)], allow_unused=True)
    if len(seen) != 2 or seen[0][0][0] != 2 or any(one is not None for one in leaks):
        return None
    (shape, dropouts, _, operations, values), (_, _, channels, *_) = seen
    return Place(layer, tuple(shape[1:]), tuple(before), dropouts, channels), operations // 2, values // 2


def _compare(
    network: Network, front: Front, graphs: dict[str, bytes], probe: Tensor, part: Mask, draw: int
) -> str | None:
    inputs = random_inputs(network, "train", probe, BATCHES[-1], draw)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    own = {name: arrays[name] for name in front.inputs("forward", 1)} | {"weights": arrays["weights"][part]}
    (given,) = Session(graphs["forward"]).run(own)
    del arrays["x"]
    _, gradient, slope = Session(graphs["back"]).run(arrays | {"activations": given})
    gradient[part] += Session(graphs["train"]).run(own | {"slope": slope})[0]
    matches = close(torch.tensor(gradient), network.run("train", inputs)["gradient"], GRADIENT_TOLERANCE)
    return None if matches else "the gradient differs"
