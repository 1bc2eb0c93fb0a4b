"""Accuracy against epsilon: logistic regression on MNIST, with 1,000 devices and about 100 in each of 40 rounds."""

from pathlib import Path

from datasets import DATA, require
from runs import files, heading, options, row, run, side_by_side

EPSILONS = (1, 8)
KEYS = (
    *("method=fedavg", "rounds=40", "model.build=tierfed_export.zoo:mlp", "model.args.hidden=[]", "tiers={only=1}"),
    *("train={epochs=1,batch=20,lr=0.1}", "slicing={}", "compress={density=1,bits=32}"),
    *("round={devices=100,evaluate_every=40}", "fleet=[{board='server',count=1000}]"),
)
LINES = {
    "Poisson sampling": ["round.selection=poisson"],
    "Selection by battery": ["round.selection=battery"],
    "The same, with noise on the devices": ["round.selection=battery", "privacy.noise_on=device"],
}


def cell(settings: list[str], out: Path) -> str:
    """Return the accuracy in percent, with any noise multiplier."""
    status = run("mnist/job.toml", [*files(DATA / "mnist"), *KEYS, *settings], out)
    noise = f" ({status.privacy.noise:g})" if status.privacy else ""
    return f"{100 * status.accuracy['only']:.1f}{noise}"


def main() -> None:
    out = options(__doc__, "noise").parse_args().out
    require("mnist")
    with side_by_side() as pool:
        plain = pool.submit(cell, [], out / "plain")
        cells = {
            name: [
                pool.submit(cell, [*own, f"privacy.epsilon={budget}"], out / f"{name} {budget}") for budget in EPSILONS
            ]
            for name, own in LINES.items()
        }
        heading("Accuracy, % (noise)", *(f"Epsilon {epsilon:g}" for epsilon in EPSILONS))
        for name, own in cells.items():
            row(name, *(found.result() for found in own))
        print(f"\nWith no privacy it is {plain.result()}%.")


if __name__ == "__main__":
    main()
