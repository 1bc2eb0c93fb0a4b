"""Accuracy against all bytes, both ways, for examples/activity, on four folds of held-out training people.

The defaults under [compress] were chosen here. activity.py scores them on the test people.
"""

from statistics import fmean

from matplotlib.figure import Figure

from runs import heading, options, row
from tiers import FOLDS, WIDTHS, Study

SETTINGS = {
    "Uncompressed": {"density": 1.0, "bits": 32},
    "Top 2%, 4 bits; down 5": {},
    "Top 2%, 4 bits; down 4": {"download_bits": 4},
    "Top 2%, 4 bits; down 6": {"download_bits": 6},
    "Top 2%, no least count": {"min_values": 1},
    "Top 1%, 2 bits; down 5": {"density": 0.01, "bits": 2},
    "Top 5%, 2 bits; down 4": {"density": 0.05, "bits": 2, "download_bits": 4},
    "Ternary 2%; down 5": {"codec": "ternary"},
    "QSGD, 2 bits; down 5": {"codec": "qsgd", "bits": 2},
    "QSGD, 4 bits; down 5": {"codec": "qsgd"},
    "Top 25%, 8 bits; down 8": {"density": 0.25, "bits": 8, "download_bits": 8},
    "Top 0.5%, 1 bit; down 2": {"density": 0.005, "bits": 1, "download_bits": 2},
}
BASE = {"density": 0.02, "bits": 4, "min_values": 256}


def plot(points: dict[str, tuple[float, list[float]]]) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, title, score in zip(
        panels, ("Widest tier", "Mean of the three tiers"), (lambda accuracy: accuracy[0], fmean), strict=True
    ):
        line = score(points["Uncompressed"][1])
        panel.axhspan(line - 1, line, color="0.92")
        for (name, (megabytes, scores)), marker in zip(points.items(), "sov^PDXh*p<>", strict=False):
            panel.plot(megabytes, score(scores), marker, label=name, markersize=7, alpha=0.85)
        panel.set(title=title, xscale="log", xlabel="Megabytes, up and down")
        panel.set_xticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
        panel.minorticks_off()
    panels[0].set_ylabel("Validation accuracy, % (grey: within a point)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=9)
    return figure


def main() -> None:
    out = options(__doc__, "traffic").parse_args().out
    study = Study(out, validate=True)
    points = {}
    heading("Settings", "MB", "Times fewer", *(f"Width {width:g}" for width in WIDTHS.values()))
    for name, keys in SETTINGS.items():
        keys = BASE | {"download_bits": 32 if name == "Uncompressed" else 5} | keys
        settings = [f"compress.{key}={value}" for key, value in keys.items()]
        runs = [study.run(name, settings, None, fold) for fold in range(FOLDS)]
        megabytes = fmean(status.bytes_up + status.bytes_down for status in runs) / 1e6
        points[name] = megabytes, (scores := [100 * fmean(status.accuracy[tier] for status in runs) for tier in WIDTHS])
        row(
            name,
            f"{megabytes:.2f}",
            f"{points['Uncompressed'][0] / megabytes:.1f}",
            *(f"{score:.1f}" for score in scores),
        )
    plot(points).savefig(out / "traffic.png", dpi=100)


if __name__ == "__main__":
    main()
