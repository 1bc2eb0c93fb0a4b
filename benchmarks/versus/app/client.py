"""A Flower client that takes the same local steps as a tierfed agent."""

import time
from math import cos, pi

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from model import build

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    model = build(1.0)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    with np.load(context.node_config["data"]) as data:
        x = torch.from_numpy(data["x"]).float()
        y = torch.from_numpy(data["y"]).long()
    done = config["server-round"] - 1
    run = context.run_config
    rate = config["lr"] * (1 + cos(pi * done / run["rounds"])) / 2
    optimizer = torch.optim.SGD(model.parameters(), rate, config["momentum"], weight_decay=config["weight_decay"])
    torch.manual_seed(hash((run["seed"], done, context.node_config["number"])))
    started = time.thread_time()
    for batch in torch.randperm(len(y)).split(config["batch"]):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["clip"])
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y), "steps-cpu": time.thread_time() - started})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)
