"""A mixed fleet against one in which every device trains the smallest tier, on short schedules.

Both fleets get the same rounds, and neither is finished, as that would give one of them more. ResNet-18 runs on a lossy
copy of CIFAR-10, with the published learning rate. For the Transformer, each fleet takes the learning rate at which
its widest tier has the least perplexity on the validation text after a few rounds.
"""

import subprocess
import sys
from pathlib import Path

from datasets import DATA, cifar10
from runs import ROOT, files, heading, options, row, run
from tierfed.scoring import Score

EQUAL = ["slicing.finish=0", "round.evaluate_every=1000"]
IMAGE_SCHEDULE = ["rounds=26", "train.epochs=1", "train.milestones=[]", "train.schedule=cosine"]
IMAGE_FLEETS = {"c-e": ["tiers={c=0.25,e=0.0625}", "fleet.0.tier=c"], "e": ["tiers={e=0.0625}", "fleet.0.tier=e"]}
TEXT_FLEETS = {"mixed": [], "smallest": ["tiers={small=0.125}", "fleet.0.tier=small"]}
TEXT_ROUNDS = 40
TUNING_ROUNDS = 8
RATES = (0.1, 0.3, 0.8)


def images(out: Path) -> None:
    data = files(cifar10(out / "data"))
    heading("ResNet-18, levels", "Tier", "Parameters", "Accuracy, %", "Up, MB")
    for fleet, settings in IMAGE_FLEETS.items():
        status = run("cifar10/job.toml", [*data, *EQUAL, *IMAGE_SCHEDULE, *settings], out / fleet)
        for name, tier in status.tiers.items():
            row(
                fleet, name, f"{tier.parameters:,}", f"{100 * tier.score.accuracy:.1f}", f"{status.bytes_up / 1e6:,.0f}"
            )


def text(out: Path) -> None:
    data = out.resolve() / "data"
    data.mkdir(parents=True, exist_ok=True)
    prepare = [sys.executable, ROOT / "examples/text/prepare.py", DATA / "text/shakespeare.txt", "--out", data]
    subprocess.run(prepare, check=True)

    def tried(fleet: str, rate: float) -> Score:
        settings = [f"data.test='{data / 'valid.txt'}'", f"rounds={TUNING_ROUNDS}", f"train.lr={rate}"]
        settings = [*files(data, "txt"), *EQUAL, *TEXT_FLEETS[fleet], *settings]
        return next(iter(run("text/small.toml", settings, out / f"{fleet}-tuning-{rate}").tiers.values())).score

    heading("Validation perplexity of the widest tier", *(f"lr {rate}" for rate in RATES))
    rates = {}
    for fleet in TEXT_FLEETS:
        found = {rate: tried(fleet, rate).perplexity for rate in RATES}
        rates[fleet] = min(found, key=found.get)
        row(fleet, *(f"{perplexity:.2f}" for perplexity in found.values()))
    heading("Transformer, fleet", "lr", "Tier", "Parameters", "Perplexity", "Accuracy, %", "Up, MB")
    for fleet, rate in rates.items():
        settings = [*files(data, "txt"), *EQUAL, *TEXT_FLEETS[fleet], f"rounds={TEXT_ROUNDS}", f"train.lr={rate}"]
        status = run("text/small.toml", settings, out / f"{fleet}-{rate}")
        for name, tier in status.tiers.items():
            scores = f"{tier.score.perplexity:.2f}", f"{100 * tier.score.accuracy:.1f}"
            row(fleet, rate, name, f"{tier.parameters:,}", *scores, f"{status.bytes_up / 1e6:,.0f}")


def main() -> None:
    studies = {"text": text, "cifar10": images}
    parser = options(__doc__, "mixed")
    parser.add_argument("--only", nargs="+", choices=list(studies), default=list(studies))
    given = parser.parse_args()
    for name in given.only:
        studies[name](given.out / name)


if __name__ == "__main__":
    main()
