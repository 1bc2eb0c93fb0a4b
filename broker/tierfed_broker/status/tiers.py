"""What the status says about each tier's models, and the versions that are kept."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from tierfed.scoring import Score

MOST_CLASSES_NAMED = 10

Head = Literal["trained", "solved"]


class TierStatus(Struct, kw_only=True):
    """One tier: its newest model, and the one that devices are offered."""

    width: float
    parameters: int
    version: int | None = None
    """The round of its newest usable model. A model with batch norm is usable once it has been calibrated."""
    score: Score = Score()
    """The score of that model, or of the newest one that was scored."""
    scored: int | None = None
    """The version that `score` is of."""
    promoted: int | None = None
    """The round of the model that devices are offered, and that `models/` holds."""
    promoted_score: Score = Score()
    """That model's own score, on the newest data on which it was scored."""
    first_score: Score | None = None
    """The score of a checkpoint, before round 1."""
    seconds: float | None = None
    """What its slowest task of a round has lately taken."""
    influence: float = 0.0
    """The sum, over its updates, of each one's L2 norm times its weight in the average."""
    head: Head = "trained"
    """Whether the newest model's last layer was trained, or solved from the devices' sums."""
    missing_classes: tuple[str, ...] = ()
    """The fleet's classes that it could not learn, since no device that has enough of them could run it."""


class Candidacy(Struct, kw_only=True):
    """One tier's model in a version."""

    round: int
    score: Score
    held_back: str | None = None
    """Why it was not promoted, or was withdrawn."""


class Version(Struct, kw_only=True):
    """The models as they stood when the job, or a cycle of it, ended."""

    round: int
    seconds: float
    tiers: dict[str, Candidacy]


def missing_class_lines(tiers: Mapping[str, TierStatus]) -> list[str]:
    """Return a sentence for each tier that could not learn some of the fleet's classes."""
    lines = []
    for name, tier in tiers.items():
        if missing := tier.missing_classes:
            more = f" and {len(missing) - MOST_CLASSES_NAMED} more" if len(missing) > MOST_CLASSES_NAMED else ""
            classes = f"{'class' if len(missing) == 1 else 'classes'} {', '.join(missing[:MOST_CLASSES_NAMED])}{more}"
            lines.append(f"{name} has not learnt {classes}: no device with enough such samples could run it")
    return lines
