"""From trained weights to the sections of an update, with clipping, noise, compression and error feedback."""

from math import prod
from weakref import WeakValueDictionary

import numpy as np

from tierfed.card import Model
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
"""The coordinates that some residual holds, so that neither the next task nor another emulated device needs a copy."""


def compress(context: TaskContext, trained: Floats, residual: Residual) -> tuple[dict[str, bytes], Residual]:
    """Return the sections that carry the update, and the error-feedback residual that is left.

    The rows of absent labels are zeroed first, so that their weight decay takes none of the budget.
    """
    task = context.task
    labels = context.labels
    sections = {}
    held = None
    update = update_of(context, trained)
    if task.mask_rows and labels is not None and not labels.all():
        held = slices.held(context.model, context.tier, labels)
        update[~held] = 0
        sections[upload.LABELS] = upload.encode_labels(labels)
    if task.bound:
        update, vote = privatised(task, update)
        sections[upload.WITHIN] = np.float32(vote).tobytes()
    if not task.feedback:
        sections[upload.UPDATE] = _encode(context, trained, update)
        return sections, residual

    coordinates = update_coordinates(context)
    residual = residual.owed_to(residual_owner(context))
    update += residual.at(coordinates)
    # A product, and not `np.where`: a negative value becomes -0.0, and a codec may keep that sign.
    to_send = update if held is None else update * held.astype(np.float32)
    sections[upload.UPDATE] = _encode(context, trained, to_send)
    sent = codec.decode(sections[upload.UPDATE], len(update))
    update[sent.positions] -= sent.values
    update *= task.feedback
    return sections, residual.replaced(coordinates, update)


def update_of(context: TaskContext, trained: Floats) -> Floats:
    """Return how training changed the weights that the device sends."""
    return _sent_part(context, trained - context.weights)


def update_coordinates(context: TaskContext) -> Indices:
    """Return where each value of the update lies in the whole model."""
    return _sent_part(context, _coordinates(context.task.submodel, context.model))


def residual_owner(context: TaskContext) -> str:
    """Name the weights that the task's residual belongs to. The shared model's name is empty."""
    if context.task.alone:
        return context.residual_prefix + context.task.tier
    return context.residual_prefix


def privatised(task: Task, update: Floats) -> tuple[Floats, float]:
    """Return the update, clipped in L2 norm and with any noise, and its vote on whether the bound is too high.

    An update with noise has a vote only if the task gives the vote noise too.
    """
    update, vote = gaussian.clipped(update, task.bound)
    if not task.noise:
        return update, vote
    update = (update + task.noise * task.bound * gaussian.noise(len(update))).astype(np.float32)
    if not task.count_noise:
        return update, 0.0
    return update, vote + task.count_noise * float(gaussian.noise(1)[0])


def _sent_part(context: TaskContext, values: Array) -> Array:
    return values[context.sent_part.mask] if context.sent_part else values


def _encode(context: TaskContext, trained: Floats, update: Floats) -> bytes:
    """Compress the update with the task's codec."""
    task = context.task
    # Curvature comes from the samples, so the positions that it picked would give away what the noise hides.
    factors = None if task.noise else rank_factors(context, trained)
    ranks = None if factors is None else np.abs(update) * factors
    if context.sent_part:
        sizes = context.sent_part.tensor_sizes
    else:
        sizes = [prod(slices.shape_in(tensor, context.tier)) for tensor in context.model.tensors]
    return task.coding.encode(update, sizes, ranks, task.seed, bool(task.feedback))


def _coordinates(submodel: Submodel, model: Model) -> Indices:
    key = (submodel, *(tier.graphs["train"].digest for tier in model.tiers))
    coordinates = _COORDINATES.get(key)
    if coordinates is None:
        coordinates = submodel.coordinates(model)
        _COORDINATES[key] = coordinates
    return coordinates
