"""What field.py sets a fleet against: plain torch on all of the data."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import nn

from field_problems import Arrays, Problem
from tierfed.data import infer_schema
from tierfed.util.atomic_write import write_atomically
from tierfed_export.model import user_code
from tierfed_export.model.instantiate import build_modules

EPOCHS = 20
BATCH = 32


def pooled(problem: Problem, out: Path, width: float, rate: float, seed: int, validate: bool) -> float:
    """Return the score in percent."""
    kept = out / "pooled" / f"{problem.name}-{width}-{rate}-{seed}-{validate}.json"
    if not kept.exists():
        train, test = problem.arrays(validate)
        model = _model(problem, out, width, seed)
        _train(model, problem, train, rate)
        write_atomically(kept, json.dumps(100 * _score(model, problem, test)).encode())
    return json.loads(kept.read_text())


def _model(problem: Problem, out: Path, width: float, seed: int) -> nn.Module:
    job = problem.job(out, False, [f"tiers={{only={width}}}"])
    with user_code.load(job, infer_schema(job)) as code:
        model = build_modules(code, job)["only"]
    torch.manual_seed(seed)
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return model


def _tensors(problem: Problem, arrays: Arrays) -> tuple[torch.Tensor, torch.Tensor]:
    mean, std = (values.reshape(-1, *[1] * (arrays["x"].ndim - 2)) for values in problem.scaling())
    x = np.nan_to_num((arrays["x"] - mean) / std)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(arrays["y"], dtype=torch.int64)


def _train(model: nn.Module, problem: Problem, arrays: Arrays, rate: float) -> None:
    """Run SGD with momentum along a cosine. Under balanced accuracy, the loss weighs the classes alike."""
    x, y = _tensors(problem, arrays)
    weights = 1 / torch.bincount(y) if problem.metric == "balanced_accuracy" else None
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
    batches = len(y) // BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * batches)
    model.train()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(y)).tensor_split(batches):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows], weights).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    torch.optim.swa_utils.update_bn(x[torch.randperm(len(y))].split(512), model)


@torch.no_grad()
def _score(model: nn.Module, problem: Problem, arrays: Arrays) -> float:
    x, y = _tensors(problem, arrays)
    is_right = (model.eval()(x).argmax(1) == y).float()
    if problem.metric == "balanced_accuracy":
        return fmean(float(is_right[y == label].mean()) for label in y.unique())
    return float(is_right.mean())
