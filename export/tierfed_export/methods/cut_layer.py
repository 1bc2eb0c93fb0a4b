"""Choosing the cut layer for split learning: where a tier can be cut, and which cut suits a board."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec import UNSET
from msgspec.structs import replace
from rich.filesize import decimal
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from tierfed.boards import Board, find_board
from tierfed.card import Model, Tier
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.util.names import suggest
from tierfed.workload import SMALLEST_BATCH, USEFUL_BATCH
from tierfed_export.layer_table import NoTable, with_table
from tierfed_export.model.fourier.mode import RealArithmetic
from tierfed_export.model.frozen.constants import describe_constants
from tierfed_export.model.functional import Network
from tierfed_export.model.layer_hooks import WEIGHTED, watching
from tierfed_export.model.modes import Measure, Survey
from tierfed_export.model.split_halves import ClientHalf, CutPoint, at_input

_BATCH = 2


@dataclass(frozen=True)
class Candidate:
    """One way to cut a tier, with what its client half would cost a device."""

    client_half: ClientHalf
    tier: Tier
    """The client half as a tier, with estimated costs and no graphs."""
    table: bytes | str
    """The client half's layer table, or the reason why it has none."""

    def ram(self, batch: int) -> int:
        """Return the bytes that training needs: on the C client if there is a layer table, else on an agent."""
        return self.tier.arena(batch) if self.tier.table else self.tier.ram(batch)

    def seconds(self, board: Board, bits: int) -> float:
        """Estimate the time to train on one sample, send its activations and receive their gradient."""
        return self.tier.train_operations / board.speed + self.tier.cut * bits / 4 / board.link


def choose_cut(job: Job, model: Model, network: Network, tier: Tier, report: Callable[[str], None]) -> Candidate:
    """Return the cut that the job names, or else the best one for its board."""
    candidates = {found.client_half.cut.layer: found for found in _candidates(model, network, tier)}
    if not candidates:
        raise UsageError("the model cannot be split: it has no layer, after its first, through which everything passes")
    named = job.split.cut
    if named is None:
        return _best_for_board(job, candidates, report)
    if named not in candidates:
        raise UsageError(f"split.cut is {named!r}, where the model cannot be cut; {suggest(named, list(candidates))}")
    return candidates[named]


def _best_for_board(job: Job, candidates: dict[str, Candidate], report: Callable[[str], None]) -> Candidate:
    """Choose the quickest cut that leaves room for a useful batch, or else for any.

    Among the cuts that fit at all, those that the C client can run come first.
    """
    rules = job.split
    board = find_board(rules.board or "", job.folder)
    useful = min(USEFUL_BATCH, job.train.batch)
    least = min(SMALLEST_BATCH, useful)

    def drawbacks(candidate: Candidate) -> tuple[bool, bool, bool, float]:
        return (
            candidate.ram(least) > board.memory,
            not candidate.tier.table,
            candidate.ram(useful) > board.memory,
            candidate.seconds(board, rules.bits),
        )

    chosen = min(candidates.values(), key=drawbacks)
    for name, candidate in candidates.items():
        milliseconds = 1e3 * candidate.seconds(board, rules.bits)
        each = f"{candidate.tier.cut:,} activations and {milliseconds:,.1f} ms for each sample"
        verb = "Cutting" if candidate is chosen else "Could cut"
        report(f"{verb} before layer {name!r}: {decimal(candidate.ram(useful))} at batch {useful}, with {each}")
    if chosen.ram(least) > board.memory:
        needed = min(candidate.ram(least) for candidate in candidates.values())
        raise UsageError(
            f"no cut fits {rules.board}: it has {board.memory:,} bytes, and the smallest front needs {needed:,}; "
            "start the model with a smaller layer"
        )
    return chosen


def _candidates(model: Model, network: Network, tier: Tier) -> Iterator[Candidate]:
    """Yield a cut before each dense or convolution layer that can take one, and that follows weights that learn."""
    before: set[str] = set()
    for layer in model.layers:
        learned_before = before - set(network.frozen)
        if learned_before and isinstance(network.module.get_submodule(layer.name), WEIGHTED):
            found = _survey(network, layer.name, before)
            if found:
                yield _candidate(network, tier, *found)
        before |= set(layer.tensors)


def _candidate(network: Network, tier: Tier, cut: CutPoint, operations: int, values: int) -> Candidate:
    """Estimate a client half's costs from the operations and the float32 values of one sample's forward pass."""
    client_half = ClientHalf.of(network, cut)
    fixed_operations = tier.front_end.operations if tier.front_end else 0
    constants = describe_constants(client_half)
    if constants and tier.constants:
        constants = replace(constants, is_rounded=tier.constants.is_rounded)
    client_tier = replace(
        tier,
        parameters=client_half.parameters,
        norm_channels=cut.norm_channels,
        dropouts=client_half.dropouts,
        train_operations=operations + 2 * (operations - fixed_operations),
        infer_operations=operations,
        activation_bytes=4 * values,
        step_bytes=UNSET,
        activations=0,
        graphs={},
        table=None,
        cut=cut.size,
        constants=constants,
    )
    try:
        return Candidate(client_half, *with_table(client_tier, client_half))
    except NoTable as error:
        return Candidate(client_half, client_tier, str(error))


class _Arrival(NamedTuple):
    """The shape with which a forward pass reaches the cut layer, and its running totals until then."""

    shape: torch.Size
    dropouts: int
    norm_channels: int
    operations: int
    values: int


def _survey(network: Network, layer: str, before: set[str]) -> tuple[CutPoint, int, int] | None:
    """Try a cut at a layer's input, and return it with one sample's operations and values before it.

    Returns None unless all that follows depends on that input alone. The input is detached, so any gradient that
    still reaches `x` or the tensors `before` has gone round the cut.
    """
    first_weights = network.tensors({"weights": network.first_weights()})
    tensors = {name: tensor.clone().requires_grad_() for name, tensor in first_weights.items()}
    x = torch.ones(_BATCH, *network.schema.input, requires_grad=True)
    counter = FlopCounterMode(display=False)
    survey = Survey()
    measure = Measure()
    sizes = [x.numel()]
    arrivals: list[_Arrival] = []

    def note(given: Tensor) -> Tensor:
        channels = sum(map(len, measure.means))
        arrivals.append(_Arrival(given.shape, len(survey.masks), channels, counter.get_total_flops(), sum(sizes)))
        return given.detach()

    def count(_: str, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())

    with at_input(network.module, layer, note), watching(network.module, count):
        with counter, RealArithmetic():
            output = network.forward(tensors, {"x": x}, survey)
        with torch.no_grad():
            network.forward(tensors, {"x": x}, measure)
    leaks = torch.autograd.grad(output.sum(), [x, *(tensors[name] for name in before)], allow_unused=True)
    if len(arrivals) != 2:  # The layer must run once in each of the two passes.
        return None
    training, measuring = arrivals
    if training.shape[0] != _BATCH or any(leak is not None for leak in leaks):
        return None
    cut = CutPoint(layer, tuple(training.shape[1:]), tuple(before), training.dropouts, measuring.norm_channels)
    return cut, training.operations // _BATCH, training.values // _BATCH
