"""The ServerApp: Flower's own FedAvg, with no evaluation on the devices."""

from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from local import Job

app = ServerApp()


def totals(replies: list[RecordDict], _: str) -> MetricRecord:
    return MetricRecord({"updates": len(replies), "training": sum(reply["metrics"]["training"] for reply in replies)})


@app.main()
def main(grid: Grid, context: Context) -> None:
    job = Job(context.run_config["folder"])
    assert job.plan["strategy"] == "FedAvg"
    model = job.model()
    devices = job.plan["devices"]
    strategy = FedAvg(
        fraction_evaluate=0.0, min_train_nodes=devices, min_available_nodes=devices, train_metrics_aggr_fn=totals
    )
    result = strategy.start(grid, ArrayRecord(model.state_dict()), job.plan["rounds"])
    model.load_state_dict(result.arrays.to_torch_state_dict())
    rounds = list(result.train_metrics_clientapp.values())
    job.finish(model, **{name: sum(figures[name] for figures in rounds) for name in rounds[0]})
