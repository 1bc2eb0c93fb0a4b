"""Settling at export what every device must agree on: columns, classes and scaling."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tierfed.data import media
from tierfed.data.csv.settling import with_columns, with_file_windows
from tierfed.data.dataset import Dataset
from tierfed.data.declared_schema import check_channels, stated_schema
from tierfed.data.labels import Labels, check_normal, infer_labels, label_numbers, present, sorted_names
from tierfed.data.reading import Part, in_parts, read_part
from tierfed.data.samples import Samples
from tierfed.data.sources import DataFile, data_files, is_media, is_table, is_text, reading
from tierfed.data.tokens import characters_in, read_text
from tierfed.data.wording import quote
from tierfed.errors import UsageError
from tierfed.schema import Schema

if TYPE_CHECKING:  # Devices import this package, and never load a job file.
    from tierfed.job import Job

MOST_CHANNELS = 4
"""An axis of clips or images that is longer than this is not that of their channels."""
log = logging.getLogger(__name__)


def infer_schema(job: "Job") -> Schema:
    """Return the schema that the job states, completed from its data where this machine has any."""
    schema = stated_schema(job)
    named = dict.fromkeys(job.locate(path) for path in (job.data.train, job.data.test) if path is not None)
    found = {path: data_files(path, schema) for path in named if _exists(path)}
    source = next(iter(found.values()), [])
    paths = [file.path for files in found.values() for file in files]
    if schema.has_tokens:
        schema = _with_vocabulary(schema, [file.path for file in source])
    tables = [path for path in paths if is_table(path, schema)]
    schema = _with_media(schema, list(filter(is_media, paths)))
    if schema.label_from and not schema.window:
        schema = with_file_windows(schema, tables)
    check_channels(schema)
    schema = with_columns(schema, tables)
    schema = _with_categories(schema, source)
    if found:
        parts = list(dict.fromkeys(part for files in found.values() for part in in_parts(files)))
        schema = _with_contents(schema, job, parts, set(in_parts(source)), " and ".join(map(str, found)))
    _warn(schema, [path for path in named if path not in found], list(found))
    return schema


def _exists(path: Path) -> bool:
    with reading(path):
        return path.exists()


def _with_vocabulary(schema: Schema, source: list[Path]) -> Schema:
    """Complete the schema with the characters of the source's text, and the number of tokens that they need."""
    characters = schema.characters
    if characters is None:
        found: set[str] = set()
        texts = [file for file in source if is_text(file, schema)]
        for file in texts:
            with reading(file):
                found |= characters_in(read_text(file, schema.encoding))
        characters = "".join(sorted(found)) or None
        if texts and not found:
            raise UsageError(f'{texts[0]} has no text; fill it, or add characters = "..." under [data]')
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


def _with_media(schema: Schema, files: list[Path]) -> Schema:
    """Complete the schema with the sample rate of clips, and with where the channels of clips or images lie."""
    if not files:
        return schema
    rate = media.usual_rate(files)
    first = schema.input[0]
    last = schema.input[-1]
    has_channel_axis = len(schema.input) > (1 if rate else 2)
    return replace(
        schema,
        label_from=schema.label_from or "folder",
        rate=(schema.rate or rate) if rate else None,
        has_channel_axis=has_channel_axis,
        channels_last=has_channel_axis and last <= MOST_CHANNELS < first,
    )


def _with_categories(schema: Schema, source: list[DataFile]) -> Schema:
    """Complete the schema with the words of each column of categories whose words the job does not list."""
    found = {column: Counter[str]() for column, words in schema.categories.items() if not words}
    if not found:
        return schema
    for file in source:
        for column, counts in read_part((file,), schema).words.items():
            if column in found:
                found[column] += present(counts, schema)
    for column, counts in found.items():
        if not counts:
            raise UsageError(f"the training data shows no word of {quote(column)}; list them in data.categories")
    return replace(schema, categories=schema.categories | {name: sorted_names(words) for name, words in found.items()})


def _with_contents(schema: Schema, job: "Job", parts: list[Part], source: set[Part], place: str) -> Schema:
    """Complete the schema with labels and scaling.

    Labels come from all files, and scaling only from the source, to keep the test data out of it.
    """
    from tierfed.screening.sound_scaling import with_sound_scaling  # Screening itself imports this package.

    read = lru_cache(2)(partial(read_part, schema=schema))
    schema = _with_labels(schema, map(read, parts), place)
    if schema.has_tokens:
        return schema
    counts = Counter[str]()
    remarks: list[str] = []

    def by_owner() -> Iterator[tuple[str, Dataset]]:
        for name, own in _by_owner([part for part in parts if part in source], place).items():
            data = Dataset.join(read(part).numbered(schema) for part in own)
            counts.update(labelled=len(data), unlabelled=data.count_unlabelled())
            remarks.extend(remark.text for remark in data.remarks)
            yield name, data.thinned()

    is_raw = any(part[0].path.suffix.lower() != ".npz" for part in source)
    scaled = with_sound_scaling(
        schema,
        by_owner(),
        scale_inputs=job.data.mean is None and (is_raw or schema.task == "autoencoder"),
        scale_targets=schema.task == "regression" and job.data.target_mean is None,
    )
    if schema.window and remarks and not counts.total():
        raise UsageError(f"{remarks[-1]} Lower window under [data], or check the times")
    _check_unlabelled(counts, schema, job, place)
    return scaled


def _check_unlabelled(counts: Counter[str], schema: Schema, job: "Job", place: str) -> None:
    """Say how many samples have no label. If none has one, the job itself must say what the labels are like."""
    if counts["unlabelled"] and not (counts["labelled"] or schema.labels or job.data.target_mean):
        raise UsageError(
            f"{place}: none of the {counts.total():,} samples to train on has a label; label some of them, or to find "
            'anomalies without labels, set task = "autoencoder" under [model]'
        )
    if counts["unlabelled"]:
        what = "target" if schema.task == "regression" else "label"
        have = "has" if counts["unlabelled"] == 1 else "have"
        log.warning(
            f"Of {counts.total():,} samples, {counts['unlabelled']:,} {have} no {what}, and will not be trained on."
        )


def _by_owner(parts: list[Part], place: str) -> dict[str, list[Part]]:
    """Group the parts by their owner, under a name for messages. Files that each hold one class are judged together."""
    groups: dict[str | None, list[Part]] = {}
    for part in parts:
        groups.setdefault(part[0].owner if len(part) == 1 else None, []).append(part)
    names = {}
    for owner, own in groups.items():
        first = own[0][0].path
        is_one_file = len(own) == len(own[0]) == 1 and owner in (None, first.stem)
        names[first.name if is_one_file else owner or place] = own
    return names


def _with_labels(schema: Schema, parts: Iterable[Samples], place: str) -> Schema:
    """Complete the schema with the classes' names, or check the labels against those that the job gives."""
    spellings: Counter[str] = Counter()
    for samples in parts:
        if isinstance(samples.y, Labels) and schema.labels:
            label_numbers(samples.y, schema)
        elif isinstance(samples.y, Labels):
            spellings += samples.y.counts()
    if not schema.needs_labels:
        check_normal(spellings, schema, place)
    elif spellings := present(spellings, schema):
        return replace(schema, labels=infer_labels(spellings, schema.outputs, place))
    return schema


def _warn(schema: Schema, absent: list[Path], found: list[Path]) -> None:
    notes = []
    if absent:
        source = found[0] if found else "the job file"
        notes.append(
            f"Cannot find {' or '.join(map(str, absent))}, so columns, labels and scaling come from {source} alone."
        )
    if schema.task == "multi-label" and not found:
        notes.append("With no data.train or data.test here, export cannot tell which labels are rare and favour them.")
    if schema.label and not schema.columns:
        notes.append("Devices cannot read a table until you add columns = [...] under [data].")
    if notes:
        log.warning(" ".join(notes))
