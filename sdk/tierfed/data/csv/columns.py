"""Which of a CSV's columns are the input, the label and the owner."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from pathlib import Path

from tierfed.data.csv.dialect import Sheet, open_sheet
from tierfed.data.wording import fold, listing, nearest, quote, toml_line
from tierfed.errors import UsageError
from tierfed.schema import Schema

OWNER = "device"
USUAL_LABELS = ("label", "y", "class", "target")


def find_header(path: Path, schema: Schema) -> Sheet:
    """Open a CSV at the header that has the job's columns."""
    return open_sheet(path, (*(schema.label or USUAL_LABELS), *(schema.columns or ())))


def positions(sheet: Sheet, wanted: Sequence[str]) -> list[int]:
    """Return where the wanted columns are. Other columns may be anything, even duplicates."""
    found = defaultdict(list)
    for position, name in enumerate(sheet.names):
        found[fold(name)].append(position)
    for name in wanted:
        places = found[fold(name)]
        if not places:
            taken = set(map(fold, wanted))
            close = nearest(name, [other for other in sheet.names if fold(other) not in taken])
            fix = f"is it {quote(close)}? Rename it" if close else f"add it. There are {_named(sheet)}"
            raise UsageError(f"{_header(sheet)}: there is no column {quote(name)}; {fix}")
        if len(places) > 1:
            raise UsageError(
                f"{_header(sheet)}: columns {places[0] + 1} and {places[1] + 1} are both called "
                f"{quote(name)}; rename or remove one"
            )
    return [found[fold(name)][0] for name in wanted]


def label_columns(sheet: Sheet, schema: Schema) -> tuple[str, ...]:
    """Return the names of the label columns. There are none if the task can do without and the sheet has none."""
    if schema.label:
        is_present = fold(schema.label[0]) in map(fold, sheet.names)
        return schema.label if schema.needs_labels or is_present else ()
    if schema.task == "regression" and schema.outputs > 1:
        raise UsageError(
            f"{sheet.path}: name the {schema.outputs} columns to predict with label = [...] under [data]. "
            f"There are {_named(sheet)}"
        )
    names = {fold(name): name for name in sheet.names}
    inputs = set(map(fold, schema.columns or ()))
    usual = [name for name in USUAL_LABELS if name in names and name not in inputs]
    if "y" in usual and "x" in names and ("z" in names or len(usual) > 1 or not schema.needs_labels):
        usual.remove("y")  # a sensor's axis
    if not (usual or schema.needs_labels):
        return ()
    if len(usual) != 1:
        raise UsageError(
            f'{sheet.path}: cannot tell which column is the label; add label = "<column>" under [data]. '
            f"There are {_named(sheet)}"
        )
    return (names[usual[0]],)


def other_columns(sheet: Sheet, label: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Return all columns but the label and the owner, which must be just what the model takes."""
    positions(sheet, label)
    skipped = {"", OWNER, *map(fold, label)}
    columns = tuple(name for name in sheet.names if fold(name) not in skipped)
    positions(sheet, columns)
    if len(columns) != prod(schema.input):
        raise UsageError(
            f"{sheet.path} has {len(columns)} input columns ({listing(columns)}), but input = "
            f"{list(schema.input)} takes {prod(schema.input)}; correct input under [model], or choose "
            "columns = [...] under [data]"
        )
    return columns


def input_columns(sheet: Sheet, label: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Return the input columns that the job names.

    A device never trusts its own order: another device's file may have a different one.
    """
    if schema.columns is None:
        line = toml_line("columns", other_columns(sheet, label, schema))
        raise UsageError(
            f"{sheet.path}: the job does not name its input columns. "
            f"Add this line under [data] and export again: {line}"
        )
    return schema.columns


def owner_position(sheet: Sheet, used: Sequence[str]) -> int | None:
    """Return where the column that names each row's device is, or None if there is none."""
    if OWNER in map(fold, sheet.names) and OWNER not in map(fold, used):
        return positions(sheet, [OWNER])[0]
    return None


def _header(sheet: Sheet) -> str:
    return f"{sheet.path}, line {sheet.header_line}"


def _named(sheet: Sheet) -> str:
    return listing([name for name in sheet.names if name], 30)
