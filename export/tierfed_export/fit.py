"""The widest model that a board can train, by the costs with which a gateway plans."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, isfinite

from msgspec import structs

from tierfed.boards import MICROCONTROLLERS, Board, find_board
from tierfed.card import Tier
from tierfed.data import infer_schema, read_data
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.protocol.messages import Report
from tierfed.schema import Schema
from tierfed.workload import PLAIN_SGD, USEFUL_BATCH, full_plan, pace, ram_bytes, round_seconds
from tierfed_export.graphs import costs
from tierfed_export.graphs.emit import emit
from tierfed_export.graphs.trace import trace
from tierfed_export.layer_table import NoTable, with_table
from tierfed_export.model import user_code
from tierfed_export.model.frozen.constants import with_constants
from tierfed_export.model.functional import Network
from tierfed_export.model.instantiate import seeded, settle_tiers, takes_width
from tierfed_export.networks import build_networks, built_networks, cut_networks

STEPS = 64
"""Widths are tried in this many equal steps, up to the job's widest tier."""
TRIAL = "trial width"


@dataclass(frozen=True)
class Cost:
    """What one round at one width costs a board."""

    width: float
    parameters: int
    ram: int
    seconds: float
    exceeds: tuple[str, ...]
    """The limits that the round breaks: `"RAM"`, `"time"`, both or neither."""


@dataclass(frozen=True)
class Fit:
    """Which widths of a model one board can train within a round's time."""

    board: Board
    seconds: float
    """The time that a round may take."""
    samples: int
    """The number of samples that a device is taken to hold."""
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
    """Find the widest model that a board can train in one round.

    By default the time budget is the gateway's, and a device holds an equal share of `data.train`. A microcontroller,
    given by its name, runs the C client on a lean plan.
    """
    firmware = board in MICROCONTROLLERS
    batch = min(job.train.batch, USEFUL_BATCH) if firmware else job.train.batch
    if isinstance(board, str):
        board = find_board(board)
    budget = pace(Report(), job) if seconds is None else seconds
    if not (isfinite(budget) and budget > 0) or (samples is not None and samples < 1):
        raise UsageError("the seconds and the samples must be above zero")
    schema = infer_schema(job)
    report = Report(
        samples=samples or _samples_per_device(job, schema), memory=board.memory, speed=board.speed, link=board.link
    )
    if firmware:
        report = structs.replace(report, can="table,accumulate")
    with seeded(job.seed), user_code.load(job, schema) as code:
        job = settle_tiers(code, job)
        tier_at = _measurer(code, job, schema, firmware)
        widths = dict(sorted(job.tiers.items(), key=lambda entry: -entry[1]))
        job_tiers = [tier_at(width) for width in widths.values()]

        def cost(tier: Tier) -> Cost:
            plan = replace(full_plan(tier, () if firmware else job_tiers, job), batch=batch)
            if firmware:
                plan = replace(plan, descent=PLAIN_SGD)  # Every lean plan takes the same memory.
            ram = ram_bytes(plan, report)
            time = round_seconds(plan, report, job)
            exceeds = []
            if ram > board.memory:
                exceeds.append("RAM")
            if time > budget:
                exceeds.append("time")
            return Cost(tier.width, tier.all_parameters, ram, time, tuple(exceeds))

        tiers = dict(zip(widths, map(cost, job_tiers), strict=True))
        widest = next((found for found in tiers.values() if not found.exceeds), None)
        fitting_width = widest.width if widest else 0
        beyond = next((found for found in reversed(tiers.values()) if found.width > fitting_width), None)
        if beyond:
            widest, beyond = _search(widest, beyond, job_tiers[0].width / STEPS, lambda width: cost(tier_at(width)))
    return Fit(board, budget, report.samples, batch, tiers, widest, beyond)


def _search(low: Cost | None, high: Cost, step: float, cost: Callable[[float], Cost]) -> tuple[Cost | None, Cost]:
    """Bisect between a width that fits, if one is known, and one that does not. A model may refuse some widths."""
    lowest = low.width if low else 0
    untried = [step * count for count in range(1, STEPS) if lowest < step * count < high.width]
    while untried:
        width = untried.pop(len(untried) // 2)
        try:
            found = cost(width)
        except UsageError:
            continue
        place = bisect_left(untried, width)
        if found.exceeds:
            high = found
            untried = untried[:place]
        else:
            low = found
            untried = untried[place:]
    return low, high


def _measurer(code: user_code.Source, job: Job, schema: Schema, firmware: bool) -> Callable[[float], Tier]:
    """Return a function that gives the costs of a tier of any width.

    Costs come from traces, which hold no data. Only an agent's memory takes a run of the training graph.
    """
    networks, groups = build_networks(code, job, schema)
    names = {width: name for name, width in job.tiers.items()}
    top = next(iter(networks))

    def network_at(width: float) -> Network:
        if width in names:
            return networks[names[width]]
        if takes_width(code, job) and not groups.cut:
            return built_networks(code, job.model_copy(update={"tiers": {TRIAL: width}}), schema)[TRIAL]
        return cut_networks(code, job.model_copy(update={"tiers": {top: job.tiers[top], TRIAL: width}}), schema)[0][
            TRIAL
        ]

    def measure(width: float) -> Tier:
        name = names.get(width, TRIAL)
        network = network_at(width)
        if job.slicing.units == "prefix":
            network = with_constants(network, network.first_weights(), network.frozen, {})
        traces = {graph: trace(network, graph) for graph in ("train", "infer")}
        tier = costs.tier(network, name, width, traces)
        if not firmware:
            step_bytes = costs.step_bytes(network, emit(traces["train"], "train"))
            return structs.replace(tier, step_bytes=step_bytes)
        try:
            return with_table(tier, network)[0]
        except NoTable as error:
            raise UsageError(f"a microcontroller cannot run this model: {error}") from error

    return measure


def _samples_per_device(job: Job, schema: Schema) -> int:
    """Estimate how many samples one device holds."""
    if job.data.train and job.locate(job.data.train).exists():
        data = read_data(job.locate(job.data.train), schema)
        if len(data):
            if data.owners is not None and job.data.split in (None, "device"):
                devices = len(set(data.owners[:].tolist()))
            else:
                devices = sum(entry.count for entry in job.fleet) or job.round.devices
            return ceil(len(data) / devices)
    if job.train.steps:
        return max(job.train.steps * job.train.batch, job.train.norm_samples)
    raise UsageError("there is no data.train to tell how many samples a device holds; give --samples N")
