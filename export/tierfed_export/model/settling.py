"""Fitting a job's objective to what its module takes and gives: codes, one logit, or probabilities."""

from contextlib import suppress
from dataclasses import replace

import msgspec
import torch
from torch import Tensor, nn
from torch.func import functional_call

from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.schema import Schema
from tierfed_export.model import own_losses
from tierfed_export.model.attention import unfused
from tierfed_export.model.code_ranges import clear_unseen_rows, find_ranges, with_unscaled_codes
from tierfed_export.model.final_sigmoid import WatchSigmoids
from tierfed_export.model.lookups import Lookup, find_lookups
from tierfed_export.model.modes import Pass
from tierfed_export.model.objectives import Loss, MultiLabel, Objective, OneLogit, Regression, choose_objective

_BATCH = 3
_WILD_DRAWS = 12
_ROUNDING = 1e-4


def settle_objective(
    module: nn.Module, job: Job, schema: Schema, loss: Loss | None, is_trained: bool = False
) -> Objective:
    """Return the objective that suits the widest tier's module. Its schema has the scaling that the module needs.

    The schema of a model that `is_trained` stays as it is.
    """
    objective = choose_objective(schema, loss)
    if schema.has_tokens:
        return objective
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if schema.codes or not is_trained:
            objective = _with_codes(objective, module)
        if isinstance(objective, Regression):
            return objective if is_trained else _with_bounded_targets(objective, module, job)
        if isinstance(objective, MultiLabel):
            return _with_final_sigmoid(objective, module)
        if schema.task == "classification" and schema.outputs == 2:
            return _with_one_logit(objective, module)
    return objective


def _with_codes(objective: Objective, module: nn.Module) -> Objective:
    """Leave the inputs that the module looks up unscaled, and give the objective their ranges."""
    lookups: dict[int, list[Lookup]] = {}
    with suppress(Exception, SystemExit):  # The dry run will name the layer that fails.
        lookups = find_lookups(module.train(), objective.schema.input)
    if not lookups:
        return objective
    schema = with_unscaled_codes(objective.schema, lookups)
    codes = find_ranges(lookups, schema)
    clear_unseen_rows(lookups, codes, schema)
    return replace(objective, schema=schema, codes=codes)


def _with_one_logit(objective: Objective, module: nn.Module) -> Objective:
    """Take one logit for two classes, if that is what the module gives."""
    output = _output(objective, module)
    if output is None or output.shape not in ((_BATCH,), (_BATCH, 1)):
        return objective
    one_logit = _with_final_sigmoid(OneLogit(objective.schema, objective.own_loss, objective.codes), module)
    assert isinstance(one_logit, OneLogit)
    return own_losses.with_loss_shapes(one_logit, tuple(output.shape[1:])) if objective.own_loss else one_logit


def _with_final_sigmoid(objective: Objective, module: nn.Module) -> Objective:
    """Have the module give logits, although it may end in a sigmoid. Some apply theirs only under `eval()`."""
    call = _final_sigmoid(objective, module.eval())
    if call is None and _gives_only_shares(objective, module):
        raise UsageError(
            "the model gives only values from 0 to 1, but does not end in one plain sigmoid; "
            "return logits, or make a single sigmoid its last step"
        )
    gives_probabilities = _final_sigmoid(objective, module.train()) is not None
    return replace(objective, skipped_sigmoid=call, gives_probabilities=gives_probabilities)


def _with_bounded_targets(objective: Regression, module: nn.Module, job: Job) -> Objective:
    """Leave a regression's targets unscaled if they lie from 0 to 1, and its loss or its last sigmoid expects that."""
    schema = objective.schema
    loss = objective.own_loss
    is_stated = job.data.target_mean is not None
    is_unscaled = not any(schema.target_mean) and set(schema.target_std) == {1.0}
    may_stay_unscaled = is_unscaled or (not is_stated and _could_be_shares(schema))
    unscaled = schema if is_unscaled else _with_unscaled_targets(schema)

    if _final_sigmoid(objective, module.train()) is not None:
        return replace(objective, schema=unscaled, gives_probabilities=True) if may_stay_unscaled else objective
    if not (loss and own_losses.takes_logits(loss, objective.shape)) or (is_stated and is_unscaled):
        return objective
    if may_stay_unscaled:
        return replace(objective, schema=msgspec.structs.replace(unscaled, learns_logits=True))
    if own_losses.turns_negative(loss, objective.shape):
        fix = "remove data.target_mean and data.target_std" if is_stated else "the data has others; use another loss"
        raise UsageError(f"model.loss ({job.model.loss}) is a binary cross-entropy, for targets from 0 to 1; {fix}")
    return objective


def _with_unscaled_targets(schema: Schema) -> Schema:
    """Take the targets' scaling out of a schema, and with it what is known of their usual level once scaled."""
    usual = schema.usual and msgspec.structs.replace(schema.usual, bands=(*schema.usual.bands[:-1], None))
    shares = schema.target_mean
    return msgspec.structs.replace(schema, target_mean=(0.0,), target_std=(1.0,), positive_shares=shares, usual=usual)


def _could_be_shares(schema: Schema) -> bool:
    """Say whether each target's mean and deviation are possible from 0 to 1. A constant one has a deviation of 1."""
    return all(
        0 <= mean <= 1 and (std == 1 or std**2 <= mean * (1 - mean) + _ROUNDING)
        for mean, std in zip(schema.target_mean, schema.target_std, strict=True)
    )


def _final_sigmoid(objective: Objective, module: nn.Module) -> int | None:
    """Return which of the module's calls of a sigmoid gives its output, if any does."""
    with WatchSigmoids() as watcher:
        output = _output(objective, module)
    call: int | None = None if output is None else watcher.call_that_gave(output)
    return call


def _gives_only_shares(objective: Objective, module: nn.Module) -> bool:
    """Say whether the module's outputs vary, and stay from 0 to 1 whatever its weights."""
    seen = set()
    for _ in range(_WILD_DRAWS):
        weights = {name: torch.randn_like(tensor) for name, tensor in module.named_parameters() if tensor.requires_grad}
        output = _output(objective, module, weights)
        if output is None or not ((output >= 0) & (output <= 1)).all():
            return False
        seen.update(output.flatten().tolist())
    return len(seen) > 1


def _output(objective: Objective, module: nn.Module, weights: dict[str, Tensor] | None = None) -> Tensor | None:
    """Run the module on random samples. Return None if it fails, which the dry run will explain."""
    x = objective.model_input({"x": objective.samples(_BATCH, 1)})
    with suppress(Exception, SystemExit), Pass(), unfused(), objective.adapting():
        output = functional_call(module, weights or {}, (x,))
        return output if isinstance(output, Tensor) else None
    return None
