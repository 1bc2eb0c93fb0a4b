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

_EXPORTED_KEYS = {"seed", "metric", "model", "tiers", "data", "slicing", "personal", "groups", "split"}


class Exported(NamedTuple):
    """An exported bundle, with a digest of the model from which it was made."""

    bundle: Bundle
    model: str
    """A digest that is the same for two bundles only if they differ in nothing but their seed."""


Exports = dict[str, Exported]


def export_once(job: Job, schema: Schema, exports: Exports) -> Exported:
    """Take the job's bundle from `exports` if it is there and still current, and otherwise export it into there."""
    with needs_extra("emulator"), collector_paused():
        from tierfed_emulator.runs.model_digest import model_digest
        from tierfed_export.exporter import export

    key = _key(job)
    if key not in exports or exports[key].model != model_digest(job, schema):
        exports[key] = Exported(export(job, schema=schema), model_digest(job, schema))
    return exports[key]


def bundle_digest(bundle: Bundle) -> str:
    """Digest all that a bundle holds, apart from its job. The card names each graph by its digest."""
    source = repr(sorted(bundle.source.items())).encode()
    return digest(bundle.card.encode() + safetensors.numpy.save(bundle.weights) + source)


def _key(job: Job) -> str:
    """Describe all that export depends on, apart from the model's code."""
    keys = job.model_dump_json(include=_EXPORTED_KEYS)
    batch = job.train.batch if job.split.wanted else None  # It decides where a model is split.
    has_noise = bool(job.privacy.epsilon)  # Export refuses some models under noise.
    models = [job.model, *(group.model for group in job.groups.values())]
    given = [id(code.value) for model in models for code in (model.build, model.loss) if isinstance(code, Given)]
    return repr((job.folder.resolve(), keys, given, batch, has_noise, export_inputs(job)))
