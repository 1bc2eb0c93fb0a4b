"""HeteroFL's MNIST protocol beside its published reruns."""

from datasets import DATA, require
from runs import files, heading, options, row, run

WIDTHS = {"d": 0.125, "e": 0.0625}
PUBLISHED = {"e": 98.46, "d": 99.07, "d-e": 99.12}
"""The reruns in Flower's HeteroFL baseline."""
PAPERS_RATE = ("train.lr=0.01", "train.schedule=step")


def main() -> None:
    parser = options(__doc__, "mnist")
    parser.add_argument("--only", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    given = parser.parse_args()
    require("mnist")
    heading("Levels", "Accuracy of the widest, %", "Published rerun", "Difference", "Level e, %")
    for mix in given.only:
        tiers = ",".join(f"{level}={WIDTHS[level]}" for level in mix.split("-"))
        settings = [*files(DATA / "mnist"), *PAPERS_RATE, f"tiers={{{tiers}}}"]
        accuracy = run("mnist/job.toml", settings, given.out / mix).accuracy
        widest = 100 * accuracy[mix[0]]
        narrow = f"{100 * accuracy['e']:.2f}" if "-" in mix else ""
        row(mix, f"{widest:.2f}", PUBLISHED[mix], f"{widest - PUBLISHED[mix]:+.2f}", narrow)


if __name__ == "__main__":
    main()
