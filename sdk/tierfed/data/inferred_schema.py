"""Settling at export what every device must agree on: columns, classes and scaling."""

import logging
from collections import Counter
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tierfed.data.csv.columns import find_header, label_columns, other_columns
from tierfed.data.declared_schema import stated_schema
from tierfed.data.labels import Labels, check_normal, check_present, infer_labels, number_labels
from tierfed.data.reading import read_file
from tierfed.data.sources import data_files, is_csv, is_text, reading
from tierfed.data.tokens import characters_in, read_text
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.screening.sound_scaling import with_sound_scaling

if TYPE_CHECKING:  # Devices import this package, and never load a job file.
    from tierfed.job import Job

log = logging.getLogger(__name__)


def infer_schema(job: "Job") -> Schema:
    """Return the schema that the job states, completed from its data where this machine has any."""
    schema = stated_schema(job)
    named = dict.fromkeys(job.locate(path) for path in (job.data.train, job.data.test) if path is not None)
    present = {path: data_files(path, schema) for path in named if _exists(path)}
    source = next(iter(present.values()), [])
    if schema.has_tokens:
        schema = _with_vocabulary(schema, source)
    if present:
        files = list(dict.fromkeys(file for files in present.values() for file in files))
        schema = _with_columns(schema, files)
        schema = _with_contents(schema, job, files, set(source), " and ".join(map(str, present)))
    _warn(schema, [path for path in named if path not in present], list(present))
    return schema


def _exists(path: Path) -> bool:
    with reading(path):
        return path.exists()


def _with_vocabulary(schema: Schema, source: list[Path]) -> Schema:
    """Complete the schema with the characters of the source's text, and the number of tokens that they need."""
    characters = schema.characters
    if characters is None:
        found: set[str] = set()
        for file in filter(is_text, source):
            with reading(file):
                found |= characters_in(read_text(file))
        characters = "".join(sorted(found)) or None
        text = next(filter(is_text, source), None)
        if text and not found:
            raise UsageError(f'{text} has no text; fill it, or add characters = "..." under [data]')
    if characters is None:
        if not schema.outputs:
            raise UsageError(
                'add vocabulary = <number> under [model]; or, for plain text, a .txt as train or characters = "..." '
                "under [data]"
            )
        return schema
    needed = len(characters) + 1  # One token stands for every other character.
    if schema.task == "masked-token":
        needed += 1
    if 0 < schema.outputs < needed:
        raise UsageError(
            f"vocabulary = {schema.outputs} is too small: {len(characters)} characters need {needed} tokens; remove "
            "that key, or list fewer characters under [data]"
        )
    return replace(schema, characters=characters, outputs=schema.outputs or needed)


def _with_columns(schema: Schema, files: list[Path]) -> Schema:
    """Complete the schema with the label and input columns of the first CSV."""
    first = next(filter(is_csv, files), None)
    if first is None:
        return schema
    with reading(first):
        sheet = find_header(first, schema)
    label = label_columns(sheet, schema)
    columns = schema.columns or other_columns(sheet, label, schema)
    return replace(schema, label=schema.label or label or None, columns=columns)


def _with_contents(schema: Schema, job: "Job", files: list[Path], source: set[Path], place: str) -> Schema:
    """Complete the schema with labels and scaling.

    Labels come from all files, and scaling only from the source, to keep the test data out of it.
    """
    read = lru_cache(2)(partial(read_file, schema=schema))
    spellings: Counter[str] = Counter()
    for file in files:
        samples = read(file)
        if not isinstance(samples.y, Labels):
            continue
        if schema.labels:
            number_labels(samples.y, schema)
            continue
        if schema.needs_labels:
            check_present(samples.y, schema)
        spellings += samples.y.counts()
    if not schema.needs_labels:
        check_normal(spellings, schema, place)
    elif spellings:
        schema = replace(schema, labels=infer_labels(spellings, schema.outputs, place))
    if schema.has_tokens:
        return schema
    return with_sound_scaling(
        schema,
        ((file.name, read(file).numbered(schema)) for file in files if file in source),
        scale_inputs=job.data.mean is None and (any(map(is_csv, source)) or schema.task == "autoencoder"),
        scale_targets=schema.task == "regression" and job.data.target_mean is None,
    )


def _warn(schema: Schema, absent: list[Path], present: list[Path]) -> None:
    notes = []
    if absent:
        source = present[0] if present else "the job file"
        notes.append(
            f"Cannot find {' or '.join(map(str, absent))}, so columns, labels and scaling come from {source} alone."
        )
    if schema.label and not schema.columns:
        notes.append("Devices cannot read a CSV until you add columns = [...] under [data].")
    if notes:
        log.warning(" ".join(notes))
