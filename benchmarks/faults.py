"""One device of six has faulty data, under the default settings and with the safeguards switched off."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np

import tierfed
from datasets import DATA
from runs import RATES, ROOT, heading, options, row, run
from tierfed_broker import Status

TIERS = ("large", "medium", "small")
DEVICES = 6
FLEET = "fleet=[" + ",".join(f"{{board='pi5',tier='{tier}',count=2}}" for tier in TIERS) + "]"
UNGUARDED = ("limits.screen=false", "limits.share=0")
Samples = tuple[np.ndarray, np.ndarray]
Fault = Callable[[np.ndarray, np.ndarray], Samples]


def one_value(value: float) -> Fault:
    def fault(x: np.ndarray, y: np.ndarray) -> Samples:
        x[len(x) // 2, 1, 7] = value
        return x, y

    return fault


def stuck_channel(x: np.ndarray, y: np.ndarray) -> Samples:
    x[:, 2] = 4095
    return x, y


def times(factor: float) -> Fault:
    return lambda x, y: (factor * x, y)


def swapped_labels(copies: int) -> Fault:
    def fault(x: np.ndarray, y: np.ndarray) -> Samples:
        return np.tile(x, (copies, 1, 1)), np.tile(y ^ 1, copies)

    return fault


FAULTS: dict[str, Fault] = {
    "None": lambda x, y: (x, y),
    "One value of 65535": one_value(65535),
    "One value of -999": one_value(-999),
    "A channel stuck at 4095": stuck_channel,
    "Units times 9.81": times(9.81),
    "Units times 1,000": times(1000),
    "Units divided by 1,000": times(0.001),
    "Swapped labels": swapped_labels(1),
    "Swapped labels, 100 times the samples": swapped_labels(100),
    "None, 100 times the samples": lambda x, y: (np.tile(x, (100, 1, 1)), np.tile(y, 100)),
}


def write_data(source: Path, fault: Fault, faulty: int, path: Path, most: int) -> None:
    """Deal the samples out to six devices, by person if the data names people, and spoil those of one."""
    with np.load(source) as data:
        x = data["x"].astype(np.float32)
        y = data["y"]
        people = np.unique(data["device"], return_inverse=True)[1] if "device" in data else np.arange(len(y))
    parts = []
    for device in range(DEVICES):
        rows = np.flatnonzero(people % DEVICES == device)
        rows = rows[:: -(-len(rows) // most)]
        parts.append(fault(x[rows], y[rows]) if device == faulty else (x[rows], y[rows]))
    owners = np.repeat(np.arange(DEVICES), [len(labels) for _, labels in parts])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=np.concatenate([x for x, _ in parts]), y=np.concatenate([y for _, y in parts]), device=owners)


def cell(runs: list[Status]) -> str:
    return " / ".join(f"{100 * fmean(status.accuracy[tier] or 0 for status in runs):.1f}" for tier in TIERS)


def main() -> None:
    parser = options(__doc__, "faults")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--only", nargs="+", choices=("starter", "activity"), default=["starter", "activity"])
    given = parser.parse_args()
    starter = given.out / "starter-job"
    if not starter.exists():
        tierfed.init(starter)
    jobs = {"starter": (starter / "job.toml", starter), "activity": (ROOT / "examples/activity/job.toml", DATA / "har")}

    for name in given.only:
        job, folder = jobs[name]
        heading(f"Fault in {name}", "Screening", "Named", "No safeguards")
        for title in given.faults:
            if name == "activity" and "100 times" in title:
                continue  # Each of those runs would take a quarter of an hour.
            guarded = []
            unguarded = []
            for seed in range(given.seeds):
                # Each seed has the fault in another tier.
                out = given.out.resolve() / f"{name} {title} {seed}"
                write_data(folder / "train.npz", FAULTS[title], 2 * seed % DEVICES, out / "train.npz", most=400)
                settings = [f"data.train='{out}/train.npz'", f"data.test='{folder.resolve()}/test.npz'"]
                settings += ["data.split=device", "round.devices=4", "round.quorum=2", FLEET, f"seed={seed}"]
                settings += RATES["activity/job.toml"] if name == "activity" else ["train.lr=0.05"]
                guarded.append(run(str(job.resolve()), settings, out / "guarded", may_fail=True))
                unguarded.append(run(str(job.resolve()), [*settings, *UNGUARDED], out / "unguarded", may_fail=True))
            named = [sum(bool(device.suspect) for device in status.devices.values()) for status in guarded]
            row(title, cell(guarded), ", ".join(map(str, named)), cell(unguarded))


if __name__ == "__main__":
    main()
