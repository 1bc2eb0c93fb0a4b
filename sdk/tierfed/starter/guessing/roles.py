"""Guessing what a table's columns are for: which is the label, and which are no inputs."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from tierfed.data.csv.kinds import words_of
from tierfed.data.wording import fold
from tierfed.schema import OWNER
from tierfed.starter.guessing.excerpt import FEWEST_ROWS, Column, Excerpt
from tierfed.starter.guessing.tasks import FEW_CLASSES
from tierfed.util.arrays import Array

MOST_CATEGORIES = 100
CLEAR_SHIFT = 0.5
"""In standard deviations."""
CLEAR_RATIO = 1.3
MOST_FITTED = 64
"""A wider table is not searched for a column that the others predict."""

_LABEL = re.compile(r"(.* )?(labels?|class|target)( .*|\d+)?|y ?\d*")
_LIKELY_LABEL = re.compile(
    r"(.* )?(activity|gesture|state|status|condition|fault|failure|anomaly|outcome|diagnosis|result|species|action"
    r"|posture|occupancy|category)( id| name| type)?"
)
_LIKELY_QUANTITY = re.compile(
    r"(.* )?(price|output|yield|demand|consumption|rul|response|quality|score|rating|strength)( .*)?"
)
_WHOSE = re.compile(
    r"(subject|subj|user|person|participant|patient|volunteer|wearer|driver|customer|client|owner|session|device"
    r"|machine|engine|turbine|vehicle|asset|meter|station|node|mote|unit)( ?(id|no|nr|num|number|name|code))?"
)
_NUMBERING = re.compile(r"(.* )?(id|uid|udi|uuid)|index|idx|row|no|n|seq|sample|counter")
_COUNTER = re.compile(r"(.* )?(index|idx|seq|sequence|sample|counter|packet|frame|unnamed)( .*)?")
_CALENDAR = re.compile(
    r"year|yr|quarter|season|month|mnth|week|day|weekday|dow|doy|hour|hr|minute|second"
    r"|(month|week|day|hour|minute) ?of ?(year|month|week|day|hour)"
)


def why_no_input(column: Column, excerpt: Excerpt) -> str | None:
    """Say why a model should not read a column, if it should not."""
    name = words_of(column.name)
    rows = len(column.codes)
    if column.kind == "time":
        return "a time"
    if fold(column.name) == OWNER or (column is excerpt.owner and excerpt.has_header):
        return "the owner"
    if not column.variety:
        return "empty"
    if names_owners(column):
        return "the name of a person or a machine"
    if is_of_calendar(column):
        # An hour that comes round again says something of later rows. A year that never does only dates them.
        comes_round = np.count_nonzero(np.diff(column.values[excerpt.order]) < 0) > 1
        return None if comes_round else "a part of the date that does not come round"
    is_distinct = column.variety == rows and _NUMBERING.fullmatch(name)
    if column.is_whole and (_counts_rows(column, excerpt) or is_distinct or name.endswith(" id")):
        return "a row's number or id"
    if column.kind == "words" and column.variety > min(MOST_CATEGORIES, max(FEWEST_ROWS, rows // 2)):
        return "free text"
    return None


def _counts_rows(column: Column, excerpt: Excerpt) -> bool:
    """Say whether a column rises by 1 a row. One that keeps starting again is a reading, unless it is named a count."""
    name = words_of(column.name)
    steps = [excerpt.steps(column), np.diff(column.values)]
    if not any(len(some) >= FEWEST_ROWS and np.mean(some == 1) > 0.9 for some in steps):
        return False
    return bool(_NUMBERING.fullmatch(name) or _COUNTER.fullmatch(name)) or not excerpt.starts_again(column)


def names_owners(column: Column) -> bool:
    """Say whether a column is called as one of people or machines is."""
    return bool(_WHOSE.fullmatch(words_of(column.name))) and column.is_whole


def is_of_calendar(column: Column) -> bool:
    """Say whether a column holds one part of a date or a time, such as the hour, as a number."""
    return column.kind == "numbers" and bool(_CALENDAR.fullmatch(words_of(column.name))) and column.is_whole


def sounds_like_label(column: Column) -> bool:
    name = words_of(column.name)
    return bool(_LABEL.fullmatch(name) or _LIKELY_LABEL.fullmatch(name))


def named_labels(excerpt: Excerpt) -> list[Column]:
    """Return the columns whose names say that they are labels. There are several only if all are numbers."""
    columns = [column for column in excerpt.columns if column.kind != "time" and column.variety]
    names = {words_of(column.name) for column in columns}
    has_axes = bool(names & {"x", "x1", "x 1"} and names & {"z", "z1", "z 1"})
    found = [column for column in columns if _LABEL.fullmatch(words_of(column.name))]
    surest = [column for column in found if not words_of(column.name).startswith("y")]
    if not surest and not has_axes and ("x" not in names or all(map(is_discrete, found))):
        surest = found
    if len(surest) > 1 and all(map(_is_mark, surest)):
        return surest
    if len(surest) > 1 and not any(map(is_discrete, surest)):
        return surest
    return sorted(surest, key=lambda column: len(column.name))[:1]


def likely_labels(excerpt: Excerpt) -> tuple[list[Column], str]:
    """Return the columns that look like classes, and the reason."""
    columns = [column for column in excerpt.columns if not (why_no_input(column, excerpt) or is_of_calendar(column))]
    marks = list(takewhile(_is_mark, reversed(columns[1:])))[::-1]
    have_prefix = len(marks) > 1 and len({column.name[:3] for column in marks}) == 1
    are_the_only_marks = sum(map(_is_mark, columns)) == len(marks) >= 3
    family = set(marks if have_prefix else ())
    for column in reversed(excerpt.columns):
        if _LIKELY_LABEL.fullmatch(words_of(column.name)) and is_discrete(column) and column not in family:
            return [column], "by its name"
    if excerpt.has_header and (have_prefix or are_the_only_marks):
        return marks, "the last columns, which are all 0 or 1"
    if len(columns) < 2:
        return [], ""
    is_sibling = excerpt.has_header and columns[-1].kind != "words" and _are_siblings(*columns[-2:])
    if is_discrete(columns[-1]) and columns[-1].variety > 1 and not is_sibling:
        return columns[-1:], "the last column, which has few different values"
    discrete = [column for column in columns if is_discrete(column) and column.variety > 1]
    words = [column for column in discrete if column.kind == "words"]
    if len(words or discrete) == 1 and not excerpt.has_header and len(excerpt.runs) >= FEWEST_ROWS:
        return words or discrete, "the only column that looks like classes"
    return [], ""


def likely_quantity(excerpt: Excerpt) -> tuple[list[Column], str]:
    """Return the column that looks like a quantity to predict, and the reason.

    In a table for a regression, the inputs say more about the last column than they say about each other.
    """
    columns = [column for column in excerpt.columns if column.kind == "numbers" and not why_no_input(column, excerpt)]
    columns = [column for column in columns if column.variety > 1 and column is not excerpt.owner]
    if len(columns) < 2 or (excerpt.has_header and _are_siblings(*columns[-2:])):
        return [], ""
    if awaits_labels(excerpt):
        return [], ""
    if _LIKELY_QUANTITY.fullmatch(words_of(columns[-1].name)):
        return columns[-1:], "by its name"
    if len(columns) > MOST_FITTED or len(excerpt.runs) < FEWEST_ROWS + 5 * len(columns):
        return [], ""
    values = np.column_stack([np.nan_to_num(column.values - np.nanmean(column.values)) for column in columns])
    of_last = _explained(values)[-1]
    of_others = _explained(values[:, :-1])
    # The sensors of one machine follow each other, so there the last column must stand out from them all.
    if of_last > max(0.3, (max(of_others) if excerpt.owner else np.median(of_others)) + 0.1):
        return columns[-1:], "the last column, which the others predict"
    return [], ""


def awaits_labels(excerpt: Excerpt) -> bool:
    """Say whether the label has a column, which is not filled in yet."""
    return any(sounds_like_label(column) for column in excerpt.columns if not column.variety)


def tell_apart(excerpt: Excerpt, classes: Array) -> bool:
    """Say whether some column's level, spread or pace differs between classes, or there are too few rows to see."""
    members = [classes == number for number in np.unique(classes)]
    if min(map(np.count_nonzero, members)) < FEWEST_ROWS:
        return True
    for column in excerpt.columns:
        if column.kind != "numbers" or why_no_input(column, excerpt):
            continue
        values = np.nan_to_num(column.values - np.nanmean(column.values))
        readings = [values[rows] for rows in members]
        if np.ptp([part.mean() for part in readings]) > CLEAR_SHIFT * values.std():
            return True
        for spreads in ([part.std() for part in readings], [np.diff(part).std() for part in readings]):
            if max(spreads) > CLEAR_RATIO * min(spreads):
                return True
    return False


def is_discrete(column: Column) -> bool:
    """Say whether a column's values are few enough to be classes."""
    if column.kind == "words":
        return column.variety <= MOST_CATEGORIES
    are_repeated = 2 * column.variety <= len(column.codes) or _is_mark(column)
    return column.is_whole and 0 < column.variety <= FEW_CLASSES and are_repeated


def _is_mark(column: Column) -> bool:
    return column.kind == "numbers" and column.variety > 0 and bool(np.isin(column.numbers, (0, 1)).all())


def _are_siblings(first: Column, second: Column) -> bool:
    """Say whether two names differ only by a number or an axis, as `ch1` and `ch2` do, or `acc_y` and `acc_z`."""
    stems = {re.sub(r"\d+|^[xyz]|[xyz]\b", "", words_of(column.name)) for column in (first, second)}
    return len(stems) == 1


def _explained(values: Array) -> Sequence[float]:
    """Return the share of each centred column's variance that a straight line through the others explains."""
    spreads = values.std(axis=0)
    scaled = values / np.where(spreads > 0, spreads, 1)
    correlations = scaled.T @ scaled / len(scaled)
    np.fill_diagonal(correlations, 1 + 1e-6)
    return [float(1 - 1 / inflation) for inflation in np.diag(np.linalg.inv(correlations))]
