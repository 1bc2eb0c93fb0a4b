"""Exporting a model once for many runs, and again as soon as anything that goes into its bundle has changed."""

from typing import NamedTuple

import safetensors.numpy

from tierfed.bundle import Bundle
from tierfed.digests import digest
from tierfed.job import Job
from tierfed.job.given import Given
from tierfed.schema import Schema
from tierfed.util.lazy import collector_paused, needs_extra
from tierfed_emulator.runs.inputs import export_inputs
from tierfed_export.cache.exports import bundle_of, export_keys
from tierfed_export.cache.results import kept_results


class Exported(NamedTuple):
    """An exported bundle, with a digest of the model from which it was made."""

    bundle: Bundle
    model: str
    """A digest that is the same for two bundles only if they differ in nothing but their seed."""


Exports = dict[str, Exported]


def export_once(job: Job, schema: Schema, exports: Exports) -> Exported:
    """Take the job's bundle from `exports` if it is there and still current, and otherwise export it into there."""
    key = _key(job)
    if key not in exports or exports[key].model != _model_digest(job, schema):
        exports[key] = Exported(bundle_of(job, schema, extra="emulator"), _model_digest(job, schema))
    return exports[key]


def bundle_digest(bundle: Bundle) -> str:
    """Digest all that a bundle holds, apart from its job. The card names each graph by its digest."""
    source = repr(sorted(bundle.source.items())).encode()
    return digest(bundle.card.encode() + safetensors.numpy.save(dict(bundle.weights)) + source)


def _model_digest(job: Job, schema: Schema) -> str:
    """Digest the job's model, unless the running command keeps results and has a current digest."""
    results = kept_results()
    key = ("model", export_keys(job.model_copy(update={"seed": 0})), schema.encode())
    if results and (found := results.find(key, str)):
        return found.result
    with needs_extra("emulator"), collector_paused():
        from tierfed_emulator.runs.model_digest import model_digest

    return results.make(key, lambda _: model_digest(job, schema), print)[0] if results else model_digest(job, schema)


def _key(job: Job) -> str:
    """Describe all that export depends on, apart from the model's code."""
    models = [job.model, *(group.model for group in job.groups.values())]
    given = [id(code.value) for model in models for code in (model.build, model.loss) if isinstance(code, Given)]
    return repr((job.folder.resolve(), export_keys(job), given, export_inputs(job)))
