"""Training one baseline: the real gateway and agent, as a fleet of one device, in a folder that is thrown away."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tierfed.boards import BOARDS
from tierfed.bundle import Bundle
from tierfed.data import Dataset
from tierfed.errors import RunError
from tierfed.job import Job
from tierfed.job.tables.emulation import FleetTable
from tierfed_broker.coordinator.options import Options
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.state.gateway_state import TierModel
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.physics.hardware import Condition, EmulatedHardware
from tierfed_emulator.physics.sunshine import sunshine_of
from tierfed_emulator.runs.checkpoint import Checkpoints
from tierfed_emulator.transports.virtual import VirtualNetwork

BOARD = "server"
"""A baseline runs on this board, on mains, so that only its data and its tier limit it."""


def train_by_itself(bundle: Bundle, job: Job, name: str, tier: str, data: Dataset) -> TierModel:
    """Run a baseline's job on one device of that name, and return its tier's model. Raise `RunError` if it fails."""
    entry = FleetTable(board=BOARD, tier=tier)
    condition = Condition(charge=None, temperature=entry.ambient, ambient=entry.ambient, slowdown=1.0)
    hardware = EmulatedHardware(BOARDS[BOARD], entry, 0.0, sunshine_of(job), condition)
    devices = [EmulatedDevice(name, hardware, 0.0, data, job.seed)]
    options = Options(wait_for=1, timeout=job.round.deadline, clock=lambda now: now, run="baseline")
    with TemporaryDirectory(prefix="tierfed-baseline-") as scratch:
        folder = Path(scratch)
        checkpoints = Checkpoints(folder, devices)  # With these, the gateway does not save every round.
        with closing(Gateway(replace(bundle, job=job), folder, options, checkpoints=checkpoints)) as gateway:
            network = VirtualNetwork(gateway, devices)
            while not gateway.coordinator.ended:
                network.step()
            record = gateway.record
            if record.phase != "done" or tier not in gateway.state.usable:
                raise RunError(record.note or "it ended with no model")
            return gateway.state.usable[tier]
