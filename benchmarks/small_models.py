"""The arena in which the C client trains MLPerf Tiny's four models, at several widths. Needs no data set."""

from runs import heading, row
from tierfed.card import MAIN
from tierfed.job import Job
from tierfed.workload import SMALLEST_BATCH, USEFUL_BATCH
from tierfed_export import export

WIDTHS = {"whole": 1, "quarter": 1 / 4, "eighth": 1 / 8}
MODELS = {
    "DS-CNN": {"build": "tierfed_export.zoo:ds_cnn", "input": (1, 49, 10), "classes": 12},
    "ResNet-8": {"build": "tierfed_export.zoo:resnet8", "input": (3, 32, 32), "classes": 10},
    "MobileNetV1": {"build": "tierfed_export.zoo:mobilenet_v1", "input": (3, 96, 96), "classes": 2},
    "Dense autoencoder": {"build": "tierfed_export.zoo:deep_autoencoder", "input": (640,), "task": "autoencoder"},
}


def main() -> None:
    print(f"The lean arena in kB, at a batch of {SMALLEST_BATCH} / {USEFUL_BATCH}:")
    heading("Model", *(f"Width {width:g}" for width in WIDTHS.values()))
    for name, model in MODELS.items():
        tiers = export(Job(name="small", model=model, tiers=WIDTHS)).card.models[MAIN].tiers
        arenas = ((tier.arena(SMALLEST_BATCH), tier.arena(USEFUL_BATCH)) for tier in tiers)
        row(name, *(f"{least / 1e3:,.0f} / {useful / 1e3:,.0f}" for least, useful in arenas))


if __name__ == "__main__":
    main()
