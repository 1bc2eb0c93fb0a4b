"""Flower's own FedAvg, with no evaluation on the devices. It leaves its figures in `result.json`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from model import build

app = ServerApp()


def totals(replies: list[RecordDict], _: str) -> MetricRecord:
    sizes = sum(len(array.data) for reply in replies for array in reply["arrays"].values())
    steps = sum(reply["metrics"]["steps-cpu"] for reply in replies)
    return MetricRecord({"updates": len(replies), "update_bytes": sizes, "steps_cpu": steps})


@app.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(context.run_config["folder"])
    job = tomllib.loads((folder.parent / "job.toml").read_text())
    torch.manual_seed(context.run_config["seed"])
    model = build(1.0)
    devices = job["round"]["devices"]
    strategy = FedAvg(
        fraction_evaluate=0.0, min_train_nodes=devices, min_available_nodes=devices, train_metrics_aggr_fn=totals
    )
    result = strategy.start(
        grid, ArrayRecord(model.state_dict()), context.run_config["rounds"], train_config=ConfigRecord(job["train"])
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    with np.load(folder.parent / "test.npz") as test, torch.no_grad():
        right = model.eval()(torch.from_numpy(test["x"]).float()).argmax(1).numpy() == test["y"]
    rounds = list(result.train_metrics_clientapp.values())
    figures = {name: sum(figures[name] for figures in rounds) for name in rounds[0]} | {"accuracy": float(right.mean())}
    (folder / "partial.json").write_text(json.dumps(figures))
    (folder / "partial.json").replace(folder / "result.json")
