"""HeteroFL's MNIST protocol beside its published reruns, and ablations on two labels for each device."""

from datasets import DATA
from runs import files, heading, options, row, run

WIDTHS = {"c": 0.25, "d": 0.125, "e": 0.0625}
PUBLISHED = {"e": 98.46, "d": 99.07, "d-e": 99.12, "c-e": 99.16}
"""The reruns in Flower's HeteroFL baseline."""
SHORT = ["data.split=labels:2", "rounds=60", "train.epochs=1", "round.evaluate_every=60"]
NO_NORM = "model.args.norm=false"
ABLATIONS = {
    "As published": [],
    "No Scaler": ["model.scaler=false"],
    "No masked loss": ["train.masked_loss=false"],
    "No norm": [NO_NORM],
    "No norm and no Scaler": [NO_NORM, "model.scaler=false"],
}


def main() -> None:
    parser = options(__doc__, "mnist")
    parser.add_argument("--only", nargs="+", choices=[*PUBLISHED, "ablations"], default=[*PUBLISHED, "ablations"])
    given = parser.parse_args()
    data = files(DATA / "mnist")
    heading("Levels", "Accuracy of the widest, %", "Published rerun", "Difference", "Level e, %")
    for mix in filter(given.only.__contains__, PUBLISHED):
        tiers = ",".join(f"{level}={WIDTHS[level]}" for level in mix.split("-"))
        accuracy = run("mnist/job.toml", [*data, f"tiers={{{tiers}}}"], given.out / mix).accuracy
        widest = 100 * accuracy[mix[0]]
        narrow = f"{100 * accuracy['e']:.2f}" if "-" in mix else ""
        row(mix, f"{widest:.2f}", PUBLISHED[mix], f"{widest - PUBLISHED[mix]:+.2f}", narrow)
    if "ablations" in given.only:
        heading("d-e, two labels for each device", "Level d, %", "Level e, %")
        for name, settings in ABLATIONS.items():
            status = run("mnist/job.toml", [*data, *SHORT, *settings], given.out / name.lower().replace(" ", "-"))
            row(name, *(f"{100 * accuracy:.1f}" for accuracy in status.accuracy.values()))


if __name__ == "__main__":
    main()
