"""Updates from older weights: FedBuff's discount (Nguyen et al., 2022) and FedAsync's mixing (Xie et al., 2019)."""

from dataclasses import replace

from tierfed.card import Model
from tierfed.compression import codec
from tierfed.job.tables.server import ServerTable
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Update


def discount(age: int, settings: ServerTable) -> float:
    """Return the factor on an update whose starting weights are `age` versions old."""
    return float((1 + age) ** -settings.staleness)


def aged(update: Update, age: int, base: Floats, current: Floats, model: Model, settings: ServerTable) -> Update:
    """Return the update, discounted for its age. Under FedAsync it then leads from `current` to the device's weights.

    The discount scales the change and not the divisor, which would undo it whenever all updates are old.
    """
    scale = update.scale * discount(age, settings)
    if settings.mode != "per-arrival":
        return replace(update, scale=scale)
    placement = update.submodel.placement(model)
    toward = placement.take(base) - placement.take(current) + update.change.dense()
    change = codec.Sparse(len(toward), slice(None), toward)
    return replace(update, change=change, scale=scale * settings.mixing)
