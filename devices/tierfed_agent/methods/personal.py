"""A model of the device's own: the layers that it never sends, FedGH's class means, and the finished file."""

import numpy as np

from tierfed.card import Model
from tierfed.catalog import Catalog, ModelFile
from tierfed.digests import digest
from tierfed.errors import RunError
from tierfed.protocol import upload
from tierfed.protocol.graph_check import with_constants
from tierfed.protocol.messages import Task
from tierfed.scoring import Tally
from tierfed.submodels import slices
from tierfed.util.arrays import Floats, Indices
from tierfed_agent.client.model_download import Keep
from tierfed_agent.storage.residual import Residual
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import measure_norms, rows_to_measure, score


def with_own(sent: Floats, own: Residual, task: Task, model: Model) -> Floats:
    """What the gateway sends of those layers is only where they start from."""
    if not len(own.values):
        return sent
    coordinates = task.submodel.coordinates(model)
    return np.where(np.isin(coordinates, own.coordinates), own.at(coordinates), sent)


def own_part(context: TaskContext, trained: Floats, own: Residual) -> Residual:
    if not (share := context.task.share):
        return own
    kept = ~slices.shared(context.model, context.tier, share)
    return own.replaced(context.task.submodel.coordinates(context.model)[kept], trained[kept])


def class_means(context: TaskContext, trained: Floats) -> dict[str, bytes]:
    session = context.session(context.tier, "features")
    features = []
    labels = []
    for rows in rows_to_measure(context, context.tier):
        features.append(session.run({"weights": trained, "x": context.data.x[rows]})[0])
        labels.append(context.data.y[rows])
    if not features:
        raise RunError(f"{context.meter.stopped} before it had its class means")
    x = np.concatenate(features)
    y = np.concatenate(labels)
    held = np.bincount(y, minlength=context.schema.outputs) > 0
    means = np.stack([x[y == label].mean(axis=0) for label in np.flatnonzero(held)])
    return {upload.LABELS: upload.encode_labels(held), upload.MEANS: means.astype("<f4").tobytes()}


def finish(context: TaskContext, bare: bytes, run: str, held_out: Indices) -> tuple[Keep, Tally]:
    """The model with norm statistics from the device's own samples, and its score on those held out."""
    task = context.task
    constants = {"weights": context.weights}
    if context.tier.norm_channels:
        if not (norms := measure_norms(context)):
            raise RunError(f"{context.meter.stopped} before it had norm statistics")
        constants["norm"] = norms[task.tier].moments.astype(np.float32)
    found = score(context, constants.get("norm"), held_out)
    contents = with_constants(bare, constants)
    file = ModelFile(
        file=f"{task.tier}.onnx",
        tier=task.tier,
        format="onnx",
        round=task.version,
        digest=digest(contents),
        size=len(contents),
        score=found.score(context.schema),
        scored_on="devices" if found.count else None,
    )
    catalog = Catalog(run=run.partition(".")[0], data=context.schema, group=task.model, files=(file,))
    return Keep(catalog, {file.digest: contents}), found
