"""examples/finetune against the same fine-tuning on pooled data, and its narrow tiers against training from scratch.

The images are a lossy copy of CIFAR-10. Each baseline in torch takes the best of three learning rates on validation
images, and the fleets take the defaults. Finished parts are kept in --out, so an interrupted benchmark resumes.
"""

import json
import runpy
import shutil
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import tierfed
from datasets import DATA, require
from runs import ROOT, heading, options, row, spread
from tierfed.bundle import Bundle
from tierfed.data import infer_schema, read_data
from tierfed.job import Job
from tierfed_emulator import emulate
from tierfed_export import export

EXAMPLE = ROOT / "examples/finetune"
MODEL = runpy.run_path(str(EXAMPLE / "model.py"))
HEAD_RATES = (0.003, 0.01, 0.03)
SCRATCH_RATES = (0.01, 0.03, 0.1)
CHANNELS = 64
Parts = dict[str, tuple[Tensor, Tensor]]


class Study:
    """The measurements of one seed. Each is kept in a file of its own."""

    def __init__(self, out: Path, seed: int) -> None:
        self.data = out / "data"
        self.out = out / f"seed-{seed}"
        self.seed = seed
        self.job = self.job_with()

    def job_with(self, *settings: str) -> Job:
        folders = {"train": "train", "test": "test", "distil": "workstation"}
        paths = [f"data.{key}='{self.data / folder}'" for key, folder in folders.items()]
        return tierfed.load_job(EXAMPLE / "job.toml", [*paths, f"seed={self.seed}", *settings])

    def kept(self, name: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Return some figures and the CPU seconds that they took, measuring them unless that has been done."""
        file = self.out / f"{name}.json"
        if not file.exists():
            print(f"Measuring {file}", file=sys.stderr)
            self.out.mkdir(parents=True, exist_ok=True)
            start = time.process_time()
            figures = measure()
            file.write_text(json.dumps(figures | {"seconds": time.process_time() - start}))
        return json.loads(file.read_text())

    def fleet(self, name: str, *settings: str) -> dict[str, float]:
        """Export the example and emulate it. Return each tier's accuracy, and the CPU seconds of both steps."""
        job = self.job_with(*settings)
        bundle = self.out / f"{name}-bundle"

        def exported() -> dict[str, float]:
            export(job, progress=lambda step: print(step, file=sys.stderr)).save(bundle)
            return {}

        def emulated() -> dict[str, float]:
            shutil.rmtree(self.out / name, ignore_errors=True)
            status = emulate(job, self.out / name, bundle=Bundle.load(bundle), workers=1)
            if status.phase != "done":
                sys.exit(f"{name}: {status.note}")
            return status.accuracy

        export_seconds = self.kept(f"{name}-export", exported)["seconds"]
        return self.kept(name, emulated) | {"export_seconds": export_seconds}

    def fleet_from_scratch(self, tier: str) -> float:
        """Train that width alone on every device, from random weights, for as many rounds."""
        arguments = f"model.args={{classes=10,channels={round(CHANNELS * self.job.tiers[tier])}}}"
        alone = [f"tiers={{{tier}=1.0}}", *(f"fleet.{entry}.tier={tier}" for entry in range(len(self.job.fleet)))]
        return self.fleet(
            f"scratch-{tier}",
            "model.build=model.py:ResNet18",
            arguments,
            "model.freeze=[]",
            "data.distil=false",
            *alone,
        )[tier]

    def pooled_head(self) -> float:
        """Train the new head in torch, on the frozen backbone's features of all the devices' images."""

        @cache
        def features() -> Parts:
            backbone = MODEL["pretrained"](outputs=10)
            backbone.fc = nn.Identity()
            return {name: (predict(backbone, x), y) for name, (x, y) in self.images().items()}

        return self.best("head", HEAD_RATES, lambda: nn.Linear(8 * CHANNELS, 10), features)

    def pooled_from_scratch(self, tier: str) -> float:
        """Train that width in torch, from random weights, on all the devices' images."""
        channels = round(CHANNELS * self.job.tiers[tier])
        return self.best(f"pooled-{tier}", SCRATCH_RATES, lambda: MODEL["ResNet18"](10, channels), self.images)

    def best(
        self, name: str, rates: tuple[float, ...], build: Callable[[], nn.Module], parts: Callable[[], Parts]
    ) -> float:
        """Return the test accuracy at the rate that does best on the validation images."""
        trials = [self.kept(f"{name}-{rate}", lambda rate=rate: self.train(build, parts(), rate)) for rate in rates]
        return max(trials, key=lambda trial: trial["validation"])["test"]

    def images(self) -> Parts:
        """Read the images as the devices do, and scale them as the model does."""
        schema = infer_schema(self.job)
        mean, std = (torch.tensor(values)[:, None, None] for values in (schema.mean, schema.std))
        parts = {name: read_data(self.data / name, schema) for name in ("train", "validation", "test")}
        return {
            name: ((torch.tensor(np.asarray(data.x)) - mean) / std, torch.tensor(data.y))
            for name, data in parts.items()
        }

    def train(self, build: Callable[[], nn.Module], parts: Parts, rate: float) -> dict[str, float]:
        """Take an epoch of SGD for each of the fleet's rounds, along a cosine. Return the accuracy on each part."""
        torch.manual_seed(self.seed)
        model = build()
        train = self.job.train
        x, y = parts["train"]
        batches = [rows for _ in range(self.job.rounds) for rows in torch.randperm(len(x)).split(train.batch)]
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=train.momentum, weight_decay=train.weight_decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        for rows in batches:
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        scored = {name: parts[name] for name in ("validation", "test")}
        return {name: float((predict(model, x).argmax(1) == y).float().mean()) for name, (x, y) in scored.items()}


@torch.no_grad()
def predict(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch) for batch in x.split(64)])


def percent(shares: list[float]) -> str:
    return spread([100 * share for share in shares]) if len(shares) > 1 else f"{100 * shares[0]:.1f}"


def main() -> None:
    parser = options(__doc__, "finetune")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    out = given.out.resolve()
    require("cifar10")
    if not (out / "data").exists():
        runpy.run_path(str(EXAMPLE / "prepare.py"))["prepare"](DATA / "cifar10", out / "partial")
        (out / "partial").rename(out / "data")
    studies = [Study(out, seed) for seed in range(given.seeds)]
    fleets = [study.fleet("example") for study in studies]
    slices = [study.fleet("undistilled", "data.distil=false") for study in studies]

    heading(
        "Tier",
        "The example",
        "With no distillation",
        "Fine-tuned, pooled",
        "From scratch, pooled",
        "From scratch, on the fleet",
    )
    widest, *narrower = studies[0].job.tiers
    for tier in (widest, *narrower):
        cells = [percent([fleet[tier] for fleet in runs]) for runs in (fleets, slices)]
        if tier == widest:
            cells += [percent([study.pooled_head() for study in studies]), "", ""]
        else:
            pooled = [study.pooled_from_scratch(tier) for study in studies]
            cells += ["", percent(pooled), percent([study.fleet_from_scratch(tier) for study in studies])]
        row(tier, *cells)
    print(f"\nCPU seconds: export {fleets[0]['export_seconds']:.0f}, and the emulation {fleets[0]['seconds']:.0f}.")


if __name__ == "__main__":
    main()
