"""Flower with one process for each device's whole life, by its deprecated `start_server` and `start_client`.

It runs in Flower's venv, with the job's `app` on the path, as `FOLDER server PORT` or `FOLDER client PORT NUMBER`.
For tuning, `FOLDER trial` runs the same server, strategy and clients in one process.
"""

import sys

import flwr.server.strategy
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy.aggregate import aggregate
from local import Job

SERVER_OPTIMIZERS = ("FedAvgM", "FedAdam", "FedYogi")
STRATEGY_KEYS = ("proximal_mu", "server_momentum", "eta", "tau")


def arrays_of(model: torch.nn.Module) -> list:
    return [tensor.numpy() for tensor in model.state_dict().values()]


def load(model: torch.nn.Module, arrays: list) -> None:
    model.load_state_dict({name: torch.tensor(array) for name, array in zip(model.state_dict(), arrays, strict=True)})


class Device(NumPyClient):
    """It keeps its model and its data from round to round."""

    def __init__(self, job: Job, number: int) -> None:
        self._job = job
        self._number = number
        self._model = job.model()
        self._x, self._y = job.samples(f"device-{number}")

    def fit(self, parameters: list, config: dict) -> tuple[list, int, dict]:
        load(self._model, parameters)
        mu = config.get("proximal_mu", 0)
        seconds = self._job.train(self._model, self._x, self._y, config["round"], self._number, mu)
        return arrays_of(self._model), len(self._y), {"training": seconds}


class InProcess(ClientProxy):
    """A device that the server calls directly. It is only ever asked to train."""

    get_properties = get_parameters = evaluate = reconnect = None

    def __init__(self, job: Job, number: int) -> None:
        super().__init__(str(number))
        self._client = Device(job, number).to_client()

    def fit(self, ins, timeout, group_id):
        return self._client.fit(ins)


def sparing_statistics(strategy: type, model: torch.nn.Module) -> type:
    """Return the strategy with batch-norm statistics plainly averaged: an optimizer could make a variance negative."""
    buffers = dict(model.named_buffers())
    places = [place for place, name in enumerate(model.state_dict()) if name in buffers]

    class Sparing(strategy):
        """The strategy, for the trained weights alone."""

        def aggregate_fit(self, server_round, results, failures):
            mean = aggregate([(parameters_to_ndarrays(reply.parameters), reply.num_examples) for _, reply in results])
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            arrays = [array.astype("float32") for array in parameters_to_ndarrays(parameters)]
            for place in places:
                arrays[place] = mean[place]
            return ndarrays_to_parameters(arrays), metrics

    return Sparing


def server_for(job: Job) -> Server:
    """Return a server with the plan's strategy and no evaluation on the devices. It ends by scoring its model."""
    plan = job.plan
    model = job.model()
    totals = {"updates": 0, "training": 0.0}

    def count(replies: list[tuple[int, dict]]) -> dict:
        totals["updates"] += len(replies)
        totals["training"] += sum(metrics["training"] for _, metrics in replies)
        return {}

    def score_last(round: int, arrays: list, _: dict) -> None:
        if round == plan["rounds"]:
            load(model, arrays)
            job.finish(model, **totals)

    kind = getattr(flwr.server.strategy, plan["strategy"])
    if plan["strategy"] in SERVER_OPTIMIZERS:
        kind = sparing_statistics(kind, model)
    strategy = kind(
        fraction_evaluate=0.0,
        min_fit_clients=plan["devices"],
        min_available_clients=plan["devices"],
        initial_parameters=ndarrays_to_parameters(arrays_of(model)),
        on_fit_config_fn=lambda round: {"round": round},
        fit_metrics_aggregation_fn=count,
        evaluate_fn=score_last,
        **{key: plan[key] for key in STRATEGY_KEYS if key in plan},
    )
    return Server(client_manager=SimpleClientManager(), strategy=strategy)


def main(folder: str, role: str, port: str = "", number: str = "") -> None:
    job = Job(folder)
    address = f"127.0.0.1:{port}"
    if role == "client":
        start_client(server_address=address, client=Device(job, int(number)).to_client(), insecure=True)
        return
    server = server_for(job)
    if role == "server":
        start_server(server_address=address, server=server, config=ServerConfig(job.plan["rounds"]))
        return
    for device in range(job.plan["devices"]):
        server.client_manager().register(InProcess(job, device))
    server.set_max_workers(1)
    server.fit(job.plan["rounds"], timeout=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
