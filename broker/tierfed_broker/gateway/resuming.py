"""Which bundle and settings a gateway goes on with, when it starts on a folder that holds a run."""

from collections.abc import Sequence
from pathlib import Path

from tierfed.bundle import Bundle
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.job.loader import latest
from tierfed_broker.gateway.backups import BUNDLE
from tierfed_broker.gateway.job_changes import carry_over, new_in_command, record_changes, settings_between
from tierfed_broker.gateway.kept_inputs import keeping_inputs
from tierfed_broker.state.gateway_state import first_state
from tierfed_broker.state.records import RunRecord
from tierfed_broker.status.settings import Change


def model_of(bundle: Bundle) -> str:
    """Return the digest that `RunRecord.bundle` holds. Bundles that share it can go on with one another's runs."""
    return first_state(bundle.job, bundle.card, bundle.weights, run="").record.bundle


def remember_command(record: RunRecord, given: Bundle | None, settings: Sequence[str]) -> None:
    """Note what the broker was started with, so that its next start can tell what is new."""
    if given:
        record.launched = _fingerprint(given.without_settings())
        record.settings.at_start = latest((*given.settings, *settings))
    elif settings:
        record.settings.at_start = latest(settings)


def resume(
    folder: Path, record: RunRecord, given: Bundle | None, settings: Sequence[str]
) -> tuple[Bundle, list[Change]]:
    """Return the bundle to go on with, and the changes to its job.

    Only what differs from the broker's last command changes. All else stays as that, or an order, has left it.
    """
    if given is None:
        stored = Bundle.load(folder / BUNDLE)
        new = new_in_command(settings, record.settings.at_start or ())
        bundle = carry_over(stored, stored.settings, new) if new else stored
        changes = record_changes(record, stored.job, bundle.job, "a restart")
    else:
        bundle, changes = _resume_with(folder, record, given, (*given.settings, *settings))
    remember_command(record, given, settings)
    return bundle, changes


def _resume_with(
    folder: Path, record: RunRecord, given: Bundle, settings: Sequence[str]
) -> tuple[Bundle, list[Change]]:
    """Resume under a command that names a bundle."""
    exported = given.without_settings()
    is_same_model = record.is_of(model_of(given))
    is_same_bundle = record.launched == _fingerprint(exported)
    last_time = record.settings.at_start
    is_format_1 = last_time is None
    if is_format_1 and record.launched == _fingerprint(exported.with_settings(settings)):
        is_same_bundle = True  # In format 1, the fingerprint covers the command's settings too.
        last_time = tuple(settings)
    keeps_stored = is_same_bundle and record.switched  # The same command must not undo a switch made since.
    if not (keeps_stored or is_same_model):
        raise UsageError(
            f"{folder} holds a run of another model, seed or data layout. Leave the bundle out to resume "
            f"that, change over with `tierfed control {folder} switch BUNDLE`, or use a new state folder"
        )
    new = new_in_command(settings, last_time or ())
    try:
        stored = Bundle.load(folder / BUNDLE)
    except UsageError:
        if keeps_stored or model_of(given) != record.bundle:
            raise
        return carry_over(exported, record.settings.in_force, new), []  # This replaces the damaged copy.
    kept = stored.settings
    if is_format_1:
        if not record.switched:
            new = list(settings)
        elif is_same_model:  # Format 1 has no list of the settings that orders gave.
            kept = (*settings_between(exported.job, stored.job), *kept)
    bundle = carry_over(stored if keeps_stored else keeping_inputs(exported, stored), kept, new)
    record.switched = keeps_stored
    return bundle, record_changes(record, stored.job, bundle.job, "a restart")


def _fingerprint(bundle: Bundle) -> str:
    """Return a digest of a bundle's model and job, by which a restart knows that it was given the same one."""
    return digest(f"{model_of(bundle)}{bundle.job.model_dump_json(exclude_defaults=True)}".encode())
