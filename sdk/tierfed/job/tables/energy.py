"""The `[energy]` table: what training may cost a device."""

from typing import Annotated

from pydantic import Field

from tierfed.job.fields import Number, Positive, Share, Table, Windows

Celsius = Annotated[float, Field(ge=-60, le=150), Number]


class EnergyTable(Table):
    """The `[energy]` table limits what training may cost a device in charge, heat and data."""

    budget: Positive | None = None
    """The most joules that one task may take from a battery."""
    favour: Annotated[float, Field(ge=1, le=1e6), Number] = 4.0
    """The odds of a device on mains, a charger or spare sunshine, against a full battery's 1."""
    step_down: bool = True
    """A hot or low device, or one short of energy or data, trains a narrower tier or fewer steps."""
    low: Share = 0.05
    """A battery is low within this much of the reserve."""
    hot: Celsius = 80.0
    """The temperature from which a device counts as hot, in degrees Celsius."""
    too_hot: Celsius = 90.0
    """The temperature from which a device is passed over."""
    hold_for_night: bool = True
    """A solar device keeps, above the reserve, what it will draw until the sun carries it again."""
    only_charging: bool = False
    """Only devices on mains, a charger or spare sunshine train."""
    quiet_hours: Windows = ()
    """Times of day, at the gateway, when no task is given."""
    data_cap: Positive | None = None
    """Megabytes a day for each device, up and down together."""
