"""The kinds of value that a job's keys take."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tierfed.util.names import check_id, check_tier_name
from tierfed.util.time_of_day import check_window


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _supported_bits(bits: int) -> int:
    if bits not in (*range(1, 9), 32):
        raise ValueError("must be 1 to 8, or 32 for unquantized values")
    return bits


Many = BeforeValidator(_listed)
"""Lets a single value stand for a list of one."""
Number = BeforeValidator(_not_a_switch)
"""Refuses true and false, which pydantic would take for 1 and 0."""
Count = Annotated[int, Field(ge=1), Number]
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
BelowOne = Annotated[float, Field(ge=0, lt=1), Number]
Share = Annotated[float, Field(ge=0, le=1), Number]
Portion = Annotated[float, Field(gt=0, le=1), Number]
Bits = Annotated[int, AfterValidator(_supported_bits), Number]
DeviceId = Annotated[str, AfterValidator(check_id)]
Windows = Annotated[tuple[Annotated[str, AfterValidator(check_window)], ...], Many]
TierName = Annotated[str, AfterValidator(check_tier_name)]


class Table(BaseModel):
    """The base of a job file's tables. A table is frozen, and refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )
