"""A job for tables and logs."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tierfed.data.csv.dialect import pass_over
from tierfed.data.csv.opening import open_table
from tierfed.data.sources import DataFile, data_files, is_table
from tierfed.data.wording import fold, listing, quote
from tierfed.errors import UsageError
from tierfed.schema import OWNER, Schema
from tierfed.starter.guessing import names, roles, tasks
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.excerpt import Column, Excerpt, read_excerpt
from tierfed.starter.guessing.forecasts import draft_forecast
from tierfed.starter.guessing.inputs import choose_inputs, guess_missing, possible_inputs, write_inputs
from tierfed.starter.guessing.layout import with_layout
from tierfed.starter.guessing.parts import Parts
from tierfed.starter.guessing.windows import guess_window, write_window
from tierfed.util.arrays import Array

SHORT_WINDOW = 16
"""For a regression and an autoencoder, whose dense layers grow with the window."""
NO_LABEL = "none"


@dataclass(frozen=True)
class Labelling:
    """Where a table's labels are. With neither columns nor a naming, it has none."""

    columns: Sequence[Column] = ()
    naming: Schema | None = None
    """The schema that takes them from the names of files or folders."""
    reason: str = ""
    """Why that is guessed, unless it is sure."""


def draft_tables(
    draft: Draft, parts: Parts, files: Sequence[DataFile], encoding: str | None, label: Sequence[str]
) -> None:
    """Draft a job for tables. `label` names the label's columns, if the user has."""
    excerpt = with_layout(read_excerpt([file.path for file in files], encoding), label)
    header = [column.name for column in excerpt.columns]
    draft.say(f"Found {len(files):,} {'table' if len(files) == 1 else 'tables'}, with the columns {listing(header)}.")
    if not excerpt.has_header:
        draft.guess("data.header", header, "the files have no header. Rename the columns here and below")
    labelling = _given(label, excerpt, files[0]) if label else _find_labelling(parts, excerpt, encoding)
    if excerpt.owner in labelling.columns:
        excerpt = dataclasses.replace(excerpt, owner=None)
    _write_labelling(draft, labelling)
    _write_owner(draft, excerpt)
    if _are_series(excerpt, labelling):
        inputs = [*labelling.columns, *possible_inputs(excerpt, labelling.columns)]
        write_inputs(draft, excerpt, inputs)
        guess_missing(draft, inputs)
        return draft_forecast(draft, excerpt, labelling.columns, inputs)
    if not (inputs := choose_inputs(draft, excerpt, labelling.columns)):
        raise UsageError(f"{files[0].path} has no column of readings or categories to learn from; add one")
    missing = guess_missing(draft, [*inputs, *labelling.columns])
    schema = replace(
        labelling.naming or tasks.ANY_SCHEMA,
        header=None if excerpt.has_header else tuple(header),
        encoding=encoding,
        missing=missing,
    )
    return _draft_task(draft, parts, excerpt, labelling, inputs, schema)


def _draft_task(
    draft: Draft, parts: Parts, excerpt: Excerpt, labelling: Labelling, inputs: Sequence[Column], schema: Schema
) -> None:
    """Draft the window, the task and the model that suit the labels."""
    columns = labelling.columns
    are_marks = len(columns) > 1 and all(np.isin(column.numbers, (0, 1)).all() for column in columns)
    is_quantity = bool(columns) and not are_marks and (len(columns) > 1 or _is_quantity(columns[0], schema.missing))
    has_classes = bool(labelling.naming or columns) and not is_quantity
    classes = _classes_of_rows(parts, excerpt, labelling) if has_classes else None
    window = guess_window(excerpt, inputs, classes, schema.missing)
    trained_on = Counter[str]()
    if not (is_quantity or are_marks):
        trained_on = _count_labels(data_files(parts.train, schema), columns, schema)
    is_supervised = is_quantity or are_marks or len(tasks.class_names(trained_on, schema)) > 1
    if window and (is_quantity or not is_supervised):
        window = min(window, SHORT_WINDOW)
    write_window(draft, excerpt, window)

    shape = [len(inputs), window] if window else [len(inputs)]
    axes = "columns, and the rows of a window" if window else "columns"
    if not is_supervised:
        return tasks.find_anomalies(draft, shape, axes, trained_on or _labels_for_scoring(draft, parts, schema))
    if window >= tasks.SHORTEST_SIGNAL and not is_quantity:
        tasks.use_sensor(draft, shape, axes)
    else:
        tasks.use_model(draft, "mlp", shape, axes)
    test_files = _labelled_test_files(draft, parts, columns, schema)
    if are_marks:
        tasks.mark_labels(draft, len(columns))
    elif is_quantity:
        tasks.regress(draft, len(columns))
    else:
        tasks.classify(draft, tasks.class_names(trained_on + _count_labels(test_files, columns, schema), schema))


def _given(label: Sequence[str], excerpt: Excerpt, first: DataFile) -> Labelling:
    if list(label) == [NO_LABEL] and not excerpt.named(NO_LABEL):
        return Labelling()
    columns = []
    for name in label:
        if not (column := excerpt.named(name)):
            known = listing([column.name for column in excerpt.columns], 30)
            raise UsageError(f"{first.path} has no column {quote(name)}; give --label one of {known}")
        columns.append(column)
    return Labelling(columns)


def _find_labelling(parts: Parts, excerpt: Excerpt, encoding: str | None) -> Labelling:
    """Take the surest sign of a label: a column's name, a column of classes, the files' names, or a quantity."""
    if columns := roles.named_labels(excerpt):
        return Labelling(columns)
    columns, reason = roles.likely_labels(excerpt)
    if columns:
        return Labelling(columns, reason=reason)
    if naming := names.by_folder_or_file(parts):
        labelling = Labelling(naming=naming)
        # Files that lie side by side are as often those of devices.
        is_flat = all(file.path.parent == parts.train for file in data_files(parts.train, naming))
        if not is_flat or roles.tell_apart(excerpt, _classes_of_rows(parts, excerpt, labelling)):
            return labelling
    if columns := _lone_series(parts, excerpt, encoding):
        return Labelling(columns, reason="the only column of readings")
    columns, reason = roles.likely_quantity(excerpt)
    return Labelling(columns, reason=reason)


def _write_labelling(draft: Draft, labelling: Labelling) -> None:
    columns = [column.name for column in labelling.columns]
    label = columns[0] if len(columns) == 1 else columns
    if labelling.naming:
        names.write_naming(draft, labelling.naming)
        draft.say(
            f"No column looks like a label, so each {labelling.naming.label_from}'s name is taken for its class. "
            f"If that is wrong, use --label COLUMN, or --label {NO_LABEL}."
        )
    elif labelling.reason:
        draft.guess("data.label", label, labelling.reason)
        draft.say(f"The label is taken to be {listing(columns)} ({labelling.reason}). To name another, use --label.")
    elif columns:
        draft.set("data.label", label)
        draft.say(f"The label is {listing(columns)}.")
    else:
        draft.say("No column is taken for a label. To name one, use --label.")


def _write_owner(draft: Draft, excerpt: Excerpt) -> None:
    if excerpt.owner and fold(excerpt.owner.name) != OWNER:
        draft.guess("data.owner", excerpt.owner.name, "whose each row is. No window spans two owners")
        draft.say(f"The column {quote(excerpt.owner.name)} is taken to name the person or machine of each row.")


def _are_series(excerpt: Excerpt, labelling: Labelling) -> bool:
    """Say whether the labels are numbers with nothing to predict them from, but their own past and the calendar."""
    columns = labelling.columns
    are_numbers = bool(columns) and all(column.kind == "numbers" and column.variety > 2 for column in columns)
    return are_numbers and all(map(roles.is_of_calendar, possible_inputs(excerpt, columns)))


def _lone_series(parts: Parts, excerpt: Excerpt, encoding: str | None) -> list[Column]:
    """Return the only column of readings beside a time, unless there are labels to find its anomalies by."""
    readings = [column for column in possible_inputs(excerpt, ()) if not roles.is_of_calendar(column)]
    is_timed = excerpt.time or any(map(roles.is_of_calendar, excerpt.columns))
    if len(readings) != 1 or not is_timed or not _are_series(excerpt, Labelling(readings)):
        return []
    schema = replace(tasks.ANY_SCHEMA, encoding=encoding)
    is_scored = excerpt.has_header and _label_of_test_data(parts, schema) not in (None, readings[0].name)
    return [] if is_scored or roles.awaits_labels(excerpt) else readings


def _is_quantity(column: Column, missing: Sequence[str]) -> bool:
    numbers = [f"{number:.15g}" for number in column.numbers]
    return column.kind == "numbers" and tasks.are_quantities([number for number in numbers if number not in missing])


def _classes_of_rows(parts: Parts, excerpt: Excerpt, labelling: Labelling) -> Array:
    """Number the classes of the excerpt's rows."""
    if labelling.naming:
        labels = {file.path: file.label or "" for file in data_files(parts.train, labelling.naming)}
        return np.unique([labels.get(path, "") for path in excerpt.paths], return_inverse=True)[1][excerpt.files]
    codes = np.column_stack([column.codes for column in labelling.columns])
    return np.unique(codes, axis=0, return_inverse=True)[1].ravel()


def _count_labels(files: Sequence[DataFile], columns: Sequence[Column], schema: Schema) -> Counter[str]:
    """Count the labels in the whole of these files, since an excerpt may miss a rare class."""
    if schema.label_from:
        return Counter(file.label or "" for file in files)
    counts = Counter[str]()
    for file in files if columns else ():
        counts += _labels_in(file, columns[0].name, schema)
    return counts


def _labels_in(file: DataFile, label: str, schema: Schema) -> Counter[str]:
    sheet = open_table(file.path, [label], schema.header, schema.encoding)
    header = [*map(fold, sheet.names)]
    if fold(label) not in header:
        return Counter()
    place = header.index(fold(label))
    return Counter(cells[place] for _, cells in sheet.rows(pass_over))


def _labelled_test_files(draft: Draft, parts: Parts, columns: Sequence[Column], schema: Schema) -> list[DataFile]:
    """Return the test data's files. If they lack the label's column, leave them out of the job."""
    files = data_files(parts.test, schema) if parts.test else []
    if files and columns and is_table(files[0].path, schema):
        sheet = open_table(files[0].path, [column.name for column in columns], schema.header, schema.encoding)
        if fold(columns[0].name) not in map(fold, sheet.names):
            del draft.values["data.test"]
            draft.say(f"{parts.test} has no column {quote(columns[0].name)} to score by, and is left out.")
            return []
    return [file for file in files if is_table(file.path, schema)]


def _labels_for_scoring(draft: Draft, parts: Parts, schema: Schema) -> Counter[str]:
    """Count the labels that only the test data has, by which an autoencoder is scored."""
    if not parts.test or not (label := _label_of_test_data(parts, schema)):
        return Counter()
    draft.set("data.label", label, "only the test data has it, to score by")
    return sum((_labels_in(file, label, schema) for file in data_files(parts.test, schema)), Counter())


def _label_of_test_data(parts: Parts, schema: Schema) -> str | None:
    files = data_files(parts.test, schema) if parts.test and schema.header is None else []
    if not files or not is_table(files[0].path, schema):
        return None
    excerpt = with_layout(read_excerpt([file.path for file in files], schema.encoding))
    columns = roles.named_labels(excerpt) or roles.likely_labels(excerpt)[0]
    return columns[0].name if columns else None
