"""HeteRo-Select's published protocol on MNIST: its peak, and a race between selection methods.

Each method races with the settings that its trials on validation data chose. With --tune, those trials are run again.
"""

import sys
from pathlib import Path
from statistics import fmean

import protocol
from datasets import require
from runs import heading, options, row, spread
from search import Choice, described, search
from tierfed_broker import Status

SEEDS = 3
TRIALS = 10
VALIDATION_SEEDS = (100, 101)
TARGET = 0.9
HARDER = 0.91
"""The published target, for which each method is tuned, and one that takes many more rounds."""
MISSED = 1e6
RATES = {"train.lr": (0.05, 0.02, 0.01)}
PLAIN = ("train.masked_loss=false", "round.masked_rows=false", "train.weight_decay=0", "train.clip=2")
"""The local step of the published protocol, for every method."""
METHODS = {
    "tiered-select": (
        ("method=tiered-select",),
        RATES | {"round.keep_up": (0.3, 0.1), "compress.density": (0.3, 0.7), "score.speed": (1, 3)},
    ),
    "FedAvg": (
        ("method=heterofl", "round.weighting=samples"),
        RATES | {"train.momentum": (0.9, 0.5), "train.schedule": ("constant", "linear"), "train.proximal": (0, 0.1)},
    ),
    "Oort": (("method=oort",), RATES | {"round.over_select": (1.1, 1.3, 2.0), "train.momentum": (0.9, 0.5)}),
    "FedCG": (("method=fedcg",), RATES | {"compress.seconds": (15, 10, 20), "train.momentum": (0.9, 0.5)}),
    "HeteRo-Select, as published": ((), {"train.lr": (0.05,)}),
    "HeteRo-Select, tuned": (
        (),
        RATES | {"score.lr": ("true", "false"), "compress.curvature": (3, 0), "score.poll": (8, 0)},
    ),
}
CHOSEN = {
    "tiered-select": (0.02, 0.1, 0.7, 1),
    "FedAvg": (0.02, 0.9, "constant", 0),
    "Oort": (0.05, 1.3, 0.9),
    "FedCG": (0.02, 20, 0.9),
    "HeteRo-Select, as published": (0.05,),
    "HeteRo-Select, tuned": (0.01, "false", 0, 0),
}
"""What tuning chose, in the order of each method's axes."""


def scores(status: Status) -> list[float]:
    return [entry.accuracy["whole"] for entry in status.history]


def costs(status: Status, target: float) -> dict[str, float]:
    """Up to the first round at the target, or else to the last."""
    at = next((entry for entry in status.history if entry.accuracy["whole"] >= target), status.history[-1])
    return {
        "Rounds": at.round,
        "Seconds": at.seconds,
        "MB": (at.bytes_up + at.bytes_down) / 1e6,
        "Paper's MB": 4e-6 * at.values,
    }


def peak(out: Path) -> None:
    status = protocol.run(out, 0, [])
    heading("Peak, %", "Last round, %", *costs(status, TARGET))
    figures = (f"{amount:.3g}" for amount in costs(status, TARGET).values())
    row(f"{100 * max(scores(status)):.2f}", f"{100 * scores(status)[-1]:.2f}", *figures)


def settings(name: str, choice: Choice, target: float) -> list[str]:
    return [*PLAIN, *METHODS[name][0], f"target={target}", *(f"{key}={value}" for key, value in choice.items())]


def tune(name: str, out: Path) -> Choice:
    def seconds(choice: Choice, limit: float) -> float:
        used = 0.0
        for seed in VALIDATION_SEEDS:
            keys = settings(name, choice, TARGET)
            status = protocol.run(out, seed, keys, "validation", lambda now, left=limit - used: now.seconds > left)
            if (used := used + (costs(status, TARGET)["Seconds"] if status.reached else MISSED)) > limit:
                break
        print(f"{name}: {used:.0f} s with {choice}", file=sys.stderr, flush=True)
        return used

    return search(METHODS[name][1], TRIALS, seconds)


def race(out: Path, is_tuned_again: bool) -> None:
    heading(
        f"To {TARGET:.0%}",
        "Rounds",
        "Seconds",
        "MB, both ways",
        "MB, as the paper counts",
        f"Seconds to {HARDER:.0%}",
        "MB",
        "Settings",
    )
    for name, (_, axes) in METHODS.items():
        choice = tune(name, out) if is_tuned_again else dict(zip(axes, CHOSEN[name], strict=True))
        runs = [protocol.run(out, seed, settings(name, choice, HARDER)) for seed in range(SEEDS)]
        rounds, seconds, every, papers = zip(*(costs(status, TARGET).values() for status in runs), strict=True)
        over = "" if all(status.reached for status in runs) else "over "
        later = [costs(status, HARDER) for status in runs]
        harder = over + spread([cost["Seconds"] for cost in later]), f"{over}{fmean(cost['MB'] for cost in later):.2f}"
        figures = f"{fmean(rounds):.1f}", spread(seconds), f"{fmean(every):.2f}", f"{fmean(papers):.2f}"
        row(name, *figures, *harder, described(choice))


def main() -> None:
    parser = options(__doc__, "selection")
    parser.add_argument("--tune", action="store_true", help=f"give each method up to {TRIALS} trials first")
    given = parser.parse_args()
    require("mnist")
    race(given.out, given.tune)
    peak(given.out)


if __name__ == "__main__":
    main()
