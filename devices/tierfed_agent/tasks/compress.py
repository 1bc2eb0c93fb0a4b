"""From trained weights to the sections of an update, with clipping, noise, compression and error feedback."""

from math import prod
from weakref import WeakValueDictionary

import numpy as np

from tierfed.compression import codec
from tierfed.privacy import gaussian
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.submodels.runs import Runs
from tierfed.util.arrays import Floats, blocks
from tierfed_agent.storage.residual import Residual
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.curvature import rank_factors

_RUNS = WeakValueDictionary[object, Runs]()
"""The runs that some residual holds, so that neither the next task nor another emulated device works them out again."""


def compress(context: TaskContext, trained: Floats, residual: Residual) -> tuple[dict[str, bytes], Residual]:
    """Return the sections that carry the update, and the error-feedback residual that is left.

    The rows of absent labels are zeroed first, so that their weight decay takes none of the budget.
    """
    task = context.task
    labels = context.labels
    sections = {}
    absent = None
    update = update_of(context, trained)
    if task.mask_rows and labels is not None and not labels.all():
        absent = ~slices.held(context.model, context.tier, labels)
        update[absent] = 0
        sections[upload.LABELS] = upload.encode_labels(labels)
    if task.bound:
        update, vote = privatised(task, update)
        sections[upload.WITHIN] = np.float32(vote).tobytes()
    if not task.feedback:
        sections[upload.UPDATE] = _encode(context, trained, update)
        return sections, residual

    runs = update_runs(context)
    residual = residual.owed_to(residual_owner(context))
    residual.add_to(update, runs)
    if absent is None:
        sections[upload.UPDATE] = _encode(context, trained, update)
    else:
        waiting = update[absent]
        update[absent] = waiting * 0  # A negative value becomes -0.0, and a codec may keep that sign.
        sections[upload.UPDATE] = _encode(context, trained, update)
        update[absent] = waiting
    sent = codec.decode(sections[upload.UPDATE], len(update))
    update[sent.positions] -= sent.values
    if task.feedback != 1:
        update *= task.feedback
    return sections, residual.replaced(runs, update)


def update_of(context: TaskContext, trained: Floats) -> Floats:
    """Return how training changed the weights that the device sends."""
    change = trained - context.weights
    return change[context.sent_part.mask] if context.sent_part else change


def update_runs(context: TaskContext) -> Runs:
    """Return where the values of the update lie in the whole model."""
    task = context.task
    model = context.model
    key = (task.submodel, task.share, *(tier.graphs["train"].digest for tier in model.tiers))
    runs = _RUNS.get(key)
    if runs is None:
        tensors = slices.shared_tensors(model, task.share) if task.share else None
        runs = Runs.of_slice(model, task.submodel.units(model), tensors)
        _RUNS[key] = runs
    return runs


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
    noisy = np.empty_like(update)
    for block in blocks(len(update)):
        noisy[block] = update[block] + task.noise * task.bound * gaussian.noise(block.stop - block.start)
    if not task.count_noise:
        return noisy, 0.0
    return noisy, vote + task.count_noise * float(gaussian.noise(1)[0])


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
