"""Run this job as a real fleet on one machine: a broker process, and an agent process for each person.

python run_fleet.py --out ../../runs/activity
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tierfed

HERE = Path(__file__).parent
TIERFED = (sys.executable, "-m", "tierfed")


def peoples_files(train: Path, out: Path) -> list[Path]:
    """Return each person's log. Ready windows in one .npz are first written as a file for each."""
    if train.is_dir():
        return sorted(train.glob("*.csv"))
    files = []
    with np.load(train) as saved:
        arrays = dict(saved)
    for person in np.unique(arrays["device"]):
        files.append(out / f"person-{person:02}.npz")
        np.savez(files[-1], **{name: arrays[name][arrays["device"] == person] for name in ("x", "y")})
    return files


def run_fleet(data: Path, out: Path, settings: list[str]) -> None:
    """Leaves the broker's state in `out/state`, and each agent's peak resident bytes in `out/memory.json`."""
    job = HERE / "job.toml"
    state = out / "state"
    suffix = "" if (data / "train").is_dir() else ".npz"
    paths = {name: data / f"{name}{suffix}" for name in ("train", "test")}
    settings = [*settings, *(f"data.{name}={json.dumps(str(path))}" for name, path in paths.items())]
    subprocess.run([*TIERFED, "export", job, "--out", out / "bundle", *(f"--set={s}" for s in settings)], check=True)
    tiers = [entry.tier for entry in tierfed.load_job(job, settings).fleet for _ in range(entry.count)]
    (state / "endpoints.json").unlink(missing_ok=True)
    with ExitStack() as stack:

        def start(*arguments: object, **streams: object) -> subprocess.Popen:
            process = subprocess.Popen([*TIERFED, *map(str, arguments), "--exit-when-done"], **streams)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        options = ("--listen", "127.0.0.1:0", "--test", paths["test"], "--wait-for", len(tiers))
        broker = start("broker", out / "bundle", "--state", state, *options)
        while not (state / "endpoints.json").exists():
            if broker.poll() is not None:
                sys.exit(broker.returncode)
            time.sleep(0.1)
        url = json.loads((state / "endpoints.json").read_text())["mqtt"]
        agents = {}
        for file, tier in zip(peoples_files(paths["train"], out), tiers, strict=True):
            folder = out / file.stem
            folder.mkdir(exist_ok=True)
            options = ("--id", folder.name, "--data", file, "--state", folder, "--tier", tier)
            log = stack.enter_context((folder / "log").open("w"))
            agents[folder.name] = start("agent", "--mqtt", url, *options, stderr=log)
        if broker.wait():
            sys.exit(broker.returncode)
        peaks = {name: os.wait4(agent.pid, 0)[2].ru_maxrss * 1024 for name, agent in agents.items()}
    (out / "memory.json").write_text(json.dumps(peaks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=HERE / "data", help="it holds train and test, or their .npz")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the job")
    arguments = parser.parse_args()
    if not any((arguments.data / name).exists() for name in ("train", "train.npz")):
        parser.error(f"{arguments.data} has no training data; run convert.py first")
    run_fleet(arguments.data.resolve(), arguments.out, arguments.set)
