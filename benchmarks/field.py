"""Skewed fleets under the default settings, against pooled data, tuned baselines and NIID-Bench's published figures.

Finished runs are kept in --out, so an interrupted benchmark resumes.
"""

from concurrent.futures import Executor, Future
from pathlib import Path
from statistics import fmean

from datasets import require
from field_pooled import pooled
from field_problems import FLEETS, NIID_BENCH, SGD, Fleet, Problem
from runs import heading, options, row, side_by_side, spread, trial

SEEDS = range(3)
VALIDATION_SEED = 100
RATES = (0.01, 0.05, 0.2)
BASELINES = {"FedAvg": "fedavg", "HeteroFL": "heterofl"}
PUBLISHED = {"mnist-one": 81.3, "mnist-two": 96.7}
"""The best of FedAvg, SCAFFOLD, FedProx and FedNova in Flower's rerun of NIID-Bench."""


def scores(fleet: Fleet, out: Path, seed: int, method: str = "", rate: float = 0, validate: bool = False):
    """Return each tier's score in percent, widest first. FedAvg gives every device the widest model."""
    settings = [f"method={method}", *SGD, f"train.lr={rate}", "train.schedule=cosine"] if method else []
    job = fleet.job(out, validate, seed, settings, one_tier=method == "fedavg")
    tiers = trial(job, out / "runs").tiers.values()
    return [100 * (getattr(tier.score, fleet.problem.metric) or 0.0) for tier in tiers]


def baseline_rate(fleet: Fleet, method: str, out: Path) -> float:
    return max(RATES, key=lambda rate: fmean(scores(fleet, out, VALIDATION_SEED, method, rate, validate=True)))


def baseline_cell(fleet: Fleet, method: str, out: Path) -> str:
    rate = baseline_rate(fleet, method, out)
    widest, *narrower = scores(fleet, out, 0, method, rate)
    return " / ".join(f"{score:.1f}" for score in (widest, *narrower[-1:])) + f" at {rate}"


def pooled_score(problem: Problem, width: float, out: Path) -> float:
    rate = max(RATES, key=lambda rate: pooled(problem, out, width, rate, VALIDATION_SEED, validate=True))
    return fmean(pooled(problem, out, width, rate, seed, validate=False) for seed in SEEDS)


def by_tier(runs: list[Future]) -> list[list[float]]:
    return [list(tier) for tier in zip(*(each.result() for each in runs), strict=True)]


def against_pooled(pool: Executor, fleets: list[Fleet], out: Path) -> None:
    references = {
        problem: [pool.submit(pooled_score, problem, problem.widths[end], out) for end in (0, -1)]
        for problem in dict.fromkeys(fleet.problem for fleet in fleets)
    }
    ours = {fleet: [pool.submit(scores, fleet, out, seed) for seed in SEEDS] for fleet in fleets}
    heading("Fleet", "Widest", "Pooled", "Narrowest", "Pooled")
    for fleet, runs in ours.items():
        widest, *_, narrowest = by_tier(runs)
        wide, narrow = (f"{reference.result():.1f}" for reference in references[fleet.problem])
        row(fleet.title, spread(widest), wide, spread(narrowest), narrow)


def against_baselines(pool: Executor, fleets: list[Fleet], out: Path) -> None:
    cells = {
        fleet: [pool.submit(baseline_cell, fleet, method, out) for method in BASELINES.values()] for fleet in fleets
    }
    heading("Fleet, with one seed", *BASELINES)
    for fleet, own in cells.items():
        row(fleet.title, *(cell.result() for cell in own))


def against_published(pool: Executor, names: list[str], out: Path) -> None:
    ours = {name: [pool.submit(scores, NIID_BENCH[name], out, seed) for seed in SEEDS] for name in names}
    heading("Fleet", "tierfed", "Best published")
    for name, runs in ours.items():
        row(NIID_BENCH[name].title, spread(by_tier(runs)[0]), PUBLISHED[name])


def main() -> None:
    every = FLEETS | NIID_BENCH
    parser = options(__doc__, "field")
    parser.add_argument("--only", nargs="+", choices=every, default=list(every))
    parser.add_argument("--baselines", action="store_true", help="also tune and run FedAvg and HeteroFL")
    given = parser.parse_args()
    problems = dict.fromkeys(every[name].problem for name in given.only)
    require(*(problem.source for problem in problems))
    for problem in problems:
        problem.write(given.out)
    with side_by_side() as pool:
        if fleets := [FLEETS[name] for name in given.only if name in FLEETS]:
            against_pooled(pool, fleets, given.out)
            if given.baselines:
                against_baselines(pool, fleets, given.out)
        if names := [name for name in given.only if name in NIID_BENCH]:
            against_published(pool, names, given.out)


if __name__ == "__main__":
    main()
