"""Sharing one data set out among emulated devices. No row goes to two of them."""

import heapq
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from math import ceil, nan

import numpy as np
from numpy.random import Generator

from tierfed.data import Dataset
from tierfed.data.lazy import blocks
from tierfed.data.overlap import reach_of
from tierfed.errors import UsageError
from tierfed.util.arrays import Array, Indices
from tierfed.util.names import suggest

RUN_OVER_REACH = 40
"""A run of windows that stay together is this many times as long as the reach of their overlap."""
SHORTEST_RUN_OVER_REACH = 4
RUNS_FOR_EACH = 16
"""In a short log, runs shrink so that each device has this many, and sees every part of it."""
log = logging.getLogger(__name__)

Shares = Callable[[Array, float, int, Generator], Array]
"""A rule that maps (class sizes, its number, devices, generator) to `[devices, classes]` weights within each class."""


def split(data: Dataset, rule: str | None, devices: int, seed: int, keep_runs: bool = False) -> list[Dataset]:
    """Return one part for each device. A part may be empty, and keeps its rows in their order.

    With `keep_runs`, windows that overlap are dealt out in long runs. Dealt one by one, the neighbours of a window
    that one device holds out would be trained on by the others. A log's windows that overlap another device's
    are then left out too.
    Unlabelled samples go to their owners, or under any other rule evenly to all.
    """
    if devices < 1:
        raise UsageError("there are no devices to give the data to; add a [[fleet]] entry")
    if rule is None:
        rule = "iid" if data.owners is None else "device"
    name, colon, number = (part.strip() for part in rule.lower().partition(":"))
    random = np.random.default_rng(seed)
    run_length = RUN_OVER_REACH * reach_of(data) if keep_runs else 0
    run_length = max(1, min(run_length, len(data) // devices))
    if name in _BY_LABEL:
        holders = _by_label(data, name, number, devices, random, run_length)
    elif name not in ("device", "iid"):
        examples = ["device", "iid", "labels:2", "dirichlet:0.5", "dominant:0.4"]
        raise UsageError(f"data.split is {rule!r}, which is not a rule; {suggest(name, examples)}")
    elif colon:
        raise UsageError(f'data.split is {rule!r}, but that rule takes no number; write "{name}"')
    elif name == "device":
        owners = owners_in(data)
        holders = _by_owner(data, owners, devices)
    elif keep_runs and data.reach:
        holders = _in_even_runs(len(data), data.reach, devices, random)
    else:
        runs = ceil(len(data) / run_length)
        holders = (random.permutation(runs) % devices).repeat(run_length)[: len(data)]
    groups = _groups(holders, devices)
    if keep_runs and data.reach and name != "device":
        groups = _kept_apart(groups, data.reach)
    parts = [data.take(rows) for rows in groups]
    if (unlabelled := data.unlabelled) is None:
        return parts
    holders = np.arange(len(unlabelled)) % devices
    if name == "device" and unlabelled.owners is not None:
        holders = _by_owner(unlabelled, owners, devices)
    groups = _groups(holders, devices)
    return [replace(part, unlabelled=unlabelled.take(rows)) for part, rows in zip(parts, groups, strict=True)]


def _in_even_runs(windows: int, reach: int, devices: int, random: Generator) -> Array:
    """Cut a log's windows into runs of equal length, and give each device one of every few that follow each other."""
    length = np.clip(windows / (RUNS_FOR_EACH * devices), SHORTEST_RUN_OVER_REACH * reach, RUN_OVER_REACH * reach)
    turns = max(1, round(windows / (length * devices)))
    holders = random.permuted(np.tile(np.arange(devices), (turns, 1)), axis=1).ravel()
    return holders[np.arange(windows) * len(holders) // max(1, windows)]


def _kept_apart(groups: list[Indices], reach: int) -> list[Indices]:
    """Leave out each window that overlaps a later one of another device, unless that would leave a device none."""
    windows = sum(map(len, groups))
    kept = []
    for rows in groups:
        last_overlapped = np.minimum(rows + reach, windows - 1)
        own_until_then = np.searchsorted(rows, last_overlapped, side="right") - np.arange(len(rows))
        apart = rows[own_until_then == last_overlapped - rows + 1]
        kept.append(apart if len(apart) else rows)
    return kept


def owners_in(data: Dataset) -> Array:
    """Return the sorted owners of the samples, with those who have only unlabelled ones. There may be none."""
    if data.owners is None:
        return np.empty(0)
    parts = [part.owners for part in (data, data.unlabelled) if part is not None and part.owners is not None]
    return np.unique(np.concatenate([np.unique(block) for owners in parts for block in (owners[:0], *blocks(owners))]))


def _groups(keys: Array, count: int) -> list[Indices]:
    """List the rows that have each key, from 0 to `count`, in their order."""
    ends = np.cumsum(np.bincount(keys, minlength=count))
    return np.split(np.argsort(keys, kind="stable"), ends[:-1])


def _by_owner(data: Dataset, owners: Array, devices: int) -> Array:
    """Give each row the index of its owner's device. Owners whose names are all numbers go in numerical order."""
    if data.owners is None:
        raise UsageError(
            'data.split is "device", but the data names no owners; add a device column or array, or use split = "iid"'
        )
    holders = np.searchsorted(owners, data.owners[:])
    if len(owners) != devices:
        raise UsageError(
            f"the data has {len(owners)} owners, but the fleet has {devices} devices; make the [[fleet]] "
            f'counts add up to {len(owners)}, or use split = "iid"'
        )
    if owners.dtype.kind == "U" and all(re.fullmatch(r"[+-]?\d+(\.\d*)?", owner) for owner in owners):
        ranks = np.argsort(np.argsort(owners.astype(np.float64), kind="stable"))
        return ranks[holders]
    return holders


def _by_label(data: Dataset, name: str, text: str, devices: int, random: Generator, run_length: int) -> Array:
    """Give each row the index of a device, by a rule that skews the labels. `text` is the rule's number."""
    shares, valid, needs = _BY_LABEL[name]
    try:
        number = float(text)
    except ValueError:
        number = nan
    if not valid(number):
        raise UsageError(f"data.split is '{name}:{text}', but {name} needs {needs}")
    if data.y.ndim > 1:
        raise UsageError(f'data.split is \'{name}:{text}\', but this task has no classes; use "iid" or "device"')
    holders = np.empty(len(data), np.int64)
    if not len(data):
        return holders
    _, classes, sizes = np.unique(data.y, return_inverse=True, return_counts=True)
    for rows, weights in zip(_groups(classes, len(sizes)), shares(sizes, number, devices, random).T, strict=True):
        # Evenly spaced points with a random start round each share up or down, favouring no device.
        points = (np.arange(len(rows)) + random.random()) / len(rows)
        ends = np.cumsum(weights)
        dealt = rows if run_length > 1 else random.permutation(rows)
        holders[dealt] = np.searchsorted(ends / ends[-1], points, side="right")
    return holders


def _shards(sizes: Array, labels: float, devices: int, random: Generator) -> Array:
    """Cut the classes into shards, and deal `labels` of them to each device."""
    each = int(min(labels, len(sizes)))
    if each * devices < len(sizes):
        raise UsageError(
            f"data.split is 'labels:{each}', but {devices} devices cannot hold {len(sizes)} classes that "
            f'way; add devices, or use "labels:{ceil(len(sizes) / devices)}"'
        )
    # The class with the largest shards gets one more, until there are enough.
    left = np.ones(len(sizes), np.int64)
    largest = sorted((-float(size), label) for label, size in enumerate(sizes))
    for _ in range(each * devices - len(sizes)):
        label = largest[0][1]
        left[label] += 1
        heapq.heapreplace(largest, (-sizes[label] / left[label], label))
    held = np.zeros((devices, len(sizes)))
    for device in random.permutation(devices):
        for _ in range(each):
            # Drawing on the fullest classes first leaves different labels for the last devices too.
            preference = left + random.random(len(sizes)) - held[device] * each * devices
            pick = np.argmax(np.where(left > 0, preference, -np.inf))
            held[device, pick] += 1
            left[pick] -= 1
    return held


def _dirichlet(sizes: Array, alpha: float, devices: int, random: Generator) -> Array:
    """Draw each class's shares from a symmetric Dirichlet distribution. A smaller `alpha` gives more skew."""
    return random.dirichlet(np.full(devices, alpha), len(sizes)).T


def _dominant(sizes: Array, share: float, devices: int, random: Generator) -> Array:
    """Give each device one class that makes up `share` of its samples, and the rest from the others."""
    if len(sizes) == 1:
        return np.ones((devices, 1))
    largest_first = np.argsort(-sizes - random.random(len(sizes)))
    own = np.resize(largest_first, devices)[:, None] == np.arange(len(sizes))
    # Classes seldom divide evenly among devices, so fit by turns each device's share and each class's size.
    rows = np.ones(own.shape)
    for _ in range(300):
        rest = np.where(own, 0, rows)
        mix = np.where(own, share, (1 - share) * rest / rest.sum(axis=1, keepdims=True))
        rows = mix * rows.sum(axis=1, keepdims=True) + 1e-9
        rows *= sizes / rows.sum(axis=0)
    reached = rows[own] / rows.sum(axis=1)
    if np.abs(reached - share).max() > 0.02:
        log.warning(
            f"With {devices} devices and these class sizes, dominant:{share:g} cannot be met; "
            f"the shares run from {reached.min():.2f} to {reached.max():.2f}."
        )
    return rows


_BY_LABEL: dict[str, tuple[Shares, Callable[[float], bool], str]] = {
    "labels": (_shards, lambda n: n >= 1 and n.is_integer(), 'a whole number from 1, as in "labels:2"'),
    "dirichlet": (_dirichlet, lambda n: 0 < n <= 1e9, 'a number above 0, up to 1e9, as in "dirichlet:0.5"'),
    "dominant": (_dominant, lambda n: 0 < n <= 1, 'a share above 0, up to 1, as in "dominant:0.4"'),
}
"""For each rule that skews the labels: its function, a check of its number, and that check in words."""
