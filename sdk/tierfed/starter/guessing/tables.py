"""A job for tables and logs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tierfed.data.csv.opening import open_table
from tierfed.data.sources import DataFile, data_files, is_table
from tierfed.data.wording import fold, listing, quote
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.starter.guessing import names, roles, tasks
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.excerpt import Column, Excerpt, read_excerpt
from tierfed.starter.guessing.parts import Parts
from tierfed.starter.guessing.windows import guess_window
from tierfed.util.arrays import Array

SHORT_WINDOW = 16
"""For a regression and an autoencoder, whose dense layers grow with the window."""
ENOUGH_WINDOWS = 2000
"""A log that would give fewer gets a shorter stride."""
SENTINELS = (-9999, -999, -200, -99)
"""Numbers that loggers write for a missing reading."""
MOST_MISSING_WORDS = 3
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
    excerpt = read_excerpt([file.path for file in files], encoding)
    header = [column.name for column in excerpt.columns]
    draft.say(f"Found {len(files):,} {'table' if len(files) == 1 else 'tables'}, with the columns {listing(header)}.")
    if not excerpt.has_header:
        draft.guess("data.header", header, "the files have no header. Rename the columns here and below")
    labelling = _given(label, excerpt, files[0]) if label else _find_labelling(parts, excerpt)
    inputs = _choose_inputs(draft, excerpt, labelling, files[0])
    missing = _guess_missing(draft, [*inputs, *labelling.columns])
    schema = replace(
        labelling.naming or tasks.ANY_SCHEMA,
        header=None if excerpt.has_header else tuple(header),
        encoding=encoding,
        missing=missing,
    )
    _write_labelling(draft, labelling)

    columns = labelling.columns
    are_marks = len(columns) > 1 and all(np.isin(column.numbers, (0, 1)).all() for column in columns)
    is_quantity = bool(columns) and not are_marks and (len(columns) > 1 or _is_quantity(columns[0], missing))
    has_classes = bool(labelling.naming or columns) and not is_quantity
    window = guess_window(excerpt, inputs, _classes_of_rows(parts, excerpt, labelling) if has_classes else None)
    trained_on = Counter[str]()
    if not (is_quantity or are_marks):
        trained_on = _count_labels(data_files(parts.train, schema), columns, schema)
    is_supervised = is_quantity or are_marks or len(tasks.class_names(trained_on, schema)) > 1
    if window and (is_quantity or not is_supervised):
        window = min(window, SHORT_WINDOW)
    _write_window(draft, excerpt, window)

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


def _find_labelling(parts: Parts, excerpt: Excerpt) -> Labelling:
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


def _choose_inputs(draft: Draft, excerpt: Excerpt, labelling: Labelling, first: DataFile) -> list[Column]:
    others = [column for column in excerpt.columns if column not in labelling.columns]
    reasons = {column: roles.why_no_input(column, excerpt) or _repeats_label(column, labelling) for column in others}
    if len(others) > 1 and not excerpt.has_header and roles.numbers_owners(others[0], excerpt):
        reasons[others[0]] = "the number of a person or a machine?"
    inputs = [column for column in others if not reasons[column]]
    left_out = listing([column.name for column in others if reasons[column]])
    if not inputs:
        raise UsageError(f"{first.path} has no column of readings or categories to learn from; add one")
    draft.set("data.columns", [column.name for column in inputs], f"the inputs, without {left_out}" if left_out else "")
    if explained := [f"{column.name[:40]} ({reason})" for column, reason in reasons.items() if reason]:
        draft.say(f"These are no inputs: {'; '.join(explained[:16])}.")
    if categories := [column.name for column in inputs if column.kind == "words"]:
        draft.say(f"These hold categories: {listing(categories)}.")
    return inputs


def _repeats_label(column: Column, labelling: Labelling) -> str | None:
    """Notice a column that is the label in other words, such as a class's number beside its name."""
    if len(labelling.columns) != 1 or len(column.codes) < 10 * len(column.spellings):
        return None
    label = labelling.columns[0]
    pairs = len(np.unique(column.codes * len(label.spellings) + label.codes))
    return "the label again" if 1 < pairs == len(column.spellings) == len(label.spellings) else None


def _guess_missing(draft: Draft, columns: Sequence[Column]) -> tuple[str, ...]:
    """Find what stands for no reading: a rare word among numbers, or a sentinel far below them."""
    numeric = [column for column in columns if column.kind == "numbers" and len(column.numbers)]
    words = {word for column in numeric for word in column.words if not any(map(str.isdigit, word))}
    missing = sorted(words) if len(words) <= MOST_MISSING_WORDS else []
    for sentinel in SENTINELS:
        having = [column.numbers for column in numeric if sentinel in column.numbers]
        if having and all(
            len(numbers) > 2 and numbers[0] == sentinel and numbers[1] > sentinel / 2 for numbers in having
        ):
            missing.append(str(sentinel))
    if missing:
        draft.guess("data.missing", missing, "these stand for no reading")
    return tuple(missing)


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


def _write_window(draft: Draft, excerpt: Excerpt, window: int) -> None:
    if not window:
        draft.say("The rows look independent, so each is a sample. If they are readings of a log, set window.")
        return
    stride = window // 2
    while stride > max(1, window // 8) and len(excerpt.runs) < ENOUGH_WINDOWS * stride and not excerpt.is_partial:
        stride //= 2
    draft.guess("data.window", window, "the rows in a sample. Change input with it")
    draft.guess("data.stride", stride, "the rows from one window to the next")
    if excerpt.time:
        draft.set("data.time", excerpt.time.name, "no window spans a gap in it. Add rate to resample")
    draft.say(f"The rows look like the readings of a log, and are cut into windows of {window}.")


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
    return Counter(cells[place] for _, cells in sheet.rows(lambda line, message: None))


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
    files = data_files(parts.test, schema) if parts.test and schema.header is None else []
    if not files or not is_table(files[0].path, schema):
        return Counter()
    excerpt = read_excerpt([file.path for file in files], schema.encoding)
    columns = (roles.named_labels(excerpt) or roles.likely_labels(excerpt)[0])[:1]
    if not columns:
        return Counter()
    draft.set("data.label", columns[0].name, "only the test data has it, to score by")
    return _count_labels(files, columns, schema)
