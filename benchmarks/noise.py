"""Accuracy against epsilon: logistic regression on MNIST, with 1,000 devices and about 100 in each of 40 rounds."""

from matplotlib.figure import Figure

from datasets import DATA
from runs import files, heading, options, row, run

EPSILONS = (0.5, 1, 2, 4, 8)
KEYS = (
    *("method=fedavg", "rounds=40", "model.build=tierfed_export.zoo:mlp", "model.args.hidden=[]", "tiers={only=1}"),
    *("train={epochs=1,batch=20,lr=0.1}", "slicing={}", "compress={density=1,bits=32}"),
    *("round={devices=100,evaluate_every=40}", "fleet=[{board='server',count=1000}]"),
)
LINES = {
    "Poisson sampling": ["round.selection=poisson"],
    "Selection by battery": ["round.selection=battery"],
    "Noise on the devices": ["round.selection=battery", "privacy.noise_on=device"],
}


def main() -> None:
    out = options(__doc__, "noise").parse_args().out
    keys = [*files(DATA / "mnist"), *KEYS]
    figure = Figure((6.5, 3.8), layout="constrained")
    plain = 100 * run("mnist/job.toml", keys, out / "plain").accuracy["only"]
    panel = figure.subplots()
    panel.axhline(plain, color="0.5", linestyle="--", label=f"No privacy: {plain:.1f}%")
    heading("Accuracy, % (noise)", *(f"Epsilon {epsilon:g}" for epsilon in EPSILONS))
    for name, own in LINES.items():
        runs = [
            run("mnist/job.toml", [*keys, *own, f"privacy.epsilon={budget}"], out / f"{name} {budget}")
            for budget in EPSILONS
        ]
        scores = [100 * status.accuracy["only"] for status in runs]
        panel.plot([status.privacy.epsilon for status in runs], scores, "o-", label=name)
        row(name, *(f"{score:.1f} ({status.privacy.noise:g})" for score, status in zip(scores, runs, strict=True)))
    panel.set(xscale="log", xlabel="Epsilon spent, at delta 0.00001", ylabel="Test accuracy, %", ylim=(0, 100))
    panel.set_xticks(EPSILONS, map(str, EPSILONS))
    panel.minorticks_off()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(out / "noise.png", dpi=100)


if __name__ == "__main__":
    main()
