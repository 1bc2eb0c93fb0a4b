"""The races of field.py: emulated time and battery energy until the widest tier scores 90%."""

from dataclasses import dataclass
from pathlib import Path

from field_problems import ACTIVITY, BEARINGS, Problem
from scenarios import BATTERIES, BOARDS, PANELS, SUNSHINE, run
from search import Choice, search
from tierfed_broker import Status

TARGET = 0.9
TRIALS = 5
MISSED = 1e6
"""In tuning, a run that misses the target costs this, times its error."""
RACES = {"Activity, by person": (ACTIVITY, "device"), "Bearings, Dirichlet 0.1": (BEARINGS, "dirichlet:0.1")}
MOST_ROUNDS = {ACTIVITY: 60, BEARINGS: 200}
SGD = ["train.momentum=0.9", "train.clip=1", "train.weight_decay=5e-4"]
"""Every baseline gets the optimizer that tierfed's local steps have."""
_COHORTS = {"round.devices": (7, 21, 4)}
_RATES = {"train.lr": (0.05, 0.2, 0.01)}


@dataclass(frozen=True)
class Runner:
    """One side of a race."""

    settings: list[str]
    axes: dict[str, tuple[object, ...]]
    has_tier_by_board: bool = False


RUNNERS = {
    "tierfed": Runner([], _COHORTS | {"round.pace": (84, 1, 0.5)}),
    "Full-model FedAvg": Runner(["method=fedavg", *SGD, "tiers={tier0=1.0}"], _RATES | _COHORTS),
    "HeteroFL": Runner(["method=heterofl"], _RATES | _COHORTS, has_tier_by_board=True),
}


def cost(status: Status, figure: str) -> float:
    """Return what it took to meet the target, or what a run that missed it had spent."""
    return getattr(status.entry(status.reached) if status.reached else status, figure) or 0.0


def race(title: str, name: str, choice: Choice, out: Path, seed: int, validate: bool, **limit) -> Status:
    problem, split = RACES[title]
    runner = RUNNERS[name]
    own = [f"seed={seed}", f"target={TARGET}", f"data.split={split}", f"fleet=[{_fleet(problem, runner, validate)}]"]
    own.append(f"rounds={MOST_ROUNDS[problem]}")
    chosen = [f"{key}={value}" for key, value in choice.items()]
    return run(problem.job(out, validate, [*own, *SUNSHINE, *runner.settings, *chosen]), out / "runs", **limit)


def tune(title: str, name: str, figure: str, out: Path) -> Choice:
    def spent(choice: Choice, limit: float) -> float:
        status = race(title, name, choice, out, 100, True, give_up=lambda now: cost(now, figure) > limit)
        return cost(status, figure) if status.reached else MISSED * (1 - (status.accuracy["tier0"] or 0))

    return search(RUNNERS[name].axes, TRIALS, spent)


def _fleet(problem: Problem, runner: Runner, validate: bool) -> str:
    """Seven devices of each board. Validation holds five people out of the activity data, and their devices go."""
    entries = []
    for place, board in enumerate(BOARDS):
        for charge, has_panel in BATTERIES:
            keys = [f"board='{board}'", "link='wifi'", f"battery={charge}"]
            if has_panel:
                keys.append(PANELS[board])
            if runner.has_tier_by_board:
                keys.append(f"tier='tier{min(place, len(problem.widths) - 1)}'")
            entries.append("{" + ",".join(keys) + "}")
    if validate and problem == ACTIVITY:
        del entries[1::4]
    return ",".join(entries)
