"""Updates from older weights: FedBuff's discount (Nguyen et al., 2022) and FedAsync's mixing (Xie et al., 2019)."""

from dataclasses import replace

from tierfed.card import Model
from tierfed.compression import codec
from tierfed.job.tables.server import ServerTable
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Update


def discount(age: int, settings: ServerTable) -> float:
    return float((1 + age) ** -settings.staleness)


def aged(update: Update, age: int, base: Floats, current: Floats, model: Model, settings: ServerTable) -> Update:
    """The discount scales the change and not the divisor, which would undo it whenever all updates are old."""
    scale = update.scale * discount(age, settings)
    if settings.mode != "per-arrival":
        return replace(update, scale=scale)
    coordinates = update.submodel.coordinates(model)
    toward = base[coordinates] - current[coordinates] + update.change.dense()
    return replace(update, change=codec.decode(codec.encode(toward), len(toward)), scale=scale * settings.mixing)
