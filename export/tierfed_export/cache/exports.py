"""Exporting a job, unless the running command keeps results and has a current one."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy

from tierfed.bundle import Bundle
from tierfed.card import Card
from tierfed.cli import exit_quickly
from tierfed.data import infer_schema
from tierfed.job import Job
from tierfed.job.trained import starting_trained
from tierfed.schema import Schema
from tierfed.util.lazy import collector_paused, needs_extra
from tierfed_export.cache.results import kept_results
from tierfed_export.progress import Progress

_KEYS = {"seed", "metric", "model", "tiers", "data", "slicing", "personal", "groups", "split"}
_UNREAD: dict[str, Any] = {"data": {"split", "holdout"}, "slicing": {"finish", "finish_lr"}}
"""The keys within those tables that export does not read."""
log = logging.getLogger(__name__)


class _Kept(msgspec.Struct):
    """A bundle without its job, and what export settled in that job."""

    card: Card
    weights: bytes
    graphs: dict[str, bytes]
    source: dict[str, bytes]
    tiers: dict[str, float]
    trained: tuple[bool, str | None] | None
    """For weights that export found to be trained, whether there is a Scaler, and the samples that it learnt from."""

    @classmethod
    def of(cls, bundle: Bundle, job: Job) -> "_Kept":
        settled = bundle.job
        samples = str(settled.data.distil) if settled.data.distil else None
        is_settled = (settled.model, settled.data) != (job.model, job.data)
        trained = (settled.model.scaler, samples) if is_settled else None
        weights = safetensors.numpy.save(dict(bundle.weights))
        return cls(bundle.card, weights, bundle.graphs, bundle.source, settled.tiers, trained)

    def bundle_for(self, job: Job) -> Bundle:
        if self.tiers != job.tiers:
            job = job.model_copy(update={"tiers": self.tiers})
        if self.trained:
            scaler, samples = self.trained
            job = starting_trained(job, scaler, Path(samples) if samples else None)
        return Bundle(job, self.card, safetensors.numpy.load(self.weights), self.graphs, self.source)


def export_keys(job: Job) -> str:
    """Describe all that export reads of a job."""
    batch = job.train.batch if job.split.wanted else None  # It decides where a model is split.
    has_noise = bool(job.privacy.epsilon)  # Export refuses some models under noise.
    keys = job.model_dump(include=_KEYS, exclude=_UNREAD)
    return repr((job.folder, keys, job.asks_for_tiers, batch, has_noise, job.compress.weight_bits))


def schema_of(job: Job) -> Schema:
    """Infer a job's schema, which reads all its data."""
    results = kept_results()
    if not results:
        return infer_schema(job)
    key = ("schema", job.folder, job.model_dump(include={"model", "data"}, exclude=_UNREAD))
    if found := results.find(key, Schema):
        return found.repeat(log.info)
    return results.make(key, lambda _: infer_schema(job), log.info, runs_users_code=False)[0]


def bundle_of(job: Job, schema: Schema, progress: Progress = lambda _: None, extra: str = "export") -> Bundle:
    """Make a job's bundle, as `export` does. If torch is missing, the message names this `extra`."""
    results = kept_results()
    if not results:
        return _exporter(extra)(job, schema=schema, progress=progress)
    key = ("bundle", export_keys(job), schema.encode())
    if found := results.find(key, _Kept):
        results.tell("Nothing that export reads has changed, so its last result is used. --no-cache exports afresh.")
        return found.repeat(progress).bundle_for(job)
    export = _exporter(extra)
    exit_quickly()  # This is a command, and none of the model's code has run.
    kept, doubt = results.make(key, lambda say: _Kept.of(export(job, schema=schema, progress=say), job), progress)
    if doubt:
        results.tell(f"This export is not kept for next time, since {doubt}.")
    return kept.bundle_for(job)


def _exporter(extra: str) -> Callable[..., Bundle]:
    with needs_extra(extra), collector_paused():
        from tierfed_export.exporter import export

    return export
