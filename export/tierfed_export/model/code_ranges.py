"""Matching a module's look-ups with the job's data: which codes have a row, and which channels stay unscaled."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import torch
from msgspec.structs import replace

from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.screening.survey import channels_of, count_bands
from tierfed_export.model.codes import CodeRange, Codes
from tierfed_export.model.lookups import Lookup

Lookups = Mapping[int, Sequence[Lookup]]
"""The look-ups of each input that has any, by its place in a flattened sample."""


def channel_of(place: int, schema: Schema) -> int:
    """Return the channel of a place in a flattened sample."""
    return place % schema.channels if schema.channels_last else place // (prod(schema.input) // schema.channels)


def with_unscaled_codes(schema: Schema, places: Iterable[int]) -> Schema:
    """Return the schema in which the channels of these places are codes, with a mean of 0 and a deviation of 1."""
    codes = {channel_of(place, schema) for place in places}

    def except_codes(values: tuple[float, ...], neutral: float) -> tuple[float, ...]:
        if set(values) == {neutral}:
            return values
        each = values * schema.channels if len(values) == 1 else values
        return tuple(neutral if channel in codes else value for channel, value in enumerate(each))

    usual = schema.usual
    if usual:
        with_codes = {band for band in range(count_bands(schema)) if codes.intersection(channels_of(band, schema))}
        bands = tuple(None if number in with_codes else band for number, band in enumerate(usual.bands))
        usual = replace(usual, bands=bands)
    mean = except_codes(schema.mean, 0.0)
    std = except_codes(schema.std, 1.0)
    return replace(schema, codes=tuple(sorted(codes)), mean=mean, std=std, usual=usual)


def find_ranges(lookups: Lookups, schema: Schema) -> Codes:
    """Work out each code's range. A table that lacks a row for one of a column's words is refused."""
    columns = _columns_by_place(schema)
    _check_shared_rows(lookups, schema)
    ranges = {}
    for place, own in lookups.items():
        if place in columns:
            ranges[place] = _range_of_words(columns[place], own, lookups, schema)
        else:
            ranges[place] = _range_of_numbers(own)
    return Codes(schema.input, ranges)


@torch.no_grad()
def clear_unseen_rows(lookups: Lookups, codes: Codes, schema: Schema) -> None:
    """Start the row of unseen words at zero. Training may never reach it, and a random row would mean something."""
    for place in _columns_by_place(schema).keys() & lookups.keys():
        _, words, blank = codes.ranges[place]
        for lookup in lookups[place]:
            if blank == words and lookup.offset is not None and lookup.table is not None and lookup.table.requires_grad:
                lookup.table[lookup.offset + int(words)] = 0


def _range_of_numbers(own: Sequence[Lookup]) -> CodeRange:
    """Return the codes that have a row in every table. The blank is the code before the first row."""
    spans = [(-lookup.offset, lookup.rows - lookup.offset) for lookup in own if lookup.offset is not None]
    if not spans:
        return CodeRange()
    lows, highs = zip(*spans, strict=True)
    if max(lows) >= min(highs):  # The tables are for different codes, so the module must be choosing among them.
        return CodeRange(min(lows), max(highs), min(lows) - 1)
    return CodeRange(max(lows), min(highs), min(lows) - 1)


def _range_of_words(column: str, own: Sequence[Lookup], lookups: Lookups, schema: Schema) -> CodeRange:
    """Return the codes of a column's words. The blank is the code of unseen words, if that has a row of its own."""
    words = len(schema.categories[column])
    room = min((_room(lookup, lookups) for lookup in own if lookup.offset is not None), default=words + 1)
    if room < words:
        raise UsageError(
            f"column {column!r} has {words:,} categories, and the table in which the model looks it up has {room:,} "
            f"rows for it; give it {words + 1:,}, of which the last is for missing and unseen values"
        )
    return CodeRange(0, words, words if room > words else _range_of_numbers(own).blank)


def _room(lookup: Lookup, lookups: Lookups) -> int:
    """Count the rows from that of code 0 to the table's end, or to where another input's codes begin."""
    assert lookup.offset is not None
    sharing = [other for own in lookups.values() for other in own if other.table is lookup.table is not None]
    ends = [other.offset for other in sharing if other.offset is not None and other.offset > lookup.offset]
    return min(ends, default=lookup.rows) - lookup.offset


def _check_shared_rows(lookups: Lookups, schema: Schema) -> None:
    """Refuse columns that pick the same rows of one table, unless they give their words the same codes."""
    first_users: dict[tuple[int, int], str] = {}
    for place, column in _columns_by_place(schema).items():
        for lookup in lookups.get(place, ()):
            if lookup.table is None or lookup.offset is None:
                continue
            first = first_users.setdefault((id(lookup.table), lookup.offset), column)
            if schema.categories[first] != schema.categories[column]:
                raise UsageError(
                    f"columns {first!r} and {column!r} share the rows of one Embedding, but have different words; "
                    "list the same words for both in data.categories, or give each column an Embedding of its own"
                )


def _columns_by_place(schema: Schema) -> dict[int, str]:
    return {place: column for column, places in schema.category_places().items() for place in places}
