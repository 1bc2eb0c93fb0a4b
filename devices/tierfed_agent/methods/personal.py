"""A model of the device's own: the layers that it never sends, FedGH's class means, and the finished file."""

from dataclasses import replace
from math import prod

import numpy as np

from tierfed.catalog import Catalog, ModelFile
from tierfed.digests import digest
from tierfed.errors import RunError
from tierfed.protocol import upload
from tierfed.protocol.graph_check import with_constants
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.submodels.constants import constants_of
from tierfed.submodels.runs import Runs
from tierfed.util.arrays import Floats
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import Keep
from tierfed_agent.tasks.context import SentPart, TaskContext
from tierfed_agent.tasks.evaluate import measure_norms, rows_to_measure, score
from tierfed_agent.tasks.outcome import Draft, Outcome
from tierfed_agent.tasks.plain import data_details_revealed
from tierfed_agent.tasks.procedure import Procedure, TaskKind


def vary(procedure: Procedure, task: Task) -> Procedure:
    """Return the procedure for a device that may have layers of its own. Other devices notice no difference."""
    procedure = replace(procedure, preparations=(*procedure.preparations, _prepare), own_weights=_own_weights)
    if task.means:
        return replace(procedure, graphs=(*procedure.graphs, "features"), add_update=_add_class_means)
    if task.share == "none":
        return replace(procedure, add_update=lambda context, draft: None)
    return procedure


def _prepare(context: TaskContext) -> None:
    """Put the device's own layers in place, and note which layers it sends.

    What the gateway sends of the device's own layers is only where they start from.
    """
    task = context.task
    model = context.model
    own = context.state.own
    if len(own.values):
        context.weights = context.weights.copy()
        own.copy_to(context.weights, Runs.of_slice(model, task.submodel.units(model)))
    if task.share:
        sizes = [prod(slices.shape_in(tensor, context.tier)) for tensor in slices.shared_tensors(model, task.share)]
        context.sent_part = SentPart(slices.shared(model, context.tier, task.share), sizes)


def _own_weights(context: TaskContext, trained: Floats) -> Residual | None:
    """Return the device's own weights, with the trained values of the layers that are not sent."""
    task = context.task
    model = context.model
    if not (context.sent_part and task.share):
        return None
    shared = slices.shared_tensors(model, task.share)
    runs = Runs.of_slice(model, task.submodel.units(model), [each for each in model.tensors if each not in shared])
    return context.state.own.replaced(runs, trained[~context.sent_part.mask])


def _add_class_means(context: TaskContext, draft: Draft) -> None:
    """Add the mean features of each class that the device has, which FedGH sends in place of an update."""
    session = context.session(context.tier, "features")
    features = []
    labels = []
    for rows in rows_to_measure(context, context.tier):
        features.append(session.run({"weights": draft.weights, "x": context.samples(rows)})[0])
        labels.append(context.data.y[rows])
    if not features:
        raise RunError(f"{context.meter.stopped} before it had its class means")
    x = np.concatenate(features)
    y = np.concatenate(labels)
    held = np.bincount(y, minlength=context.schema.outputs) > 0
    means = np.stack([x[y == label].mean(axis=0) for label in np.flatnonzero(held)])
    draft.outcome.sections[upload.LABELS] = upload.encode_labels(held)
    draft.outcome.sections[upload.MEANS] = means.astype("<f4").tobytes()


def _personalize(context: TaskContext, procedure: Procedure) -> Outcome:
    """Make the device's finished model, with batch norm calibrated on its own samples, and score it."""
    task = context.task
    constants = {"weights": context.weights}
    if context.tier.norm_channels:
        norms = measure_norms(context)
        if not norms:
            raise RunError(f"{context.meter.stopped} before it had norm statistics")
        constants["norm"] = norms[task.tier].moments.astype(np.float32)
    tally = score(context, constants.get("norm"))
    graph = context.blobs[context.tier.graphs["bare"].digest]
    contents = with_constants(graph, constants | constants_of(context.tier, context.blobs))
    file = ModelFile(
        file=f"{task.tier}.onnx",
        tier=task.tier,
        format="onnx",
        round=task.version,
        digest=digest(contents),
        size=len(contents),
        score=tally.score(context.schema),
        scored_on="devices" if tally.count else None,
    )
    run = (context.state.run or "").partition(".")[0]
    catalog = Catalog(run=run, data=context.schema, group=task.model, files=(file,))
    return Outcome(upload.encode_tally(tally, task.classes), keep=Keep(catalog, {file.digest: contents}))


KIND = TaskKind(
    run=_personalize,
    graphs=("evaluate", "bare"),
    reveals_unmasked=data_details_revealed,  # Its batch-norm statistics stay on the device.
    reveals_without_noise=lambda task: "a score" if task.holdout else None,
)
"""The `keep` task, which puts a personal model together."""
