"""What a gateway remembers of its job's settings, and of each change to them."""

from msgspec import Struct, field


class Change(Struct, kw_only=True):
    """One key of the job that took another value. Values are written as JSON, and None means that it had none."""

    key: str
    old: str | None
    new: str | None
    round: int
    """The number of rounds that were done when it changed."""
    by: str
    """What changed it: "an order" or "a restart"."""

    def __str__(self) -> str:
        return f"{self.key}: {self.old or 'unset'} -> {self.new or 'unset'}"


class Settings(Struct, kw_only=True):
    """The operator's settings. The stored bundle holds them too, and that copy outlives a restored version."""

    in_force: tuple[str, ...] = ()
    """Each `key=value` that lies over the bundle's job, from an order or from `--set`."""
    at_start: tuple[str, ...] | None = None
    """The settings that the broker's last command gave. A state of format 1 does not say."""
    changes: list[Change] = field(default_factory=list)
    """The latest changes, oldest first."""
