"""All that a user's own scheduling policy is told. These are copies, so a policy cannot disturb the gateway."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class EligibleDevice:
    """A device that may train now, with the task that it would get."""

    id: str
    tier: str
    samples: int
    seconds: float | None
    """What the task should take, transfers included. None until the device's speed is known."""
    joules: float | None
    """The energy that the task should cost. None for a device with no profile."""
    battery: float | None
    """The device's charge, from 0 to 1, if it reports one."""
    free_energy: float
    """The share of the task that mains, a charger or spare sunshine would cover."""
    temperature: float | None
    loss: float | None
    """The device's last training loss. None before its first update."""
    chosen: int
    """How often the device has been chosen, not counting fine-tuning rounds."""
    last_chosen: int
    """The last round in which the device was chosen, or 0."""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The input of a user's policy, which returns the devices that it wants, best first."""

    devices: tuple[EligibleDevice, ...]
    """The eligible devices, in the order of their ids. There is at least one."""
    places: int
    """How many devices will be taken from the top."""
    round: int
    """The round's number, counted from 1. Fine-tuning rounds all have the number after the job's last."""
    hour: float
    """The gateway's time of day, from 0 to 24."""
    rng: np.random.Generator
    """A generator seeded from the job's seed and the round, so that a run can be repeated."""
