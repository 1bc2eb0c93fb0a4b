"""What one setting changes in the activity job: fine-tuning, solved heads, compression and secure aggregation."""

from pathlib import Path
from statistics import fmean

from datasets import DATA, require
from runs import files, heading, options, row, run, side_by_side
from tierfed_broker import Status

TIERS = ("large", "medium", "small")
CHOICES = {
    "The defaults": [],
    "No fine-tuning and no solved heads": ["slicing.finish=0", "train.refit=false"],
    "Harder compression": ["compress={density=0.005,bits=1,download_bits=2}"],
    "Secure aggregation": ["privacy.secure_aggregation=true"],
    "The narrowest tier alone": ["tiers={small=0.125}", *(f"fleet.{entry}.tier=small" for entry in range(3))],
}


def measure(name: str, seed: int, out: Path) -> Status:
    settings = [*files(DATA / "har"), "round.evaluate_every=60", f"seed={seed}", *CHOICES[name]]
    return run("activity/job.toml", settings, out / f"{name} {seed}")


def main() -> None:
    parser = options(__doc__, "choices")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    require("har")
    with side_by_side() as pool:
        started = {
            name: [pool.submit(measure, name, seed, given.out) for seed in range(given.seeds)] for name in CHOICES
        }
        heading("Setting", *(f"{tier.capitalize()}, %" for tier in TIERS), "MB up", "MB down", "Joules")
        for name, seeds in started.items():
            runs = [seed.result() for seed in seeds]
            scores = [
                f"{100 * fmean(status.accuracy[tier] for status in runs):.1f}" if tier in runs[0].tiers else ""
                for tier in TIERS
            ]
            up = fmean(status.bytes_up for status in runs) / 1e6
            down = fmean(status.bytes_down for status in runs) / 1e6
            row(name, *scores, f"{up:.1f}", f"{down:.1f}", f"{fmean(status.joules for status in runs):.0f}")


if __name__ == "__main__":
    main()
