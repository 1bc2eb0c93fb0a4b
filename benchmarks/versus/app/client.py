"""The ClientApp, for which a SuperNode starts a process at each message."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from local import Job

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    job = Job(context.run_config["folder"])
    number = context.node_config["number"]
    model = job.model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    x, y = job.samples(f"device-{number}")
    seconds = job.train(model, x, y, message.content["config"]["server-round"], number)
    metrics = MetricRecord({"num-examples": len(y), "training": seconds})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)
