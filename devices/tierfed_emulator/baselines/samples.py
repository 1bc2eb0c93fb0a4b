"""The samples on which baselines train, and those on which they are scored. No sample is among both."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierfed.bundle import Bundle
from tierfed.data import Dataset
from tierfed.errors import UsageError
from tierfed.screening.glitches import glitched
from tierfed.util.arrays import Indices
from tierfed_agent.data.holdout import split_rows
from tierfed_broker.methods.assembly import HOLDOUT
from tierfed_emulator.clients.agent import EmulatedDevice


@dataclass(frozen=True)
class Samples:
    """The fleet's samples, divided as the fleet itself divides them."""

    shares: dict[str, Dataset]
    """All the samples of each device that has some to train on."""
    rows: dict[str, Indices]
    """The rows of its share on which each of those devices trains."""
    scoring: Dataset
    is_test_data: bool

    def training(self, device: str) -> Dataset:
        """Return the samples on which a device trains."""
        return self.shares[device].take(self.rows[device])


def divide_samples(bundle: Bundle, devices: Sequence[EmulatedDevice], test: Dataset | None) -> Samples:
    """Find what each device trains on. Without test data, scores are on all that the devices hold out."""
    holdout = bundle.job.data.holdout
    if holdout is None:
        holdout = HOLDOUT if test is None else 0.0
    rows = {}
    held_out = []
    for device in devices:
        trained, held = _sound_rows(bundle, device, holdout)
        held_out.append(device.data.take(held))
        if len(trained):
            rows[device.id] = trained
    scoring = Dataset.join(held_out) if test is None else test
    if test is None and not len(scoring):
        raise UsageError(
            "baselines need samples to be scored on, and the devices hold none out; "
            'add test = "FILE" under [data], or raise data.holdout'
        )
    shares = {device.id: device.data for device in devices if device.id in rows}
    return Samples(shares, rows, scoring, is_test_data=test is not None)


def _sound_rows(bundle: Bundle, device: EmulatedDevice, holdout: float) -> tuple[Indices, Indices]:
    """Return the rows that a device trains on and those that it holds out, without any that have a glitch."""
    schema = bundle.card.data
    trained, held = split_rows(device.data, holdout, device.id)
    if not bundle.job.limits.screen or schema.has_tokens or not len(device.data):
        return trained, held
    has_glitch = glitched(device.data, schema, schema.usual.limit if schema.usual else 0.0)
    return trained[~has_glitch[trained]], held[~has_glitch[held]]
