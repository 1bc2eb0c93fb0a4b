"""From a trained change to an upload's sections, and the residual that is left."""

from math import prod
from weakref import WeakValueDictionary

import numpy as np

from tierfed.card import FRONT, Model
from tierfed.compression import codec
from tierfed.privacy import gaussian
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Array, Floats, Indices
from tierfed_agent.storage.residual import Residual
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.curvature import rank_factors

_COORDINATES = WeakValueDictionary[object, Indices]()
"""Those that a residual holds, so that neither the next task nor another emulated device needs a copy."""


def compress(context: TaskContext, trained: Floats, residual: Residual) -> tuple[dict[str, bytes], Residual]:
    """Rows of absent labels are zeroed first, so that their weight decay takes none of the budget."""
    task = context.task
    labels = context.labels
    sections = {}
    held = None
    update = change_of(context, trained)
    if task.mask_rows and labels is not None and not labels.all():
        held = slices.held(context.model, context.tier, labels)
        update[~held] = 0
        sections[upload.LABELS] = upload.encode_labels(labels)
    if task.bound:
        update, within = privatised(task, update)
        sections[upload.WITHIN] = np.float32(within).tobytes()
    if not task.feedback:
        return sections | {upload.UPDATE: _encode(context, trained, update)}, residual
    coordinates = shared_coordinates(context)
    residual = residual.owed_to(owner(task))
    update += residual.at(coordinates)
    blob = _encode(context, trained, update if held is None else update * held)
    sent = codec.decode(blob, len(update))
    update[sent.positions] -= sent.values
    update *= task.feedback
    return sections | {upload.UPDATE: blob}, residual.replaced(coordinates, update)


def change_of(context: TaskContext, trained: Floats) -> Floats:
    """Of the weights that the device shares."""
    return _shared_part(context, trained - context.weights)


def shared_coordinates(context: TaskContext) -> Indices:
    return _shared_part(context, _coordinates(context.task.submodel, context.model))


def owner(task: Task) -> str:
    """Whose weights a residual is owed to, if not the shared model's."""
    return (task.model == FRONT) * f"{FRONT}/" + task.alone * task.tier


def privatised(task: Task, update: Floats) -> tuple[Floats, float]:
    """Clipped, with any noise; and its vote on whether the bound is too high."""
    update, within = gaussian.clipped(update, task.bound)
    if task.noise:
        update = (update + task.noise * task.bound * gaussian.noise(len(update))).astype(np.float32)
        within = within + task.count_noise * float(gaussian.noise(1)[0]) if task.count_noise else 0.0
    return update, within


def _shared_part(context: TaskContext, values: Array) -> Array:
    share = context.task.share
    return values[slices.shared(context.model, context.tier, share)] if share else values


def _encode(context: TaskContext, trained: Floats, update: Floats) -> bytes:
    task = context.task
    model = context.model
    # Curvature comes from the samples, so the positions that it picked would give away what the noise hides.
    factors = None if task.noise else rank_factors(context, trained)
    ranks = None if factors is None else np.abs(update) * factors
    tensors = slices.shared_tensors(model, task.share) if task.share else model.tensors
    sizes = [prod(slices.shape_in(tensor, context.tier)) for tensor in tensors]
    return task.coding.encode(update, sizes, ranks, task.seed, bool(task.feedback))


def _coordinates(cut: Submodel, model: Model) -> Indices:
    key = cut, *(tier.graphs["train"].digest for tier in model.tiers)
    if (found := _COORDINATES.get(key)) is None:
        found = _COORDINATES[key] = cut.coordinates(model)
    return found
