"""Guessing whose each row of a table is, and when it was read."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tierfed.data.csv.kinds import words_of
from tierfed.data.csv.numbers import is_number
from tierfed.data.csv.times import has_clock
from tierfed.data.wording import fold
from tierfed.schema import OWNER
from tierfed.starter.guessing import roles
from tierfed.starter.guessing.excerpt import DAY, FEWEST_ROWS, Column, Excerpt

_ID = re.compile(r"(.* )?(id|uid|uuid)|serial( number| no)?|mac( address)?")


def with_layout(excerpt: Excerpt, label: Sequence[str] = ()) -> Excerpt:
    """Complete an excerpt with its owner and its time. Neither is one of the columns that `label` names."""
    labels = set(map(fold, label))
    free = [column for column in excerpt.columns if fold(column.name) not in labels]
    excerpt = replace(excerpt, owner=_find_owner(free, excerpt))
    if not excerpt.time and len(excerpt.columns) > (1 if excerpt.has_header else 2):
        clocks = {column for column in free if column is not excerpt.columns[-1] and _is_clock(column, excerpt)}
        columns = [replace(column, kind="time") if column in clocks else column for column in excerpt.columns]
        time = next((column for column in columns if column.kind == "time"), None)
        return replace(excerpt, columns=columns, time=time)
    return _with_date_and_clock(excerpt)


def _find_owner(columns: Sequence[Column], excerpt: Excerpt) -> Column | None:
    """Return the column that names the person or machine of each row, if one seems to."""
    if not excerpt.has_header:
        first = excerpt.columns[0]
        is_owner = first in columns and first.is_whole and (_seldom_changes(first) or _takes_turns(first))
        return first if is_owner and len(excerpt.columns) > 2 else None
    repeated = [column for column in columns if column.is_whole and 1 < column.variety <= len(column.codes) / 2]
    named = [column for column in repeated if roles.names_owners(column)]
    ids = [
        column
        for column in repeated
        if _ID.fullmatch(words_of(column.name))
        and not roles.sounds_like_label(column)
        and (_seldom_changes(column) or _takes_turns(column) or excerpt.time)
    ]
    usual = excerpt.named(OWNER) if excerpt.named(OWNER) in columns else None
    return usual if usual in repeated else next(iter(named + ids), usual)


def _seldom_changes(column: Column) -> bool:
    return bool(0 < np.count_nonzero(np.diff(column.codes)) < len(column.codes) / FEWEST_ROWS / 2)


def _takes_turns(column: Column) -> bool:
    """Say whether a column goes round its values again and again, as the senders in a shared log do."""
    turn = column.variety
    if not 1 < turn <= len(column.codes) / FEWEST_ROWS:
        return False
    return bool(np.mean(column.codes[turn:] == column.codes[:-turn]) > 0.9 > np.mean(np.diff(column.codes) == 0))


def _is_clock(column: Column, excerpt: Excerpt) -> bool:
    """Notice a time whose name does not say so, by its steady rise.

    One that rises by 1 only counts the rows. One that keeps starting again, as a tool's wear does, is a reading.
    """
    if column.kind != "numbers" or column is excerpt.owner or roles.is_of_calendar(column):
        return False
    steps = excerpt.steps(column)
    if len(steps) < FEWEST_ROWS or np.isnan(steps).all() or excerpt.starts_again(column):
        return False
    usual = np.nanmedian(steps)
    return bool(usual > 0 and usual != 1 and np.mean(np.abs(steps - usual) < usual / 2) > 0.9)


def _with_date_and_clock(excerpt: Excerpt) -> Excerpt:
    """Where the day and the time of day have a column each, take the second for the time."""
    written = [column for column in excerpt.columns if column.kind == "time" and not is_number(column.spellings[0])]
    dates = [column for column in written if not any(map(has_clock, column.spellings))]
    clocks = [column for column in written if column not in dates and len(column.numbers)]
    clocks = [column for column in clocks if np.ptp(column.numbers) < DAY]
    if dates and clocks and excerpt.time in (dates[0], clocks[0]):
        return replace(excerpt, time=clocks[0], date=dates[0])
    return excerpt
