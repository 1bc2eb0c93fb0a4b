"""What a run was made from. A run is reused, resumed or averaged with another only as far as this allows."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from tierfed.boards import Board
from tierfed.bundle import Bundle
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.util.atomic_write import write_atomically
from tierfed.util.record import Record
from tierfed_broker.admin.client import read_status
from tierfed_broker.gateway.backups import BUNDLE
from tierfed_broker.state.database import DATABASE
from tierfed_emulator.runs.exports import Exported, bundle_digest
from tierfed_emulator.runs.inputs import POLICY, export_inputs, fleet_inputs

FORMAT = 1
ORIGIN = "emulation.json"
_MODEL = "the model"


class _Format(Record, frozen=True):
    """The one field of an origin that every version can read."""

    format: int


class Origin(Record, frozen=True, kw_only=True):
    """The record of all that went into a run, which is kept in its folder."""

    format: int = FORMAT
    run: str
    """The run's name, which is a digest of its settings."""
    tierfed: str
    """The version that began the run."""
    inputs: dict[str, str]
    """A digest of each thing beside the settings that decides the result. None of them depends on the seed."""
    bundle: str
    policy_failed: bool = False
    """The user's policy stopped the run with an error, so the run may go on under a mended one."""

    @property
    def name(self) -> str:
        """A digest of the whole origin. Two runs with the same name have the same result."""
        return digest(self.encode())

    def save(self, folder: Path) -> None:
        write_atomically(folder / ORIGIN, self.encode())

    def changes(self, earlier: "Origin") -> list[str]:
        """Name what has changed since a run began, and so keeps it from being resumed."""
        changed = [name for name in earlier.inputs | self.inputs if earlier.inputs.get(name) != self.inputs.get(name)]
        if earlier.policy_failed and POLICY in changed:
            changed.remove(POLICY)
        if not changed and earlier.bundle != self.bundle:
            return [_MODEL]
        return changed

    def resumed_as(self, later: "Origin") -> "Origin":
        """Give the origin that this run has once it is resumed.

        A run that goes on under a mended policy is a run of neither policy, and must match no other.
        """
        inputs = dict(self.inputs)
        if inputs.get(POLICY) != later.inputs.get(POLICY):
            inputs[POLICY] += f", then {later.inputs[POLICY]}"
        return replace(self, inputs=inputs, policy_failed=False)


def run_name(job: Job) -> str:
    return digest(job.model_dump_json().encode())[:8]


def inputs_of(job: Job, boards: Mapping[str, Board], transport: str) -> dict[str, str]:
    """Digest all that decides a run's result, apart from its settings and its model."""
    return export_inputs(job) | fleet_inputs(job, boards) | {"the transport": transport}


def origin_of(job: Job, inputs: dict[str, str], exported: Exported) -> Origin:
    return Origin(
        run=run_name(job),
        tierfed=version("tierfed"),
        inputs=inputs | {_MODEL: exported.model},
        bundle=bundle_digest(exported.bundle),
    )


def read_origin(folder: Path) -> Origin | None:
    """Read the origin of the run in that folder. A broker's run has none, nor has one from the first release."""
    path = folder / ORIGIN
    if not (path.is_file() and (folder / DATABASE).is_file()):
        return None
    try:
        if _Format.decode(path.read_bytes()).format > FORMAT:
            raise UsageError(f"{folder} was emulated by a newer tierfed; upgrade this one")
        origin = Origin.decode(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}); remove the folder, and emulate the job again") from error
    return origin if origin.run == read_status(folder).run else None


def stored_bundle(folder: Path) -> Bundle:
    return Bundle.load(folder / BUNDLE)
