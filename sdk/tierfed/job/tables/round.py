"""The `[round]` table: who trains in a round, when it closes, and how its updates are weighted."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tierfed.job.fields import (
    BelowOne,
    Count,
    DeviceId,
    Many,
    NonNegative,
    Number,
    Portion,
    Positive,
    Table,
)
from tierfed.util.names import suggest

SELECTIONS = ("battery", "random", "stratified", "oort", "hetero-select", "fedcg", "poisson")
"""The names of the built-in selection policies. The gateway has the function for each."""


def names_a_function(text: str) -> bool:
    """Say whether the text has the form `file.py:name` or `package.module:name`."""
    place, _, name = text.rpartition(":")
    is_place = place.endswith(".py") or all(part.isidentifier() for part in place.split("."))
    return is_place and place.isprintable() and name.isidentifier()


def _a_selection(text: str) -> str:
    if text in SELECTIONS or names_a_function(text):
        return text
    own = 'write your own as "policy.py:name" or "package.module:name"'
    raise ValueError(own if ":" in text or "." in text else f"{own}, or name one of ours; {suggest(text, SELECTIONS)}")


class RoundTable(Table):
    """The `[round]` table says who trains in a round, when the round closes, and how its updates are weighted."""

    devices: Count = 10
    """The cohort: how many devices train in a round."""
    selection: Annotated[str, AfterValidator(_a_selection)] = "battery"
    """How the cohort is drawn: `"battery"`, `"random"`, `"stratified"`, `"oort"`, `"hetero-select"`, `"fedcg"`,
    `"poisson"`, or your own policy as `file.py:name` or `package.module:name`.
    """
    reserve: BelowOne = 0.2
    """Training never takes a battery below this share of its charge."""
    quorum: Count | None = None
    """The fewest updates that make a round. By default half of the devices chosen, rounded up."""
    deadline: Annotated[Positive, Field(le=1e7)] = 120.0
    """Seconds after which a round closes."""
    interval: Annotated[NonNegative, Field(le=1e7)] = 0.0
    """The least seconds from the start of one round to the start of the next."""
    pace: Positive | None = None
    """Seconds that a task is planned to take. By default, and at most, 70% of the deadline."""
    keep_up: Portion = 1.0
    """Slower devices take fewer steps, to end with the quickest such share of the cohort."""
    close_at: Portion = 1.0
    """A round closes once this share of the expected work has arrived."""
    per_tier: Annotated[int, Field(ge=0), Number] = 1
    """A round does not close early while a tier with fewer updates than this may still send one."""
    over_select: Annotated[float, Field(ge=1, le=10), Number] = 1.0
    """So many times `devices` are chosen, and the round closes with the first `devices` updates."""
    max_wait: Count | None = None
    """Under `"battery"`, a device goes first after so many draws without it. By default four times its fair wait."""
    exclude: Annotated[tuple[DeviceId, ...], Many] = ()
    """Devices that are never chosen."""
    weighting: Literal["samples", "equal", "work", "fednova", "score"] = "samples"
    """An update's weight in the average."""
    shares: dict[str, Positive] = {}
    """Each tier's fixed share of the average, in place of the sum of its updates' weights."""
    masked_rows: bool = True
    """Average each output row of the last layer over only the devices that have its label."""
    report_every: Annotated[float, Field(ge=0.1, le=86400), Number] = 30.0
    """Seconds between a device's reports."""
    report_slowdown: Annotated[Count, Field(le=1000)] = 10
    """While nothing changes, a device sends only one report in so many."""
    evaluate_every: Count | None = None
    """Rounds between scores."""

    @model_validator(mode="after")
    def _quorum_can_be_met(self) -> Self:
        if self.quorum and self.quorum > self.devices:
            raise ValueError(f"a quorum of {self.quorum} cannot be met by {self.devices} devices; lower it")
        return self

    @property
    def has_own_policy(self) -> bool:
        return self.selection not in SELECTIONS
