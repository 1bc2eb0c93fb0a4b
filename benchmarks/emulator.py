"""What emulating costs: the activity job against a bare torch loop on one core, and fleets of up to 10,000 devices."""

import json
import resource
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
import torch
from torch import nn

import tierfed
from datasets import DATA
from runs import RATES, ROOT, TRAINED_ONLY, UPLOADS_ONLY, files, heading, options, row
from tierfed_broker import Status
from tierfed_emulator import emulate
from tierfed_export import export

FLEETS = (1000, 3000, 10_000)
ROUNDS = 100
SAMPLES_EACH = 20


def bare_loop(job: tierfed.Job, run: Status) -> float:
    """The run's rounds, devices and tiers, with no compression, messages, norm statistics or saving. Its accuracy."""
    build = runpy.run_path(ROOT / "examples/activity/model.py")["build"]
    train, test = (np.load(DATA / "har" / f"{part}.npz") for part in ("train", "test"))
    x = torch.tensor(train["x"]).float()
    y = torch.tensor(train["y"]).long()
    owners = train["device"]
    names = [f"{entry.board}-{number}" for entry in job.fleet for number in range(entry.count)]
    rows = {
        name: torch.tensor(np.flatnonzero(owners == owner))
        for name, owner in zip(names, np.unique(owners), strict=True)
    }
    models = {tier: build(width) for tier, width in job.tiers.items()}
    weights = [parameter.detach().clone() for parameter in models["large"].parameters()]
    for done, entry in enumerate(run.history):
        sums, counts = ([torch.zeros_like(parameter) for parameter in weights] for _ in range(2))
        rate = job.train.lr * (1 + np.cos(np.pi * done / job.rounds)) / 2
        for name, tier in zip(entry.devices, entry.tiers, strict=True):
            parameters = _load(models[tier], weights)
            optimizer = torch.optim.SGD(parameters, rate, job.train.momentum, weight_decay=job.train.weight_decay)
            for batch in rows[name][torch.randperm(len(rows[name]))].split(job.train.batch):
                optimizer.zero_grad()
                nn.functional.cross_entropy(models[tier](x[batch]), y[batch]).backward()
                nn.utils.clip_grad_norm_(parameters, job.train.clip)
                optimizer.step()
            for parameter, total, count in zip(parameters, sums, counts, strict=True):
                total[_corner(parameter)] += parameter.detach()
                count[_corner(parameter)] += 1
        weights = [torch.where(n > 0, total / n, old) for total, n, old in zip(sums, counts, weights, strict=True)]
    _load(models["large"], weights)
    with torch.no_grad():
        return float((models["large"].eval()(torch.tensor(test["x"]).float()).argmax(1).numpy() == test["y"]).mean())


def _corner(tensor: torch.Tensor) -> tuple[slice, ...]:
    return tuple(map(slice, tensor.shape))


def _load(model: nn.Module, weights: list[torch.Tensor]) -> list[nn.Parameter]:
    for own, whole in zip(model.parameters(), weights, strict=True):
        own.data.copy_(whole[_corner(own)])
    return list(model.parameters())


def speed(out: Path) -> None:
    torch.set_num_threads(1)
    settings = [
        *files(DATA / "har"),
        *UPLOADS_ONLY,
        *TRAINED_ONLY,
        *RATES["activity/job.toml"],
        "slicing.finish=0",
        "round.evaluate_every=60",
    ]
    heading(
        "Seed", "Export, CPU s", "Emulator, CPU s", "Torch loop, CPU s", "Times as fast", "With export", "Accuracy, %"
    )
    for seed in range(3):
        job = tierfed.load_job(ROOT / "examples/activity/job.toml", [*settings, f"seed={seed}"])
        times = [process_time()]
        bundle = export(job)
        times.append(process_time())
        run = emulate(job, out, bundle=bundle, overwrite=True, workers=1, report=False)
        times.append(process_time())
        accuracy = bare_loop(job, run)
        exporting, ours, theirs = np.diff([*times, process_time()])
        ratios = f"{theirs / ours:.2f}", f"{theirs / (exporting + ours):.2f}"
        scores = f"{100 * run.accuracy['large']:.1f} and {100 * accuracy:.1f}"
        row(seed, *(f"{number:.1f}" for number in (exporting, ours, theirs)), *ratios, scores)


def one_fleet(size: int) -> None:
    """The starter job's model and boards, with its samples repeated so that every device has twenty."""
    with tempfile.TemporaryDirectory() as folder:
        path = tierfed.init(folder)
        memory = {}
        data = np.load(path.parent / "train.npz")
        rows = np.arange(size * SAMPLES_EACH) % len(data["y"])
        np.savez(path.parent / "many.npz", x=data["x"][rows], y=data["y"][rows])
        kinds = {"board='pi4'": 0.2, "board='pi-zero2',battery=0.8,solar=5": 0.3, "board='esp32',battery=0.6": 0.5}
        fleet = ",".join(f"{{{keys},count={round(share * size)}}}" for keys, share in kinds.items())
        settings = [f"fleet=[{fleet}]", "data.train=many.npz", f"rounds={ROUNDS}", "round.devices=100"]
        job = tierfed.load_job(path, [*settings, *UPLOADS_ONLY, "slicing.finish=0"])
        bundle = export(job)
        started = process_time()

        def watch(status: Status) -> None:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            memory.setdefault(status.rounds, pages * resource.getpagesize())

        run = emulate(job, path.parent / "run", bundle=bundle, workers=1, progress=watch)
    assert (run.phase, run.rounds) == ("done", ROUNDS), run.note
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([process_time() - started, peak, *(memory[rounds] for rounds in (25, 50, 100))]))


def scale() -> None:
    heading("Devices", "CPU s", "Peak memory, MB", "After round 25", "50", "100")
    for size in FLEETS:
        found = subprocess.run([sys.executable, __file__, "--fleet", str(size)], check=True, stdout=subprocess.PIPE)
        seconds, *memory = json.loads(found.stdout)
        row(f"{size:,}", f"{seconds:.0f}", *(f"{number / 1e6:,.0f}" for number in memory))


def main() -> None:
    parser = options(__doc__, "emulator")
    parser.add_argument("--only", nargs="+", choices=("speed", "scale"), default=("speed", "scale"))
    parser.add_argument("--fleet", type=int, help="measure one fleet of this size, in this process")
    given = parser.parse_args()
    if given.fleet:
        one_fleet(given.fleet)
        return
    if "scale" in given.only:
        scale()
    if "speed" in given.only:
        speed(given.out)


if __name__ == "__main__":
    main()
