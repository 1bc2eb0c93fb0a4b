"""Choosing a table's inputs, and what stands for no reading in them."""

from collections.abc import Sequence

from tierfed.data.wording import listing
from tierfed.starter.guessing import roles
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.excerpt import Column, Excerpt
from tierfed.starter.guessing.leaks import find_leaks

SENTINELS = (-9999, -999, -200, -99)
"""Numbers that loggers write for a missing reading."""
MOST_MISSING_WORDS = 3


def possible_inputs(excerpt: Excerpt, labels: Sequence[Column]) -> list[Column]:
    """Return the columns of readings and categories."""
    taken = {*labels, excerpt.owner}
    return [column for column in excerpt.columns if column not in taken and not roles.why_no_input(column, excerpt)]


def choose_inputs(draft: Draft, excerpt: Excerpt, labels: Sequence[Column]) -> list[Column]:
    """Write the columns that the model reads, and say why the others are left out."""
    possible = possible_inputs(excerpt, labels)
    leaks = find_leaks(possible, labels, excerpt)
    if len(leaks) == len(possible):  # Then they are what there is to learn from.
        leaks = []
    leaking = set(leaks)
    inputs = [column for column in possible if column not in leaking]
    write_inputs(draft, excerpt, inputs, [*labels, *leaks])
    if leaks:
        names = listing([column.name for column in leaks])
        fix = "If devices know such a column before the label, add it to columns, and 1 to input's first number."
        draft.guess("data.columns", draft.values["data.columns"], f"{draft.comments['data.columns']}.")
        draft.remark("data.columns", f"Left out, so as not to give the label away: {names}.", fix)
        draft.say(f"Left out, so as not to give the label away: {names}. The job says how to put a column back.")
    return inputs


def write_inputs(draft: Draft, excerpt: Excerpt, inputs: Sequence[Column], explained: Sequence[Column] = ()) -> None:
    """Write these inputs, and list the other columns, but for those that are explained elsewhere."""
    taken = {*inputs, *explained}
    others = [column for column in excerpt.columns if column not in taken]
    comment = f"the inputs, without {listing([column.name for column in others])}" if others else "the inputs"
    draft.set("data.columns", [column.name for column in inputs], comment)
    if reasons := [f"{column.name[:40]} ({_why_left_out(column, excerpt)})" for column in others[:16]]:
        draft.say(f"These are no inputs: {'; '.join(reasons)}.")
    if categories := [column.name for column in inputs if column.kind == "words"]:
        draft.say(f"These hold categories: {listing(categories)}.")


def _why_left_out(column: Column, excerpt: Excerpt) -> str | None:
    return "the owner" if column is excerpt.owner else roles.why_no_input(column, excerpt)


def guess_missing(draft: Draft, columns: Sequence[Column]) -> tuple[str, ...]:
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
