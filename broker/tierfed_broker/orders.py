"""What an operator can tell a gateway. As JSON, an order is `{"order": "exclude", "device": "pi-3"}`."""

from msgspec import Struct

__all__ = ["Backup", "Exclude", "Include", "Pause", "Promote", "Resume", "Rollback", "Spent", "Switch"]


class _Order(Struct, frozen=True, tag_field="order", tag=str.lower, forbid_unknown_fields=True):
    """The base of all orders. In JSON, the key `order` holds the name of the class in lower case."""


class Pause(_Order, frozen=True):
    """Give no more tasks. The open round runs to its end."""


class Resume(_Order, frozen=True):
    """Give tasks again."""


class Exclude(_Order, frozen=True):
    """Never choose this device."""

    device: str


class Include(_Order, frozen=True):
    """End a device's exclusion or quarantine, and overrule any doubt about its data."""

    device: str


class Promote(_Order, frozen=True):
    """Hand out the newest version's models that were held back."""

    tier: str | None = None
    """The tier to promote; by default all of them."""


class Rollback(_Order, frozen=True):
    """Hand out an earlier version, and train on from it."""

    round: int | None = None
    """The version's round; by default the promoted version before the present one."""


class Backup(_Order, frozen=True):
    """Copy the state to a new folder, on which a broker can start."""

    folder: str


class Switch(_Order, frozen=True):
    """Run another bundle, or the same with other settings. Devices need no reflashing."""

    bundle: str | None = None
    """The folder of the bundle to run; by default the present one stays."""
    settings: tuple[str, ...] = ()
    """Each `key=value` to lay over the bundle's job."""
    unset: tuple[str, ...] = ()
    """Keys that go back to the bundle's own values. Every other setting stays."""


class Spent(_Order, frozen=True):
    """State all that differential privacy has cost these devices' data, when the ledger is lost or is too low."""

    epsilon: float


Order = Pause | Resume | Exclude | Include | Promote | Rollback | Backup | Switch | Spent
