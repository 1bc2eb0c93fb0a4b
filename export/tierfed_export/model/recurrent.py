"""Recurrent layers: one ONNX operator forward, and a gradient that does only the recurrence step by step.

A graph may not loop, so the steps are written out. All else is worked out for the whole sequence at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tierfed.errors import UsageError

KINDS: dict[Callable[..., Any], str] = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}

torch.library.define(
    "tierfed::recur",
    "(str kind, Tensor x, Tensor state, Tensor cell, Tensor of_input, Tensor of_state, Tensor input_bias, "
    "Tensor state_bias) -> (Tensor, Tensor)",
)


def _shapes(kind: str, x: Tensor, state: Tensor, cell: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    """Every step's state, and the last cell. The operator is only ever traced."""
    return x.new_empty(len(x), *state.shape), torch.empty_like(cell)


torch.library.register_fake("tierfed::recur", _shapes)


def layer_by_layer(
    func: Callable[..., Any], x: Tensor, starts: Any, tensors: Any, *options: Any, drop: Callable[..., Tensor]
) -> tuple[Tensor, ...]:
    """Call torch's function for one layer at a time, with `drop` between them and time as the first axis."""
    if isinstance(options[0], Sequence):
        raise UsageError("takes a packed sequence, which is not supported; give it the padded batch")
    biased, layers, p, training, both_ways, batch_first = options
    lstm = func is torch.lstm
    ways = 1 + both_ways
    each = len(tensors) // layers
    ends = []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x = drop(x, p) if layer and p and training else x
        start = [part[layer * ways :][:ways] for part in (starts if lstm else [starts])]
        own = tensors[layer * each :][:each]
        x, *end = func(x, start if lstm else start[0], own, biased, 1, 0.0, training, both_ways, False)
        ends.append(end)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


def one_layer(kind: str, x: Tensor, starts: Any, tensors: Sequence[Tensor], *_: object) -> tuple[Tensor, ...]:
    """What a trace records for one of `layer_by_layer`'s calls."""
    state, cell = starts if kind == "lstm" else (starts, starts.detach())
    each = len(tensors) // len(state)
    outputs = []
    ends = []
    for way in range(len(state)):
        own = [*tensors[way * each :][:each], *[torch.zeros(len(tensors[0]))] * (4 - each)]
        states, last = _Recur.apply(kind, x.flip(0) if way else x, state[way], cell[way], *own)  # type: ignore[no-untyped-call]
        outputs.append(states.flip(0) if way else states)
        ends.append((states[-1], last)[: 1 + (kind == "lstm")])
    return torch.cat(outputs, 2), *map(torch.stack, zip(*ends, strict=True))


class _Recur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        states, last = torch.ops.tierfed.recur(kind, *inputs)
        ctx.kind = kind
        ctx.save_for_backward(states, *inputs)
        return states, last

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, x, state, cell, of_input, of_state, input_bias, state_bias = ctx.saved_tensors
        before = torch.cat([state[None], states[:-1]])
        fed = functional.linear(x, of_input, input_bias)
        kept = functional.linear(before, of_state, state_bias)
        # What reaches each state from outside, from the one before the first step on.
        arriving = (torch.zeros_like(state), *_steps(gradients[0]))
        if ctx.kind == "gru":
            to_cell = None
            (to_fed, to_kept, to_state) = _gru(arriving, of_state, fed, kept, before)
        elif ctx.kind == "lstm":
            to_fed, to_state, to_cell = _lstm(arriving, of_state, fed + kept, cell, gradients[1])
            to_kept = to_fed
        else:
            slopes = 1 - states * states if ctx.kind == "rnn_tanh" else (states > 0).float()
            to_cell = None
            (to_fed, to_state) = _plain(arriving, of_state, slopes)
            to_kept = to_fed
        to_fed = to_fed.flatten(0, 1)
        to_kept = to_kept.flatten(0, 1)
        to_weights = (to_fed.T @ x.flatten(0, 1), to_kept.T @ before.flatten(0, 1), to_fed.sum(0), to_kept.sum(0))
        return None, (to_fed @ of_input).view(x.shape), to_state, to_cell, *to_weights


def _steps(x: Tensor) -> Sequence[Tensor]:
    return torch.split(x.flatten(0, 1), x.shape[1])


def _in_time(backwards: list[Tensor]) -> Tensor:
    return torch.cat(backwards[::-1]).view(len(backwards), *backwards[0].shape)


def _plain(arriving: Sequence[Tensor], weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    to_state = arriving[-1]
    to_gates = []
    for earlier, slope in reversed(list(zip(arriving, _steps(slopes), strict=False))):
        to_gates.append(to_state * slope)
        to_state = torch.addmm(earlier, to_gates[-1], weight)
    return _in_time(to_gates), to_state


def _gru(
    arriving: Sequence[Tensor], weight: Tensor, fed: Tensor, kept: Tensor, before: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (fed_reset, fed_update, fed_new) = fed.chunk(3, 2)
    (kept_reset, kept_update, kept_new) = kept.chunk(3, 2)
    reset = (fed_reset + kept_reset).sigmoid()
    update = (fed_update + kept_update).sigmoid()
    new = (fed_new + reset * kept_new).tanh()
    by_new = (1 - update) * (1 - new * new)
    by_gates = [by_new * kept_new * reset * (1 - reset), (before - new) * update * (1 - update)]
    slopes = torch.cat([*by_gates, by_new * reset], 2)
    to_state = arriving[-1]
    to_states = []
    for earlier, slope, carried in reversed(list(zip(arriving, _steps(slopes), _steps(update), strict=False))):
        to_states.append(torch.cat([to_state] * 3, 1))
        to_state = torch.addmm(earlier + to_state * carried, to_states[-1] * slope, weight)
    to_each = _in_time(to_states)
    return to_each * torch.cat([*by_gates, by_new], 2), to_each * slopes, to_state


def _lstm(
    arriving: Sequence[Tensor], weight: Tensor, gates: Tensor, cell: Tensor, to_cell: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, _, show = gates.sigmoid().chunk(4, 2)
    new = gates.chunk(4, 2)[2].tanh()
    history = [cell]
    forgets = _steps(forget)
    for share, added in zip(forgets, _steps(admit * new), strict=True):
        history.append(history[-1] * share + added)
    cells = _in_time(history[::-1])
    shown = cells[1:].tanh()
    by_cell = [new * admit * (1 - admit), cells[:-1] * forget * (1 - forget), admit * (1 - new * new)]
    slopes = torch.cat([*by_cell, shown * show * (1 - show)], 2)
    opened = show * (1 - shown * shown)
    to_state = arriving[-1]
    to_gates = []
    for earlier, slope, through, share in reversed(
        list(zip(arriving, _steps(slopes), _steps(opened), forgets, strict=False))
    ):
        to_cell = to_cell + to_state * through
        to_gates.append(torch.cat([to_cell, to_cell, to_cell, to_state], 1) * slope)
        to_state = torch.addmm(earlier, to_gates[-1], weight)
        to_cell = to_cell * share
    return _in_time(to_gates), to_state, to_cell
