"""Adam's learning rate on devices, beside SGD at its default, on validation data that is set aside from training.

Each example runs 20 rounds of local steps and keeps its trained head. The figures are those of the widest tier.
"""

from pathlib import Path

import numpy as np

from datasets import DATA
from runs import TRAINED_ONLY, files, heading, options, row, run

JOBS = {"activity/job.toml": ("har", ()), "bearings/job.toml": ("bearings", ("fleet.1.client=native",))}
ROUNDS = 20
RATES = (0.001, 0.003, 0.01, 0.03)
VARIANTS = {"SGD": []} | {
    f"Adam {rate}": ["train.optimizer=adam", f"train.lr={rate}", "train.schedule=cosine"] for rate in RATES
}


def with_validation(name: str, out: Path) -> Path:
    """Write the training data, with the last fifth of each owner's samples of each class in place of the test data."""
    data = dict(np.load(DATA / name / "train.npz"))
    groups = data["device"].astype(int) * 256 + data["y"]
    is_late = np.zeros(len(groups), bool)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        is_late[rows[4 * len(rows) // 5 :]] = True
    out.mkdir(parents=True, exist_ok=True)
    for part, chosen in (("train", ~is_late), ("test", is_late)):
        np.savez(out / f"{part}.npz", **{key: values[chosen] for key, values in data.items()})
    return out


if __name__ == "__main__":
    out = options(__doc__, "adam").parse_args().out
    heading("Validation accuracy, %", *VARIANTS)
    for job, (name, own) in JOBS.items():
        common = [*files(with_validation(name, out / name / "data")), *TRAINED_ONLY, *own, f"rounds={ROUNDS}"]
        runs = [run(job, [*common, *keys], out / name / title, by_default=True) for title, keys in VARIANTS.items()]
        row(name, *(f"{100 * (next(iter(status.accuracy.values())) or 0):.1f}" for status in runs))
