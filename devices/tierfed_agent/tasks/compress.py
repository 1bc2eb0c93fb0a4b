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
from tierfed.submodels.extraction import Cut
from tierfed.util.arrays import Array, Floats, Indices
from tierfed_agent.storage.residual import Residual
from tierfed_agent.tasks.context import Lesson
from tierfed_agent.tasks.curvature import rank_factors

_COORDINATES = WeakValueDictionary[object, Indices]()
"""Those that a residual holds, so that neither the next task nor another emulated device needs a copy."""


def compress(lesson: Lesson, trained: Floats, residual: Residual) -> tuple[dict[str, bytes], Residual]:
    """Rows of absent labels are zeroed first, so that their weight decay takes none of the budget."""
    task, labels, sections, held = lesson.task, lesson.labels, {}, None
    update = change_of(lesson, trained)
    if task.mask_rows and labels is not None and not labels.all():
        held = slices.held(lesson.model, lesson.tier, labels)
        update[~held] = 0
        sections[upload.LABELS] = upload.encode_labels(labels)
    if task.bound:
        update, within = privatised(task, update)
        sections[upload.WITHIN] = np.float32(within).tobytes()
    if not task.feedback:
        return sections | {upload.UPDATE: _encode(lesson, trained, update)}, residual
    coordinates, residual = shared_coordinates(lesson), residual.owed_to(owner(task))
    update += residual.at(coordinates)
    blob = _encode(lesson, trained, update if held is None else update * held)
    sent = codec.decode(blob, len(update))
    update[sent.positions] -= sent.values
    update *= task.feedback
    return sections | {upload.UPDATE: blob}, residual.replaced(coordinates, update)


def change_of(lesson: Lesson, trained: Floats) -> Floats:
    """Of the weights that the device shares."""
    return _shared_part(lesson, trained - lesson.weights)


def shared_coordinates(lesson: Lesson) -> Indices:
    return _shared_part(lesson, _coordinates(lesson.task.cut, lesson.model))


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


def _shared_part(lesson: Lesson, values: Array) -> Array:
    share = lesson.task.share
    return values[slices.shared(lesson.model, lesson.tier, share)] if share else values


def _encode(lesson: Lesson, trained: Floats, update: Floats) -> bytes:
    task = lesson.task
    model = lesson.model
    # Curvature comes from the samples, so the positions that it picked would give away what the noise hides.
    factors = None if task.noise else rank_factors(lesson, trained)
    ranks = None if factors is None else np.abs(update) * factors
    tensors = slices.shared_tensors(model, task.share) if task.share else model.tensors
    sizes = [prod(slices.shape_in(tensor, lesson.tier)) for tensor in tensors]
    return task.coding.encode(update, sizes, ranks, task.seed, bool(task.feedback))


def _coordinates(cut: Cut, model: Model) -> Indices:
    key = cut, *(tier.graphs["train"].digest for tier in model.tiers)
    if (found := _COORDINATES.get(key)) is None:
        found = _COORDINATES[key] = cut.coordinates(model)
    return found
