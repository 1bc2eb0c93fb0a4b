"""Skewed fleets under the default settings, against pooled data and against tuned baselines; and two races to 90%.

Finished runs are kept in --out, so an interrupted benchmark resumes.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import field_race
from datasets import DATA
from field_pooled import pooled
from field_problems import FLEETS, HEART, NIID_BENCH, SPEECH, Fleet, Problem
from runs import heading, options, row, spread
from scenarios import run
from search import described

SEEDS = range(3)
RATES = (0.01, 0.05, 0.2)
BASELINES = {
    "FedAvg": ["method=fedavg"],
    "FedProx": ["method=fedavg", "train.proximal=0.01"],
    "HeteroFL": ["method=heterofl"],
}
TUNED_ON = "dirichlet:0.1"
"""Of a problem's several splits, the one on whose validation data the baselines' rates are chosen."""
PUBLISHED = {"One": 81.3, "Two": 96.7}
"""The best of FedAvg, SCAFFOLD, FedProx and FedNova in Flower's rerun of NIID-Bench."""


def scores(fleet: Fleet, out: Path, seed: int, baseline: str | None = None, rate: float = 0, validate: bool = False):
    """Return each tier's score in percent, widest first. FedAvg and FedProx give every device the widest model."""
    settings = []
    if baseline:
        settings = [*BASELINES[baseline], *field_race.SGD, f"train.lr={rate}", "train.schedule=cosine"]
    job = fleet.job(out, validate, seed, settings, one_tier=baseline in ("FedAvg", "FedProx"))
    tiers = run(job, out / "runs").tiers.values()
    return [100 * (getattr(tier.score, fleet.problem.metric) or 0.0) for tier in tiers]


def baseline_rate(problem: Problem, baseline: str, out: Path) -> float:
    fleets = [fleet for fleet in FLEETS if fleet.problem == problem]
    fleet = next((fleet for fleet in fleets if fleet.split == TUNED_ON), fleets[0])
    return max(RATES, key=lambda rate: fmean(scores(fleet, out, 100, baseline, rate, validate=True)))


def pooled_scores(problem: Problem, width: float, out: Path, alone: bool = False) -> list[float]:
    rate = max(RATES, key=lambda rate: pooled(problem, out, width, rate, 100, True, alone))
    return [pooled(problem, out, width, rate, seed, False, alone) for seed in SEEDS]


def race_result(title: str, name: str, figure: str, out: Path) -> tuple[list[float], int, str]:
    """Return what each seed spent, how many met the target, and the settings that were chosen."""
    choice = field_race.tune(title, name, figure, out)
    runs = [field_race.race(title, name, choice, out, seed, False) for seed in SEEDS]
    reached = sum(1 for status in runs if status.reached)
    return [field_race.cost(status, figure) for status in runs], reached, described(choice)


class Workers:
    """Runs each distinct call once, in a pool of processes. The results are asked for by the same call."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool
        self._calls: dict[tuple, Future] = {}

    def start(self, function: Callable, *arguments: object) -> Future:
        if (function, arguments) not in self._calls:
            self._calls[function, arguments] = self._pool.submit(function, *arguments)
        return self._calls[function, arguments]


def by_tier(runs: list[Future]) -> list[list[float]]:
    return [list(tier) for tier in zip(*(each.result() for each in runs), strict=True)]


def against_pooled(workers: Workers, out: Path) -> None:
    ours = {fleet: [workers.start(scores, fleet, out, seed) for seed in SEEDS] for fleet in FLEETS}
    references = {
        fleet: [workers.start(pooled_scores, fleet.pooled, fleet.problem.widths[end], out) for end in (0, -1)]
        for fleet in FLEETS
    }
    alone = {problem: workers.start(pooled_scores, problem, 1.0, out, True) for problem in (SPEECH, HEART)}
    heading("Fleet", "Widest", "Pooled", "Narrowest", "Pooled", "Each device alone, widest", "Middle tier")
    for fleet in FLEETS:
        widest, *middle, narrowest = by_tier(ours[fleet])
        wide, narrow = (f"{fmean(reference.result()):.1f}" for reference in references[fleet])
        by_itself = f"{fmean(alone[fleet.problem].result()):.1f}" if fleet.problem in alone else ""
        between = f"{fmean(middle[0]):.1f}" if middle else ""
        row(fleet.title, spread(widest), wide, spread(narrowest), narrow, by_itself, between)


def niid_bench(workers: Workers, out: Path) -> None:
    ours = {fleet: [workers.start(scores, fleet, out, seed) for seed in SEEDS] for fleet in NIID_BENCH}
    heading("Labels on a device", "tierfed", "Best published")
    for fleet, runs in ours.items():
        row(fleet.title, spread(by_tier(runs)[0]), PUBLISHED[fleet.title])


def baselines(workers: Workers, out: Path) -> None:
    pairs = [(fleet, name) for fleet in FLEETS for name in BASELINES]
    rates = {(fleet, name): workers.start(baseline_rate, fleet.pooled, name, out) for fleet, name in pairs}
    runs = {
        (fleet, name): workers.start(scores, fleet, out, 0, name, rates[fleet, name].result()) for fleet, name in pairs
    }
    heading("Fleet, with one seed", *BASELINES, "Rates chosen")
    for fleet in FLEETS:
        cells = []
        for name in BASELINES:
            widest, *narrower = runs[fleet, name].result()
            cells.append(" / ".join(f"{score:.1f}" for score in (widest, *narrower[-1:])))
        row(fleet.title, *cells, ", ".join(str(rates[fleet, name].result()) for name in BASELINES))


def races(workers: Workers, out: Path) -> None:
    rivals = {"seconds": "Full-model FedAvg", "battery_joules": "HeteroFL"}
    for figure, rival in rivals.items():  # One after the other, since tierfed's two searches share some runs.
        results = {
            (title, name): workers.start(race_result, title, name, figure, out)
            for title in field_race.RACES
            for name in ("tierfed", rival)
        }
        heading("To 90%", "Method", "Reached", figure, "Times tierfed's", "Settings chosen")
        for title in field_race.RACES:
            ours = fmean(results[title, "tierfed"].result()[0])
            for name in ("tierfed", rival):
                costs, reached, chosen = results[title, name].result()
                over = "over " if reached < len(SEEDS) else ""
                ratio = f"{over}{fmean(costs) / ours:.1f}"
                row(title, name, f"{reached} of {len(SEEDS)}", over + spread(costs), ratio, chosen)


TABLES = {"pooled": against_pooled, "niid-bench": niid_bench, "races": races, "baselines": baselines}


def main() -> None:
    parser = options(__doc__, "field")
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--workers", type=int, help="processes; by default one for each core")
    given = parser.parse_args()
    if not (DATA / "bearings").is_dir():
        parser.error("set TIERFED_DATA to a folder with har, bearings, spoken_digits, heart and mnist")
    for problem in {fleet.problem for fleet in FLEETS + NIID_BENCH}:
        for validate in (False, True):
            problem.job(given.out, validate, [])  # Its files are written here, before two workers can both try.
    os.environ["OMP_NUM_THREADS"] = "1"  # Each of the new processes gets one core.
    with ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn")) as pool:
        for name in given.only:
            TABLES[name](Workers(pool), given.out)


if __name__ == "__main__":
    main()
