"""A job that predicts the next rows of a series from those before."""

from collections.abc import Sequence

import numpy as np

from tierfed.data.csv.numbers import is_number
from tierfed.data.wording import listing
from tierfed.errors import UsageError
from tierfed.starter.guessing import tasks
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.excerpt import DAY, Column, Excerpt
from tierfed.starter.guessing.windows import usual_stretch, write_time

USUAL_HORIZON = 8
WINDOW_OVER_HORIZON = 3
SEASONS = (DAY, 7 * DAY, 365.25 * DAY)
"""In seconds."""
LONGEST_HORIZON = 96
FEWEST_READINGS = 8


def draft_forecast(draft: Draft, excerpt: Excerpt, series: Sequence[Column], inputs: Sequence[Column]) -> None:
    """Draft a forecast of the series, which are among the inputs."""
    names = listing([column.name for column in series])
    stretch = usual_stretch(excerpt, None)
    if stretch < FEWEST_READINGS:
        raise UsageError(
            f"{excerpt.paths[0]} has too few rows in order of time, and with no gap, to forecast {names}; "
            f"give at least {FEWEST_READINGS}, with the oldest first"
        )
    # A window and its horizon take at most a quarter of a stretch, so that some can be held out.
    horizon = max(1, min(_season(excerpt) or USUAL_HORIZON, int(stretch / 4 / (WINDOW_OVER_HORIZON + 1))))
    window = WINDOW_OVER_HORIZON * horizon
    draft.guess("data.window", window, "the past rows in a sample. Change input with it")
    draft.guess("data.stride", 1, "the rows from one window to the next")
    write_time(draft, excerpt)
    tasks.use_model(draft, "mlp", [len(inputs), window], "columns, and the rows of a window")
    draft.guess("model.task", "regression", "a forecast. For anomalies, run init with --label none")
    draft.guess("model.outputs", [horizon, len(series)], "the rows ahead to predict, and the columns in label")
    draft.say(f"The task is a forecast of {names}: {horizon} ahead, from the {window} rows before.")


def _season(excerpt: Excerpt) -> int | None:
    """Count the rows in a day, a week or a year, whichever first has several, if the times are dates."""
    if not excerpt.time or is_number(excerpt.time.spellings[0]):
        return None
    steps = np.diff(excerpt.times[excerpt.order])
    if not (steps > 0).any():
        return None
    rows = (round(season / np.median(steps[steps > 0])) for season in SEASONS)
    return next((count for count in rows if 4 <= count <= LONGEST_HORIZON), None)
