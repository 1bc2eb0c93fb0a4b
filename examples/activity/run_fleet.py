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


def run_fleet(data: Path, out: Path, settings: list[str]) -> None:
    """Leaves the broker's state in `out/state`, and each agent's peak resident bytes in `out/memory.json`."""
    job = HERE / "job.toml"
    state = out / "state"
    settings = [*settings, *(f"data.{name}={json.dumps(str(data / f'{name}.npz'))}" for name in ("train", "test"))]
    subprocess.run([*TIERFED, "export", job, "--out", out / "bundle", *(f"--set={s}" for s in settings)], check=True)
    tiers = [entry.tier for entry in tierfed.load_job(job, settings).fleet for _ in range(entry.count)]
    (state / "endpoints.json").unlink(missing_ok=True)
    with ExitStack() as stack, np.load(data / "train.npz") as train:

        def start(*arguments: object, **streams: object) -> subprocess.Popen:
            process = subprocess.Popen([*TIERFED, *map(str, arguments), "--exit-when-done"], **streams)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        options = ("--listen", "127.0.0.1:0", "--test", data / "test.npz", "--wait-for", len(tiers))
        broker = start("broker", out / "bundle", "--state", state, *options)
        while not (state / "endpoints.json").exists():
            if broker.poll() is not None:
                sys.exit(broker.returncode)
            time.sleep(0.1)
        url = json.loads((state / "endpoints.json").read_text())["mqtt"]
        x = train["x"]
        y = train["y"]
        owners = train["device"]
        agents = {}
        for person, tier in zip(np.unique(owners), tiers, strict=True):
            folder = out / f"person-{person:02}"
            folder.mkdir(exist_ok=True)
            np.savez(folder / "data.npz", x=x[owners == person], y=y[owners == person])
            options = ("--id", folder.name, "--data", folder / "data.npz", "--state", folder, "--tier", tier)
            log = stack.enter_context((folder / "log").open("w"))
            agents[folder.name] = start("agent", "--mqtt", url, *options, stderr=log)
        if broker.wait():
            sys.exit(broker.returncode)
        peaks = {name: os.wait4(agent.pid, 0)[2].ru_maxrss * 1024 for name, agent in agents.items()}
    (out / "memory.json").write_text(json.dumps(peaks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=HERE, help="the folder that holds train.npz and test.npz")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the job")
    arguments = parser.parse_args()
    if not (arguments.data / "train.npz").is_file():
        parser.error(f"{arguments.data} has no train.npz; run prepare.py first")
    run_fleet(arguments.data.resolve(), arguments.out, arguments.set)
