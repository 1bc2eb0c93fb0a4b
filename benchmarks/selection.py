"""HeteRo-Select's published protocol on MNIST: its peak, a race against the baselines, and its ablations.

In the race each method gets the same trials on validation data, for time. The best then runs with three seeds.
"""

import sys
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from protocol import DEVICES, setup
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

SMALL = ("model.args.hidden=[32]", "rounds=40")
SMALL_TARGET = 0.93
SMALL_LINKS = 25_450 / 2_781_514
"""So that this model takes as long to send as AlexNet does on the published links."""
ABLATIONS = {
    "As published": (),
    "One learning rate for all": ("score.lr=false",),
    "No curvature": ("compress.curvature=0",),
    "Equal densities": ("score.density=false",),
    "Equal weights": ("round.weighting=equal",),
    "No loss term": ("score.loss=0", "score.poll=0"),
    "No diversity": ("score.diversity=0",),
    "No fairness or staleness": ("score.fairness=0", "score.staleness=0"),
    "A fixed 0.9 of the residual": ("compress.adaptive_retain=false", "compress.retain=0.9"),
    "No server momentum": ("server.optimizer=sgd",),
    "No proximal term": ("train.proximal=0",),
    "Last losses, and no poll": ("score.poll=0",),
}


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
    status = setup(out, 0, []).run(out)
    heading("Peak, %", "Last round, %", *costs(status, TARGET))
    figures = (f"{amount:.3g}" for amount in costs(status, TARGET).values())
    row(f"{100 * max(scores(status)):.2f}", f"{100 * scores(status)[-1]:.2f}", *figures)


def tune(name: str, out: Path) -> tuple[list[str], Choice]:
    def settings(choice: Choice) -> list[str]:
        return [*PLAIN, *METHODS[name][0], f"target={TARGET}", *(f"{key}={value}" for key, value in choice.items())]

    def seconds(choice: Choice, limit: float) -> float:
        used = 0.0
        for seed in VALIDATION_SEEDS:
            found = setup(out, seed, settings(choice), "validation")
            status = found.run(out, give_up=lambda now, left=limit - used: now.seconds > left)
            if (used := used + (costs(status, TARGET)["Seconds"] if status.reached else MISSED)) > limit:
                break
        print(f"{name}: {used:.0f} s with {choice}", file=sys.stderr, flush=True)
        return used

    return settings(choice := search(METHODS[name][1], TRIALS, seconds)), choice


def race(out: Path) -> None:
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
    for name in METHODS:
        settings, choice = tune(name, out)
        runs = [setup(out, seed, [*settings, f"target={HARDER}"]).run(out) for seed in range(SEEDS)]
        rounds, seconds, every, papers = zip(*(costs(status, TARGET).values() for status in runs), strict=True)
        over = "" if all(status.reached for status in runs) else "over "
        later = [costs(status, HARDER) for status in runs]
        harder = over + spread([cost["Seconds"] for cost in later]), f"{over}{fmean(cost['MB'] for cost in later):.2f}"
        figures = f"{fmean(rounds):.1f}", spread(seconds), f"{fmean(every):.2f}", f"{fmean(papers):.2f}"
        row(name, *figures, *harder, described(choice))


def central_losses(job, shares) -> list[float]:
    """Each device's loss under a model fitted to a little of everyone's data."""
    inputs = [share.x.reshape(len(share), -1) / 255 for share in shares]
    x = np.concatenate([features[:50] for features in inputs])
    y = np.concatenate([share.y[:50] for share in shares])
    model = LogisticRegression(max_iter=300).fit(x, y)
    return [log_loss(share.y, model.predict_proba(features)) for share, features in zip(shares, inputs, strict=True)]


def ablations(out: Path) -> None:
    variants = {name: (settings, None, out) for name, settings in ABLATIONS.items()}
    variants["Fixed links, dealt at random"] = (), lambda *_: np.random.default_rng(0).random(DEVICES), out / "dealt"
    variants["High losses on the slow links"] = (), central_losses, out / "slow"
    heading(
        "Variant", "Peak, %", f"Rounds to {SMALL_TARGET:.0%}", "Seconds", "MB, both ways", "MB, as the paper counts"
    )
    for name, (settings, slowest, folder) in variants.items():
        status = setup(out, 0, [*SMALL, *settings], slowest=slowest, links=SMALL_LINKS).run(folder)
        over = "over " if max(scores(status)) < SMALL_TARGET else ""
        figures = zip(costs(status, SMALL_TARGET).values(), (",.0f", ",.0f", ".1f", ".2f"), strict=True)
        row(name, f"{100 * max(scores(status)):.2f}", *(f"{over}{value:{style}}" for value, style in figures))


def main() -> None:
    parts = {"peak": peak, "race": race, "ablations": ablations}
    parser = options(__doc__, "selection")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    given = parser.parse_args()
    for name in given.only:
        parts[name](given.out)


if __name__ == "__main__":
    main()
