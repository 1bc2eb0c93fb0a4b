"""The widest model that a board can train, by the costs with which a gateway plans."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isfinite

from msgspec import structs

from tierfed.boards import MICROCONTROLLERS, Board, find_board
from tierfed.card import Tier
from tierfed.data import infer_schema, read_data
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.protocol.messages import Report
from tierfed.schema import Schema
from tierfed.workload import USEFUL_BATCH, full_plan, pace, ram_bytes, round_seconds
from tierfed_export.graphs import costs
from tierfed_export.graphs.trace import trace
from tierfed_export.layer_table import NoTable, with_table
from tierfed_export.model import user_code
from tierfed_export.model.instantiate import build_modules, seeded, settle_tiers, takes_width
from tierfed_export.model.objectives import choose_objective
from tierfed_export.model.preparing import prepare

STEPS = 64
"""Widths are tried in this many equal steps, up to the job's widest tier."""


@dataclass(frozen=True)
class Cost:
    """Of one round at one width."""

    width: float
    parameters: int
    ram: int
    seconds: float
    exceeds: tuple[str, ...]
    """`"RAM"`, `"time"`, both or neither."""


@dataclass(frozen=True)
class Fit:
    board: Board
    seconds: float
    samples: int
    batch: int
    tiers: dict[str, Cost]
    """The job's tiers, widest first."""
    widest: Cost | None
    """The widest width that fits, if any does."""
    beyond: Cost | None
    """The next width, which shows the limit. None if the job's widest tier fits."""

    @property
    def tier(self) -> str | None:
        """The widest of the job's tiers that fits."""
        return next((name for name, cost in self.tiers.items() if not cost.exceeds), None)


def fit_board(job: Job, board: Board | str, *, seconds: float | None = None, samples: int | None = None) -> Fit:
    """By default the budget is the gateway's, and a device holds an equal share of `data.train`.

    A microcontroller, given by its name, runs the C client on a lean plan.
    """
    firmware = board in MICROCONTROLLERS
    batch = min(job.train.batch, USEFUL_BATCH) if firmware else job.train.batch
    if isinstance(board, str):
        board = find_board(board)
    budget = pace(job) if seconds is None else seconds
    if not (isfinite(budget) and budget > 0) or (samples is not None and samples < 1):
        raise UsageError("the seconds and the samples must be above zero")
    schema = infer_schema(job)
    report = Report(samples=samples or _share(job, schema), memory=board.memory, speed=board.speed, link=board.link)
    report = structs.replace(report, can="table") if firmware else report
    with seeded(job.seed), user_code.load(job, schema) as code:
        job = settle_tiers(code, job)
        tier_at = _measurer(code, job, schema, firmware)
        widths = dict(sorted(job.tiers.items(), key=lambda entry: -entry[1]))
        own = [tier_at(width) for width in widths.values()]

        def cost(tier: Tier) -> Cost:
            plan = replace(full_plan(tier, () if firmware else own, job), batch=batch, copies=0)
            ram = ram_bytes(plan, report)
            time = round_seconds(plan, report, job)
            exceeds = ("RAM",) * (ram > board.memory) + ("time",) * (time > budget)
            return Cost(tier.width, tier.parameters, ram, time, exceeds)

        tiers = dict(zip(widths, map(cost, own), strict=True))
        widest = next((one for one in tiers.values() if not one.exceeds), None)
        beyond = next((one for one in reversed(tiers.values()) if one.width > (widest.width if widest else 0)), None)
        if beyond and takes_width(code, job):
            widest, beyond = _search(widest, beyond, own[0].width / STEPS, lambda width: cost(tier_at(width)))
    return Fit(board, budget, report.samples, batch, tiers, widest, beyond)


def _search(low: Cost | None, high: Cost, step: float, cost: Callable[[float], Cost]) -> tuple[Cost | None, Cost]:
    """Bisect between a width that fits, if one is known, and one that does not. A model may refuse some widths."""
    left = [step * count for count in range(1, STEPS) if (low.width if low else 0) < step * count < high.width]
    while left:
        width = left.pop(len(left) // 2)
        try:
            found = cost(width)
        except UsageError:
            continue
        place = bisect_left(left, width)
        low, high, left = (low, found, left[:place]) if found.exceeds else (found, high, left[place:])
    return low, high


def _measurer(code: user_code.Source, job: Job, schema: Schema, firmware: bool) -> Callable[[float], Tier]:
    """Costs come from traces, which hold no data. No graph is written or run."""
    names = {width: name for name, width in job.tiers.items()}

    def measure(width: float) -> Tier:
        name = names.get(width, "trial")
        modules = build_modules(code, job.model_copy(update={"tiers": {name: width}}))
        objective = choose_objective(schema, code.loss)
        network = prepare(modules, objective, job.model.freeze, bool(job.model.checkpoint))[name]
        tier = costs.tier(network, name, width, {graph: trace(network, graph) for graph in ("train", "infer")})
        try:
            return with_table(tier, network)[0] if firmware else tier
        except NoTable as error:
            raise UsageError(f"a microcontroller cannot run this model: {error}") from error

    return measure


def _share(job: Job, schema: Schema) -> int:
    if job.data.train and job.locate(job.data.train).exists():
        data = read_data(job.locate(job.data.train), schema)
        by_owner = data.owners is not None and job.data.split in (None, "device")
        owners = len(set(data.owners.tolist())) if by_owner and data.owners is not None else 0
        if len(data):
            return -(-len(data) // (owners or sum(entry.count for entry in job.fleet) or job.round.devices))
    if job.train.steps:
        return max(job.train.steps * job.train.batch, job.train.norm_samples)
    raise UsageError("there is no data.train to tell how many samples a device holds; give --samples N")
