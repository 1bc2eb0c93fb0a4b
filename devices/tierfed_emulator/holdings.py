"""Who holds which classes: each device's samples counted by class, for as much of the fleet as a chart can show."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.scoring.metric import class_names
from tierfed.util.arrays import Array
from tierfed_broker.models.distribution import tier_of
from tierfed_broker.state.records import RunRecord
from tierfed_emulator.clients.agent import EmulatedDevice

MOST_DEVICES = 40
MOST_CLASSES = 24


@dataclass(frozen=True)
class Holdings:
    """The samples of some classes on some devices, and how many of each there are in all."""

    devices: Sequence[str]
    tiers: Sequence[str]
    """The tier of each of those devices."""
    classes: Sequence[str]
    counts: Array
    """The samples, with a row for each device and a column for each class."""
    all_devices: int
    all_classes: int
    all_tiers: Sequence[str]


def holdings_of(bundle: Bundle, devices: Sequence[EmulatedDevice], record: RunRecord) -> Holdings | None:
    """Count the fleet's samples by class. Return None if they have no classes."""
    job = bundle.job
    schema = bundle.card.data
    # A group with data of its own may have other classes.
    apart = {name for name, group in job.groups.items() if group.data}
    labels = {device.id: device.data.y for device in devices if job.group_of(device.id) not in apart}
    has_anomalies = schema.task == "autoencoder" and any(y.any() for y in labels.values())
    if not labels or not (schema.task == "classification" or has_anomalies):
        return None
    names = class_names(schema)
    totals = np.bincount(np.concatenate(list(labels.values())), minlength=len(names))
    columns = np.sort(np.argsort(-totals, kind="stable")[:MOST_CLASSES])
    by_tier = devices_by_tier(bundle, record, list(labels))
    shown = sample_of(by_tier, MOST_DEVICES, job.seed)
    return Holdings(
        devices=list(shown),
        tiers=list(shown.values()),
        classes=[names[column] for column in columns],
        counts=np.array([np.bincount(labels[name], minlength=len(names))[columns] for name in shown]),
        all_devices=len(labels),
        all_classes=len(names),
        all_tiers=list(by_tier),
    )


def devices_by_tier(bundle: Bundle, record: RunRecord, names: Sequence[str]) -> dict[str, list[str]]:
    """List these devices under their tiers, from the widest tier down."""
    model = bundle.card.models[MAIN]
    by_tier: dict[str, list[str]] = {tier.name: [] for tier in model.tiers}
    for name in names:
        by_tier[tier_of(record.devices[name], model, bundle.job)].append(name)
    return by_tier


def sample_of(by_tier: dict[str, list[str]], most: int, seed: int) -> dict[str, str]:
    """Draw at most so many devices, and return each with its tier. The tiers take turns, so that none is left out."""
    random = np.random.default_rng(seed)
    shuffled = [random.permutation(names).tolist() for names in by_tier.values()]
    in_turns = [name for name in chain.from_iterable(zip_longest(*shuffled)) if name]
    drawn = set(in_turns[:most])
    return {name: tier for tier, names in by_tier.items() for name in names if name in drawn}
