"""One device of six has faulty data, under the default settings and with the safeguards switched off."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from datasets import DATA, require
from runs import heading, options, row, run, side_by_side
from tierfed_broker import Status

TIERS = ("large", "medium", "small")
DEVICES = 6
MOST_SAMPLES = 400
FLEET = "fleet=[" + ",".join(f"{{board='pi5',tier='{tier}',count=2}}" for tier in TIERS) + "]"
UNGUARDED = ("limits.screen=false", "limits.share=0")
Samples = tuple[np.ndarray, np.ndarray]
Fault = Callable[[np.ndarray, np.ndarray], Samples]


def one_value(x: np.ndarray, y: np.ndarray) -> Samples:
    x[len(x) // 2, 1, 7] = 65535
    return x, y


FAULTS: dict[str, Fault] = {
    "None": lambda x, y: (x, y),
    "One value of 65535": one_value,
    "Units times 9.81": lambda x, y: (9.81 * x, y),
    "Swapped labels": lambda x, y: (x, y ^ 1),
}


def write_data(fault: Fault, faulty: int, path: Path) -> None:
    """Deal the people out to six devices, and spoil the samples of one."""
    with np.load(DATA / "har/train.npz") as data:
        x = data["x"].astype(np.float32)
        y = data["y"]
        people = np.unique(data["device"], return_inverse=True)[1]
    parts = []
    for device in range(DEVICES):
        rows = np.flatnonzero(people % DEVICES == device)
        rows = rows[:: -(-len(rows) // MOST_SAMPLES)]
        parts.append(fault(x[rows], y[rows]) if device == faulty else (x[rows], y[rows]))
    owners = np.repeat(np.arange(DEVICES), [len(labels) for _, labels in parts])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=np.concatenate([x for x, _ in parts]), y=np.concatenate([y for _, y in parts]), device=owners)


def measure(title: str, seed: int, out: Path) -> tuple[Status, Status]:
    """Run the job with the safeguards, and without. Each seed has the fault in another tier."""
    out = out.resolve() / f"{title} {seed}"
    write_data(FAULTS[title], 2 * seed % DEVICES, out / "train.npz")
    settings = [f"data.train='{out}/train.npz'", f"data.test='{DATA.resolve()}/har/test.npz'", FLEET, f"seed={seed}"]
    settings += ["round.devices=4", "round.quorum=2", "round.evaluate_every=60"]
    return (
        run("activity/job.toml", settings, out / "guarded", may_fail=True),
        run("activity/job.toml", [*settings, *UNGUARDED], out / "unguarded", may_fail=True),
    )


def cell(runs: Sequence[Status]) -> str:
    return " / ".join(f"{100 * fmean(status.accuracy[tier] or 0 for status in runs):.1f}" for tier in TIERS)


def main() -> None:
    parser = options(__doc__, "faults")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    require("har")
    with side_by_side() as pool:
        started = {
            title: [pool.submit(measure, title, seed, given.out) for seed in range(given.seeds)] for title in FAULTS
        }
        heading("Fault", "Screening", "Named", "No safeguards")
        for title, seeds in started.items():
            guarded, unguarded = zip(*(seed.result() for seed in seeds), strict=True)
            named = [sum(bool(device.suspect) for device in status.devices.values()) for status in guarded]
            row(title, cell(guarded), ", ".join(map(str, named)), cell(unguarded))


if __name__ == "__main__":
    main()
