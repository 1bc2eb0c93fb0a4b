"""Emulated time and battery energy until the widest tier scores 90%, on a fleet of three kinds of board.

Each side runs with the settings that its trials on validation data chose. With --tune, those trials are run again.
"""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from statistics import fmean

from datasets import require
from field_problems import ACTIVITY, BEARINGS, SGD, Problem
from runs import heading, options, row, side_by_side, spread, trial
from search import Choice, described, search
from tierfed_broker import Status

TARGET = 0.9
SEEDS = range(3)
TRIALS = 5
MISSED = 1e6
"""In tuning, a run that misses the target costs this, times its error."""
RACES = {"Activity, by person": (ACTIVITY, "device"), "Bearings, Dirichlet 0.1": (BEARINGS, "dirichlet:0.1")}
MOST_ROUNDS = {ACTIVITY: 60, BEARINGS: 200}
BOARDS = ("pi4", "pi-zero2", "esp32")
PANELS = {"pi4": "solar=20,battery_wh=100", "pi-zero2": "solar=5,battery_wh=20", "esp32": "solar=1"}
BATTERIES = ((1.0, True), (0.9, False), (0.6, True), (0.5, False), (1.0, True), (0.6, True), (0.3, False))
"""For the seven of each board: the starting charge, and whether it has a panel."""
SUNSHINE = [
    f"emulation.sunshine='{files('pvlib') / 'data/723170TYA.CSV'}'",
    "emulation.day=172",
    "emulation.start=10:00",
]
"""Greensboro's measured year, on the morning of 21 June."""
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
RIVALS = {"seconds": "Full-model FedAvg", "battery_joules": "HeteroFL"}
CHOSEN = {
    ("seconds", "Activity, by person", "tierfed"): (7, 84),
    ("seconds", "Activity, by person", "Full-model FedAvg"): (0.2, 7),
    ("seconds", "Bearings, Dirichlet 0.1", "tierfed"): (21, 84),
    ("seconds", "Bearings, Dirichlet 0.1", "Full-model FedAvg"): (0.2, 21),
    ("battery_joules", "Activity, by person", "tierfed"): (7, 84),
    ("battery_joules", "Activity, by person", "HeteroFL"): (0.2, 7),
    ("battery_joules", "Bearings, Dirichlet 0.1", "tierfed"): (4, 0.5),
    ("battery_joules", "Bearings, Dirichlet 0.1", "HeteroFL"): (0.05, 7),
}
"""What tuning chose, in the order of each runner's axes."""


def cost(status: Status, figure: str) -> float:
    """Return what it took to meet the target, or what a run that missed it had spent."""
    return getattr(status.entry(status.reached) if status.reached else status, figure) or 0.0


def race(title: str, name: str, choice: Choice, out: Path, seed: int, validate: bool, **limit) -> Status:
    problem, split = RACES[title]
    runner = RUNNERS[name]
    own = [f"seed={seed}", f"target={TARGET}", f"data.split={split}", f"fleet=[{_fleet(problem, runner, validate)}]"]
    own.append(f"rounds={MOST_ROUNDS[problem]}")
    chosen = [f"{key}={value}" for key, value in choice.items()]
    return trial(problem.job(out, validate, [*own, *SUNSHINE, *runner.settings, *chosen]), out / "runs", **limit)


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


def result(figure: str, title: str, name: str, out: Path, is_tuned_again: bool) -> tuple[list[float], int, Choice]:
    """Return what each seed spent, how many met the target, and the settings."""
    if is_tuned_again:
        choice = tune(title, name, figure, out)
    else:
        choice = dict(zip(RUNNERS[name].axes, CHOSEN[figure, title, name], strict=True))
    runs = [race(title, name, choice, out, seed, False) for seed in SEEDS]
    return [cost(status, figure) for status in runs], sum(1 for status in runs if status.reached), choice


def main() -> None:
    parser = options(__doc__, "race")
    parser.add_argument("--tune", action="store_true", help=f"give each side {TRIALS} trials on validation data first")
    given = parser.parse_args()
    require(*(problem.source for problem in MOST_ROUNDS))
    for problem in MOST_ROUNDS:
        problem.write(given.out)
    with side_by_side() as pool:
        for figure, rival in RIVALS.items():  # One after the other, since tierfed's two searches share some runs.
            results = {
                (title, name): pool.submit(result, figure, title, name, given.out, given.tune)
                for title in RACES
                for name in ("tierfed", rival)
            }
            heading("To 90%", "Method", "Reached", figure, "Times tierfed's", "Settings")
            for (title, name), found in results.items():
                costs, reached, choice = found.result()
                over = "over " if reached < len(SEEDS) else ""
                ratio = fmean(costs) / fmean(results[title, "tierfed"].result()[0])
                cells = over + spread(costs), f"{over}{ratio:.1f}", described(choice)
                row(title, name, f"{reached} of {len(SEEDS)}", *cells)


if __name__ == "__main__":
    main()
