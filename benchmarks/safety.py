"""Whether training keeps to the reserve when it costs more than the profile says, and how good the forecast is."""

from dataclasses import replace
from statistics import median

from datasets import DATA
from runs import files, heading, options, row
from runs import run as run_example
from scenarios import BOARDS, TASKS, run
from tierfed_emulator import BOARDS as PROFILES

SEEDS = 3
SMALL_BATTERIES = {"pi4": 0.005, "pi-zero2": 0.005, "esp32": 0.0005}
"""Watt-hours, so few that training empties them within the job."""
NO_IDLING = {name: replace(PROFILES[name], idle_watts=0) for name in BOARDS}
"""Idling would empty such batteries before training could."""
POINTS = (0.25, 0.5, 0.75)


def reserve(out) -> None:
    heading("True cost", "Devices that trained", "Ended within 5 points of the reserve", "Lowest in training, %")
    for cost in (1.0, 1.3):
        entries = [
            f"{{board='{board}',count=7,link='wifi',battery=0.9,battery_wh={capacity},cost={cost}}}"
            for board, capacity in SMALL_BATTERIES.items()
        ]
        settings = [f"fleet=[{','.join(entries)}]", "round.evaluate_every=10", "round.deadline=10", "target=1"]
        jobs = [TASKS["har"].job(out, settings, dict.fromkeys(BOARDS), seed, False) for seed in range(SEEDS)]
        runs = [run(job, out, boards=NO_IDLING) for job in jobs]
        lows = [device.battery_min_training for status in runs for device in status.devices.values() if device.updates]
        row(f"{cost:.0%}", len(lows), sum(low < 0.25 for low in lows), f"{100 * min(lows):.1f}")


def forecasts(out) -> None:
    """Over the activity job, fine-tuning included, and over the spoken digits until their target."""
    heading("Median error, %", *(f"At {point:.0%} of the rounds" for point in POINTS))
    settings = [*files(DATA / "har"), "round.evaluate_every=60"]
    runs = [run_example("activity/job.toml", [*settings, f"seed={n}"], out / f"forecast-{n}") for n in range(SEEDS)]
    speech = TASKS["spoken_digits"]
    paced = ["round.pace=1", "train.min_work=0.1", "train.lr=0.2", "round.devices=21"]
    targeted = [run(speech.job(out, paced, dict.fromkeys(BOARDS), seed, False), out) for seed in range(SEEDS)]
    for name, some in {"Fixed rounds": runs, "To a target": targeted}.items():
        for figure in ("seconds", "joules"):
            row(
                f"{name}: {figure}",
                *(f"{median(_error(status, point, figure) for status in some):.0f}" for point in POINTS),
            )


def _error(status, point: float, figure: str) -> float:
    then = status.history[round(point * status.rounds) - 1]
    true = getattr(status, figure) - getattr(then, figure)
    return 100 * abs(getattr(then.forecast, figure) / true - 1)


if __name__ == "__main__":
    folder = options(__doc__, "scheduling").parse_args().out
    reserve(folder)
    forecasts(folder)
