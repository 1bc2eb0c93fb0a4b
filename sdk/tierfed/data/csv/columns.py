"""Which of a table's columns are the input, the label, the time and the owner."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from pathlib import Path

from tierfed.data.csv.dialect import Sheet
from tierfed.data.csv.kinds import describe_columns
from tierfed.data.csv.opening import open_table
from tierfed.data.wording import fold, listing, nearest, quote, toml_line
from tierfed.errors import UsageError
from tierfed.schema import Schema

FORECAST = "to forecast columns from their own past, set outputs = [<rows ahead>, <columns>] under [model]"
USUAL_LABELS = ("label", "y", "class", "target")


def find_header(path: Path, schema: Schema) -> Sheet:
    """Open a table at the header that has the job's columns."""
    expected = (*(schema.label or USUAL_LABELS), *(schema.columns or ()))
    return open_table(path, expected, schema.header, schema.encoding)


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
    """Return the names of the label columns. There are none if the sheet has none, and nothing that could be one."""
    if schema.label_from:
        return ()
    is_optional = not schema.needs_labels or _has_only_inputs(sheet, schema)
    if label := schema.label or (schema.labels if schema.task == "multi-label" else None):
        is_present = not set(map(fold, label)).isdisjoint(map(fold, sheet.names))
        return label if is_present or not is_optional else ()
    if schema.has_targets and schema.targets > 1 and not is_optional:
        raise UsageError(
            f"{sheet.path}: name the {schema.targets} columns to predict with label = [...] under [data]. "
            f"There are {_named(sheet)}"
        )
    usual = usual_labels(sheet, schema)
    if not usual and is_optional:
        return ()
    if len(usual) != 1:
        raise UsageError(
            f'{sheet.path}: cannot tell which column is the label; add label = "<column>" under [data]. '
            f'There are {_named(sheet)}. If the file\'s name is the class, add label_from = "file"'
        )
    return usual


def usual_labels(sheet: Sheet, schema: Schema) -> tuple[str, ...]:
    """Return the columns that are called as a label usually is."""
    names = {fold(name): name for name in sheet.names}
    inputs = set(map(fold, schema.columns or ()))
    usual = [name for name in USUAL_LABELS if name in names and name not in inputs]
    needs_column = schema.needs_labels and not schema.label_from
    if "y" in usual and "x" in names and ("z" in names or len(usual) > 1 or not needs_column):
        usual.remove("y")  # a sensor's axis
    return tuple(names[name] for name in usual)


def _has_only_inputs(sheet: Sheet, schema: Schema) -> bool:
    known = {"", *map(fold, (schema.owner, *(schema.columns or ()), schema.time or ""))}
    return bool(schema.columns) and known.issuperset(map(fold, sheet.names))


def other_columns(sheet: Sheet, label: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Return all columns but the label, the times and the owner, which must be just what the model takes.

    A forecast also reads the past of what it predicts, unless the model has no room for that.
    """
    positions(sheet, (*label, *filter(None, [schema.time])))
    if schema.label_from:
        label = schema.label or usual_labels(sheet, schema)
    labels = set(map(fold, label))
    described = describe_columns(sheet, schema.missing)
    times = [column.name for column in described if column.kind == "time" and fold(column.name) not in labels]
    skipped = {"", *map(fold, (schema.owner, *times, schema.time or ""))}
    with_label = tuple(name for name in sheet.names if fold(name) not in skipped)
    columns = tuple(name for name in with_label if fold(name) not in labels)
    positions(sheet, columns)
    if schema.horizon and schema.window and fit_input(len(with_label), schema):
        return with_label
    if not fit_input(len(columns), schema):
        raise UsageError(_misfit(sheet, with_label if schema.horizon else columns, times, schema))
    return columns


def fit_input(columns: int, schema: Schema) -> bool:
    """Say whether so many columns make up the model's input."""
    if schema.window:
        return columns * schema.window == prod(schema.input)
    return columns == prod(schema.input) or bool(schema.label_from and rows_in_a_sample(columns, schema))


def rows_in_a_sample(columns: int, schema: Schema) -> int:
    """Return the window that would make the model's input from so many columns, or 0 if there is none."""
    axes = [length for length in schema.input if length > 1]
    is_window = len(axes) == 1 if columns == 1 else len(axes) == 2 and columns in axes
    return prod(axes) // columns if is_window else 0


def _misfit(sheet: Sheet, columns: Sequence[str], times: Sequence[str], schema: Schema) -> str:
    """Explain why a sheet's columns are not what the model takes."""
    taken = prod(schema.input) // (schema.window or 1)
    problem = (
        f"{_header(sheet)}: there are {len(columns)} input columns ({listing(columns)}), "
        f"but input = {list(schema.input)} takes {taken}"
    )
    shape = [len(columns), schema.window] if schema.window else [len(columns)]
    fix = f"set input = {shape} under [model], or name the inputs with columns = [...] under [data]"
    if not schema.window and (window := rows_in_a_sample(len(columns), schema)):
        fix = f"if each row is one reading, add window = {window} under [data]"
    if schema.window and schema.task == "regression" and not schema.horizon and len(columns) < taken:
        fix = FORECAST
    if times := [name for name in times if name]:
        fix += f". {quote(times[0])} holds times, so it is an input only if columns names it"
    return f"{problem}; {fix}"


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


def owner_position(sheet: Sheet, used: Sequence[str], schema: Schema) -> int | None:
    """Return where the column that names each row's device is, or None if there is none."""
    owner = fold(schema.owner)
    if owner in map(fold, sheet.names) and owner not in map(fold, used):
        return positions(sheet, [owner])[0]
    return None


def _header(sheet: Sheet) -> str:
    return f"{sheet.path}, line {sheet.header_line}"


def _named(sheet: Sheet) -> str:
    return listing([name for name in sheet.names if name], 30)
