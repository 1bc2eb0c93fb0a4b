"""Plain torch for Flower's side: the local steps that a tierfed agent takes too, and scoring."""

import json
import time
from math import cos, pi
from pathlib import Path

import numpy as np
import torch
from model import build
from torch import nn


class Job:
    """The job in a folder that `Scenario.lay_out` has filled."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.plan = json.loads((self.folder / "plan.json").read_text())

    def model(self) -> nn.Module:
        """Return the model with its first weights."""
        torch.manual_seed(self.plan["seed"])
        model = build(1.0)
        for place, layer in enumerate(model):
            if isinstance(layer, nn.BatchNorm1d) and self.plan.get("norm") == "group":
                model[place] = nn.GroupNorm(2, layer.num_features)
        return model

    def samples(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """They stay in their file's type until a batch needs them."""
        with np.load(self.folder / f"{name}.npz") as data:
            return torch.from_numpy(data["x"]), torch.from_numpy(data["y"]).long()

    def train(
        self, model: nn.Module, x: torch.Tensor, y: torch.Tensor, round: int, device: int, mu: float = 0
    ) -> float:
        """Train for one epoch, with FedProx's `mu`, and return the CPU seconds of the steps."""
        plan = self.plan
        rate = plan["lr"] * (1 + cos(pi * (round - 1) / plan["rounds"])) / 2
        weights = list(model.parameters())
        sent = [tensor.detach().clone() for tensor in weights] if mu else []
        optimizer = torch.optim.SGD(weights, rate, plan["momentum"], weight_decay=plan["weight_decay"], fused=True)
        torch.manual_seed(hash((plan["seed"], round, device)))
        started = time.thread_time()
        for batch in torch.randperm(len(y)).split(plan["batch"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(self._scaled(x[batch])), y[batch]).backward()
            for tensor, start in zip(weights, sent, strict=False):
                tensor.grad.add_(tensor.detach() - start, alpha=mu)
            nn.utils.clip_grad_norm_(weights, plan["clip"])
            optimizer.step()
        return time.thread_time() - started

    def finish(self, model: nn.Module, **figures: float) -> None:
        """Score the model, and leave the figures in `result.json`."""
        x, y = self.samples("test")
        with torch.no_grad():
            answers = torch.cat([model.eval()(self._scaled(batch)).argmax(1) for batch in x.split(256)])
        accuracy = (answers == y).float().mean().item()
        (self.folder / "partial.json").write_text(json.dumps(figures | {"accuracy": accuracy}))
        (self.folder / "partial.json").replace(self.folder / "result.json")

    def _scaled(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float() - self.plan["mean"]) / self.plan["std"]
