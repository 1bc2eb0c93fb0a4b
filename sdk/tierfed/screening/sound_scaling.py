"""Inferring a job's scaling, and what its inputs usually look like, from the sound part of its data alone."""

import logging
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from tierfed.data.dataset import Dataset
from tierfed.data.scaling import Moments
from tierfed.schema import Schema
from tierfed.screening.findings import examine_each, is_odd, usual_of
from tierfed.screening.glitches import glitched
from tierfed.screening.survey import Readings, Survey

MOST_WARNINGS = 5
log = logging.getLogger(__name__)


def with_sound_scaling(
    schema: Schema, files: Iterable[tuple[str, Dataset]], scale_inputs: bool, scale_targets: bool
) -> Schema:
    """Complete a schema from named files. Samples with a glitch are left out, and so are owners that look wrong."""
    owners = dict(pair for name, data in files if len(data) for pair in _by_owner(name, data, schema))
    if not owners:
        return schema
    typical = _typical_scaling(schema, owners.values())
    findings = examine_each(_surveys(owners, typical), None, typical)
    causes = [f"{name}: {finding.cause}" for name, finding in findings.items() if finding]
    sound = {name: readings for name, readings in owners.items() if not is_odd(findings.get(name))}

    if scale_inputs:
        mean, std = _pooled([readings.inputs for readings in sound.values()]).scaling()
        schema = replace(schema, mean=mean, std=std)
    if scale_targets:
        mean, std = _pooled([readings.targets for readings in sound.values()]).scaling()
        schema = replace(schema, target_mean=mean, target_std=std)
    if schema.task == "multi-label":
        shares, _ = _pooled([readings.targets for readings in sound.values()]).scaling()
        schema = replace(schema, positive_shares=shares)
    if causes and (scale_inputs or scale_targets):
        log.warning("The scaling ignores data that looks wrong. %s", ". ".join(causes[:MOST_WARNINGS]))
    surveys = _surveys({name: readings.without_glitches() for name, readings in sound.items()}, schema)
    return replace(schema, usual=usual_of(list(surveys.values())) if surveys else None)


def _by_owner(file: str, data: Dataset, schema: Schema) -> Iterator[tuple[str, Readings]]:
    """Yield the name and readings of each device in a file, or of the whole file if it names no owners."""
    left_out = glitched(data, schema)
    if data.owners is None:
        yield file, Readings.of(data, schema, left_out)
        return
    order = np.argsort(data.owners, kind="stable")
    names, starts = np.unique(data.owners[order], return_index=True)
    for name, rows in zip(names, np.split(order, starts[1:]), strict=True):
        yield f"{file}, device {name}", Readings.of(data.take(rows), schema, left_out[rows])


def _typical_scaling(schema: Schema, owners: Iterable[Readings]) -> Schema:
    """Scale by the median owner, so that a faulty one stands out in every channel."""
    means, stds = np.median([readings.inputs.scaling() for readings in owners], axis=0).tolist()
    return replace(schema, mean=tuple(means), std=tuple(stds))


def _surveys(owners: Mapping[str, Readings], schema: Schema) -> dict[str, Survey]:
    surveys = {name: readings.survey(schema) for name, readings in owners.items()}
    return {name: survey for name, survey in surveys.items() if survey}


def _pooled(parts: list[Moments]) -> Moments:
    total = Moments(len(parts[0].counts))
    for part in parts:
        total.include(part)
    return total
