"""How much each unit matters to what the widest tier gives.

A weight's saliency is the squared change that removing it would make, to first order, as in Optimal Brain Damage
(LeCun, Denker and Solla, 1989). A unit's importance is that of all the weights into and out of it. Since that comes
from the model's own gradients, it allows for whatever follows a unit, such as a norm, a gate, or a residual stream.
"""

import torch
from torch import Tensor

from tierfed_export.model.objectives import Tensors
from tierfed_export.pretrained.imitation import Features
from tierfed_export.pretrained.teacher import Teacher
from tierfed_export.pretrained.units import by_unit, sizes_of
from tierfed_export.slicing.index_groups import Groups

_BATCH = 8


def importance_of_units(teacher: Teacher, groups: Groups, batches: int) -> Tensors:
    """Return the importance of each unit, by group."""
    importance = {group: torch.zeros(size) for group, size in sizes_of(groups).items()}
    for name, saliency in _saliencies(teacher, groups, batches).items():
        for place, axis in enumerate(groups.axes[name]):
            along_axis = saliency.movedim(place, 0).reshape(saliency.shape[place], -1).sum(1)
            for group, sums in by_unit(groups, axis, along_axis):
                importance[group] += sums
    return importance


@torch.enable_grad()
def _saliencies(teacher: Teacher, groups: Groups, batches: int) -> Tensors:
    """Sum each weight's saliency over batches. The change of the output is measured along random directions."""
    network = teacher.network
    statistics = {name for pair in network.stored_statistics for name in pair}
    sliced = [name for name in teacher.tensors if any(groups.axes[name]) and name not in statistics]
    weights = {name: teacher.tensors[name].detach().requires_grad_() for name in sliced}
    saliencies = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    norms = teacher.calibrate(network, teacher.tensors)
    for _ in range(batches):
        x = teacher.taught[torch.randint(len(teacher.taught), (_BATCH,))]
        output = teacher.imitation.observe(network, teacher.tensors | weights, x, norms.inference())
        if not output.requires_grad:  # Only fresh layers follow the width.
            break
        change = (output * _direction(teacher, output)).sum()
        gradients = torch.autograd.grad(change, list(weights.values()), materialize_grads=True)
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            saliencies[name] += (weight.detach() * gradient).square().nan_to_num(0)
    return saliencies


def _direction(teacher: Teacher, output: Tensor) -> Tensor:
    """Draw a direction in which the output may change. Adding the same to each class's logit changes nothing."""
    direction = torch.randn_like(output)
    if teacher.network.schema.has_classes and not isinstance(teacher.imitation, Features):
        return direction - direction.mean(-1, keepdim=True)
    return direction
