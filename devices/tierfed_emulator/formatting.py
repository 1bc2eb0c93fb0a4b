"""Seconds, joules and shares as a person reads them."""

_TIME_UNITS = ((2 * 86400, 86400, "days"), (2 * 3600, 3600, "h"), (300, 60, "min"), (0, 1, "s"))


def time_unit(seconds: float) -> tuple[float, str]:
    """Choose the unit in which to show a duration, and return its length in seconds and its name."""
    return next((size, name) for least, size, name in _TIME_UNITS if seconds >= least)


def duration(seconds: float) -> str:
    size, name = time_unit(seconds)
    return f"{seconds / size:.1f} {name}"


def energy(joules: float | None) -> str:
    if joules is None:
        return "-"
    if joules >= 10_000:
        return f"{joules / 1000:,.1f} kJ"
    if joules >= 100:
        return f"{joules:,.0f} J"
    return f"{joules:.3g} J"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
