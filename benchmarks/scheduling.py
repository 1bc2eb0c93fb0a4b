"""Emulated time and battery energy to a target accuracy, for tierfed's scheduling and for the baselines.

Each policy gets the same number of trials on validation data, for time and again for energy. The search changes one
setting at a time, and keeps what helps. The best is then run on the test data with three seeds.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from runs import heading, options, row, spread
from scenarios import BOARDS, TASKS, Pins, Task, run
from search import Choice, described, search
from tierfed_broker import Status

SEEDS = 3
MISSED = 1e6
"""In tuning, a run that misses the target costs this, times its error."""
FITTING = dict.fromkeys(BOARDS)
PINS = {"widest": FITTING, "by-board": dict(zip(BOARDS, ("large", "medium", "small"), strict=True))}


@dataclass(frozen=True)
class Policy:
    settings: tuple[str, ...]
    axes: dict[str, tuple[object, ...]]
    """The values to try for each key. The search starts from the first of each."""
    pins: Pins | None = None

    def run(self, task: Task, out: Path, choice: Choice, seed: int, validate: bool, keys: str = "", **limit) -> Status:
        settings = [*self.settings, *(f"{key}={value}" for key, value in choice.items() if key != "tiers")]
        return run(task.job(out, settings, self.pins or PINS[choice["tiers"]], seed, validate, keys), out, **limit)


DENSE = ("compress.density=1.0", "compress.bits=32")
SHARED = {"round.devices": (21, 7, 4), "train.batch": (16, 8, 32)}
FIXED_EPOCHS = SHARED | {"train.epochs": (1, 2)}
TIERED = {"tiers": tuple(PINS)} | FIXED_EPOCHS
HETEROFL = Policy(("method=heterofl", *DENSE, "round.selection=random"), TIERED)
SMALLEST = "tiers={small=0.125}"
ELASTIC = ("compress.density=0.25", "compress.bits=8", "train.min_work=0.1")
PACED = {"round.pace": (1.0, 2.0, 0.5), "round.weighting": ("samples", "work", "fednova")} | SHARED
THRIFTY = {"energy.budget": (1.0, 0.3, 3.0), "energy.favour": (30, 1000), "train.max_work": (1, 2)} | SHARED
COHORTS = {"har": (5, 3, 7)}
"""Where the energy search starts with few devices. With so few, the digits never reach their target."""
POLICIES = {
    "seconds": {
        "tierfed": Policy(ELASTIC, PACED, FITTING),
        "Full-model FedAvg": Policy(
            ("method=heterofl", *DENSE, "round.selection=random", "round.weighting=samples", "tiers={large=1.0}"),
            FIXED_EPOCHS,
            dict.fromkeys(BOARDS[:2]),
        ),
        "HeteroFL": HETEROFL,
        "All smallest": Policy((*ELASTIC, SMALLEST), PACED, FITTING),
    },
    "battery_joules": {
        "tierfed": Policy(ELASTIC, THRIFTY, FITTING),
        "HeteroFL": HETEROFL,
        "Oort": Policy(("method=oort", *DENSE, "round.selection=oort"), TIERED),
        "All smallest": Policy((*ELASTIC, SMALLEST), THRIFTY, FITTING),
    },
}


def cost(status: Status, figure: str) -> float:
    return getattr(status.history[status.reached - 1] if status.reached else status, figure) or 0.0


def tune(task: Task, policy: Policy, figure: str, out: Path) -> Choice:
    def total(choice: Choice, limit: float) -> float:
        used = 0.0
        for fold in range(len(task.folds)):
            left = limit - used
            status = policy.run(task, out, choice, fold, True, give_up=lambda now, left=left: cost(now, figure) > left)
            error = 1 - (next(iter(status.accuracy.values())) or 0)
            used += cost(status, figure) if status.reached else MISSED * error
            if used > limit:
                break
        print(f"{task.name}, {figure}: {used:.1f} with {choice}", file=sys.stderr)
        return used

    axes = {"train.lr": task.rates} | policy.axes
    if policy.axes is THRIFTY and task.name in COHORTS:
        axes["round.devices"] = COHORTS[task.name]
    return search(axes, task.trials, total)


def study(task: Task, figure: str, out: Path, names: list[str] | None) -> None:
    heading(f"{task.name}, to {task.target:.0%}", "Reached", "Rounds", figure, "Times tierfed's", "Settings chosen")
    ours = None
    for name, policy in POLICIES[figure].items():
        if names and name not in names:
            continue
        choice = tune(task, policy, figure, out)
        runs = [policy.run(task, out, choice, seed, False) for seed in range(SEEDS)]
        costs = [cost(status, figure) for status in runs]
        reached = sum(1 for status in runs if status.reached)
        ours = ours or fmean(costs)
        over = "over " if reached < SEEDS else ""
        rounds = f"{fmean(status.reached or status.rounds for status in runs):.0f}"
        chosen = described(choice)
        row(name, f"{reached} of {SEEDS}", rounds, over + spread(costs), f"{over}{fmean(costs) / ours:.2f}", chosen)


def main() -> None:
    parser = options(__doc__, "scheduling")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--figures", nargs="+", choices=list(POLICIES), default=list(POLICIES))
    parser.add_argument("--policies", nargs="+", help="only these; ratios are then to the first")
    given = parser.parse_args()
    for name in given.tasks:
        for figure in given.figures:
            study(TASKS[name], figure, given.out, given.policies)


if __name__ == "__main__":
    main()
