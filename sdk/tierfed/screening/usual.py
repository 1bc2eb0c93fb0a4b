"""What a job's inputs usually look like. Export learns it from the data at hand, and a gateway from its fleet."""

from tierfed.util.record import Record


class UsualBand(Record, frozen=True, kw_only=True, array_like=True):
    """How the devices read in one band of channels, in scaled values."""

    centre: float
    """The median of their means."""
    drift: float
    """How far from that the means of the outer devices lie."""
    spread: float
    """The median of their standard deviations."""
    narrow: float
    """The standard deviation of the quieter devices."""
    wide: float
    """The standard deviation of the louder devices."""


class Usual(Record, frozen=True, kw_only=True):
    """What the inputs of a typical device look like, against which each device's survey is compared."""

    bands: tuple[UsualBand | None, ...]
    """An entry for each band of channels. A regression has a further one for its targets."""
    classes: tuple[float, ...] = ()
    """Each class's share of a typical device's samples."""
    limit: float = 0.0
    """The magnitude beyond which a scaled input is taken for a glitch. Zero sets no limit."""
