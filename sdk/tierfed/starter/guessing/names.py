"""Finding classes in the names of files and folders."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tierfed.data.sources import DataFile, data_files
from tierfed.data.wording import fold
from tierfed.schema import Schema
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.parts import Parts
from tierfed.starter.guessing.tasks import ANY_SCHEMA, class_names

MOST_CLASSES = 100
BY_FOLDER = replace(ANY_SCHEMA, label_from="folder")

_TAKE = re.compile(r"(?<=[^\W\d_])[._ -]*\d[\d._ -]*$")
"""The number or date that ends a name such as `walk_01`."""
_LEADING_CLASS = re.compile(r"(\d\d?)[_ -]")


def by_file(parts: Parts) -> Schema | None:
    """Return a schema that takes each file's class from its name, if the names look like that.

    It lists the classes if the names hold more than those.
    """
    schema = replace(ANY_SCHEMA, label_from="file")
    names = [file.label for path in parts.paths() for file in data_files(path, schema) if file.label]
    numbers = [found[1] for name in names if (found := _LEADING_CLASS.match(name))]
    if len(numbers) == len(names) >= 3 * len(set(numbers)) > 3:  # as in 7_jackson_32
        return replace(schema, labels=tuple(class_names(numbers)))
    classes = class_names(_TAKE.sub("", name) for name in names)
    if not differ_in_words(classes) or len(classes) > MOST_CLASSES:
        return None
    schema = replace(schema, labels=None if classes == class_names(names) else tuple(classes))
    return schema if len(class_names(count_classes(parts.train, schema))) > 1 else None


def by_folder_or_file(parts: Parts) -> Schema | None:
    """Return a schema that takes the classes from whichever names look like them, if any do."""
    if not parts.train.is_dir():
        return None
    named_files = by_file(parts)
    if named_files and _recur(data_files(parts.train, named_files)):
        return named_files
    folders = class_names(count_classes(parts.train, BY_FOLDER))
    are_numbers = len(folders) > 1 and all(name.isdecimal() and len(name) <= 2 for name in folders)
    return BY_FOLDER if differ_in_words(folders) or are_numbers else named_files


def differ_in_words(names: Sequence[str]) -> bool:
    """Say whether names differ by more than the numbers that tell devices and days apart."""
    return len({re.sub(r"[\d\W_]+", "", fold(name)) for name in names}) > 1


def count_classes(path: Path | None, schema: Schema) -> Counter[str]:
    """Count the files of each class."""
    return Counter(file.label or "" for file in (data_files(path, schema) if path else ()))


def write_naming(draft: Draft, schema: Schema) -> None:
    assert schema.label_from
    draft.guess("data.label_from", schema.label_from, f"each {schema.label_from} is named for its class")
    if schema.labels:
        draft.set("data.labels", schema.labels, "each file's name starts with one of these")


def _recur(files: Sequence[DataFile]) -> bool:
    """Say whether the files of one class lie in several folders, which must then be those of devices."""
    return len({(file.label, file.path.parent) for file in files}) > len({file.label for file in files})
