"""Settling at export what a job leaves open about its tables: their label, time, inputs and columns of words."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

from msgspec.structs import replace

from tierfed.data.csv.columns import find_header, label_columns, other_columns, positions, rows_in_a_sample
from tierfed.data.csv.dialect import Sheet
from tierfed.data.csv.kinds import Column, describe_columns, time_column
from tierfed.data.declared_schema import with_window
from tierfed.data.sources import reading
from tierfed.data.wording import fold, listing, quote
from tierfed.errors import UsageError
from tierfed.schema import OWNER, Schema

SAMPLED_FILES = 20


def with_columns(schema: Schema, files: Sequence[Path]) -> Schema:
    """Complete the schema from the first of the tables that has labels."""
    if not files:
        return _with_known_categories(schema, ())
    sheets = [_opened(path, schema) for path in files[:SAMPLED_FILES]]
    labelled = (sheet for sheet in sheets if _has_labels(sheet, schema) or not schema.needs_labels)
    sheet = next(labelled, sheets[0])
    if schema.owner != OWNER:  # A device's own file may do without the column, but a misspelt key must show.
        positions(sheet, [schema.owner])
    label = label_columns(sheet, schema)
    columns = schema.columns or other_columns(sheet, label, schema)
    schema = replace(schema, label=schema.label or label or None, columns=columns)
    described = describe_columns(sheet, schema.missing)
    if schema.window and not schema.time:
        used = set(map(fold, (*label, *columns)))
        schema = replace(schema, time=time_column([column for column in described if fold(column.name) not in used]))
    inputs = [described[place] for place in positions(sheet, columns)]
    return _with_known_categories(schema, _word_columns(columns, inputs, sheets, schema))


def _word_columns(names: Sequence[str], inputs: list[Column], sheets: Sequence[Sheet], schema: Schema) -> list[str]:
    """Return the inputs that hold words. One that the first table leaves empty shows its kind in another."""
    kinds = {fold(column.name): column.kind for column in inputs if column.cells}
    for sheet in sheets:
        if all(fold(name) in kinds for name in names):
            break
        kinds = {
            fold(other.name): other.kind for other in describe_columns(sheet, schema.missing) if other.cells
        } | kinds
    return [name for name in names if kinds.get(fold(name)) == "words"]


def with_file_windows(schema: Schema, files: Sequence[Path]) -> Schema:
    """Complete the schema with the window that its input implies, if each table is a recording of one class."""
    columns = schema.columns or (other_columns(_opened(files[0], schema), (), schema) if files else ())
    if len(columns) in (0, prod(schema.input)):
        return schema
    return with_window(schema, rows_in_a_sample(len(columns), schema))


def _opened(path: Path, schema: Schema) -> Sheet:
    with reading(path):
        return find_header(path, schema)


def _has_labels(sheet: Sheet, schema: Schema) -> bool:
    try:
        return bool(positions(sheet, label_columns(sheet, schema)))
    except UsageError:
        return False


def _with_known_categories(schema: Schema, word_columns: Sequence[str]) -> Schema:
    """Key the job's categories by the columns' own spellings, and add the columns of words that it does not name."""
    spellings = {fold(name): name for name in schema.columns or ()}
    categories: dict[str, tuple[str, ...]] = dict.fromkeys(word_columns, ())
    for name, words in schema.categories.items():
        if fold(name) not in spellings:
            inputs = f"the inputs are {listing(schema.columns)}" if schema.columns else "add columns = [...] there"
            raise UsageError(f"data.categories names {quote(name)}, which is no input column; {inputs}")
        categories[spellings[fold(name)]] = words
    return replace(schema, categories=categories)
