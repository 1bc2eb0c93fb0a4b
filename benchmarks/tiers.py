"""How good each tier's model is on examples/activity, against that width trained alone by the devices able to run it.

With --validate it compares the ways to train narrow tiers, on four folds of the training people. The job's settings
and tierfed's defaults were chosen there. Without, it scores them on the test people, over three seeds.
"""

import re
from pathlib import Path
from statistics import fmean

import numpy as np

from datasets import DATA
from runs import UPLOADS_ONLY, heading, options, row, run, spread
from tierfed_broker import Status

WIDTHS = {"large": 1.0, "medium": 0.5, "small": 0.125}
FOLDS = 4
SEEDS = 3
PLAIN = ["slicing.finish=0", "slicing.ordered_dropout=false"]
FINISH = "slicing.finish=0.25"
METHODS = {
    "Prefixes": [],
    "Prefixes, finished": [FINISH],
    "Ordered dropout with distillation": ["slicing.ordered_dropout=true"],
    "Ordered dropout with distillation, finished": ["slicing.ordered_dropout=true", FINISH],
    "Tiers drawn each round, finished": ["slicing.assignment=per-round", FINISH],
    "Rolling slices, finished": ["slicing.units=rolling", FINISH],
    "Random slices, finished": ["slicing.units=random", FINISH],
}
ROUNDS_ALONE = {"large": 60, "medium": 75, "small": 75}
"""As many as the tier gets in the mixed fleet, with its fine-tuning."""


class Study:
    def __init__(self, out: Path, validate: bool) -> None:
        self.out = out
        self.validate = validate
        self.train = dict(np.load(DATA / "har/train.npz"))
        self.tiers = dict(zip(np.unique(self.train["device"]).tolist(), np.repeat(list(WIDTHS), 7), strict=True))

    def scores(self, name: str, settings: list[str], alone: str | None = None) -> dict[str, list[float]]:
        """Each tier's accuracy in percent, for each fold or seed."""
        found = [
            self.run(name, [*UPLOADS_ONLY, *settings], alone, seed).accuracy
            for seed in range(FOLDS if self.validate else SEEDS)
        ]
        return {tier: [100 * accuracy[tier] for accuracy in found] for tier in found[0]}

    def run(self, name: str, settings: list[str], alone: str | None, seed: int) -> Status:
        unseen = list(self.tiers)[seed::FOLDS] if self.validate else []
        people = [
            person
            for person, tier in self.tiers.items()
            if person not in unseen and WIDTHS[tier] >= WIDTHS.get(alone, 0)
        ]
        fleet = ",".join(f"{{board='pi5',tier='{alone or self.tiers[person]}'}}" for person in people)
        settings = [
            f"seed={seed}",
            f"fleet=[{fleet}]",
            f"data.train='{self._file(people)}'",
            f"data.test='{self._file(unseen) if unseen else DATA.resolve() / 'har/test.npz'}'",
            "round.evaluate_every=1000",
            *(["round.devices=5", "round.quorum=3"] if self.validate else []),
            *([f"tiers={{{alone}={WIDTHS[alone]}}}", f"rounds={ROUNDS_ALONE[alone]}"] if alone else []),
            *settings,
        ]
        folder = re.sub(r"\W+", "-", f"{name} {'fold' if self.validate else 'seed'} {seed}".lower())
        return run("activity/job.toml", settings, self.out / folder)

    def _file(self, people: list[int]) -> Path:
        path = self.out.resolve() / f"people-{sum(1 << person for person in people):x}.npz"
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = np.isin(self.train["device"], people)
        np.savez(path, **{name: array[rows] for name, array in self.train.items()})
        return path


def main() -> None:
    parser = options(__doc__, "tiers")
    parser.add_argument("--validate", action="store_true")
    given = parser.parse_args()
    study = Study(given.out, given.validate)
    show = (lambda values: f"{fmean(values):.1f}") if given.validate else spread
    heading("Accuracy, %", *(f"Width {width:g}" for width in WIDTHS.values()))
    methods = {name: [*PLAIN, *settings] for name, settings in METHODS.items()}
    for name, settings in (methods if given.validate else {"Default": [], "Prefixes": PLAIN}).items():
        row(name, *map(show, study.scores(name, settings).values()))
    row("Each width alone", *(show(study.scores(f"{tier} alone", [], tier)[tier]) for tier in WIDTHS))


if __name__ == "__main__":
    main()
