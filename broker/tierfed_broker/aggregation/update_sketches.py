"""What the gateway remembers of past updates, in about a kilobyte for each device.

A count sketch adds each entry, with a sign, into one of a few sums that its coordinate decides. Angles and distances
between sketches estimate those between the updates.
"""

from dataclasses import dataclass

import numpy as np

from tierfed.card import Model
from tierfed.job import Job
from tierfed.submodels import slices
from tierfed.submodels.extraction import frozen, mix
from tierfed.util.arrays import Array, Floats, Indices, Mask
from tierfed_broker.aggregation import Update

SKETCH = 256
"""A cosine is then right to about 0.06."""
MEMORY = 0.9
"""Of the fleet's direction, from round to round."""
EXPLORATION = 0.2
"""The share of a layer's odds that does not depend on how much of it was sent."""


def sketch(coordinates: Indices, values: Array) -> Floats:
    sums = np.bincount(mix(coordinates.astype(np.uint32)) % (2 * SKETCH), values, 2 * SKETCH)
    return np.subtract(sums[:SKETCH], sums[SKETCH:], dtype=np.float32)


@dataclass(frozen=True)
class UpdateSketches:
    job: Job
    model: Model
    arrays: dict[str, Floats]
    """Part of the gateway's state, and updated in place."""

    @property
    def _diverse(self) -> bool:
        return self.job.scored and self.job.score.diversity > 0

    def left_by(self, update: Update) -> dict[str, Floats]:
        """What to add to `arrays` if the update is used."""
        found = {}
        change = update.change
        model = self.model
        if self._diverse or self.job.round.selection == "fedcg":
            coordinates = update.submodel.coordinates(model)[change.positions]
            found[f"sketch/{update.device}"] = sketch(coordinates, change.values)
        if self.job.compress.curvature:
            layers = slices.layer_of_each(model, model.tier(update.submodel.tier))
            count = len(model.layers)
            sent, sizes = (np.bincount(some, minlength=count)[:count] for some in (layers[change.positions], layers))
            found[f"sent/{update.device}"] = np.divide(sent, np.maximum(sizes, 1), dtype=np.float32)
        return found

    def follow(self, change: Array, active: Mask) -> None:
        """Take in a round's average change. Each tier has the direction of its own coordinates."""
        if not self._diverse:
            return
        whole = np.zeros(len(active), np.float32)
        whole[active] = change
        for tier in self.model.tiers:
            coordinates = slices.prefix(self.model, tier)
            new = sketch(coordinates, whole[coordinates])
            name = f"direction/{tier.name}"
            self.arrays[name] = MEMORY * self.arrays.get(name, new) + (1 - MEMORY) * new

    def sketch_of(self, device: str) -> Floats | None:
        return self.arrays.get(f"sketch/{device}")

    def diversity(self, device: str, tier: str) -> float:
        """One minus the cosine between its last update and the fleet's direction, up to 1. Unknown is a half."""
        tier = tier if self.job.slicing.units == "prefix" else self.model.tiers[0].name
        own = self.sketch_of(device)
        direction = self.arrays.get(f"direction/{tier}")
        if own is None or direction is None or not (size := np.linalg.norm(own) * np.linalg.norm(direction)):
            return 0.5
        return min(max(1 - float(own @ direction / size), 0.0), 1.0)

    def layers_to_curve(self, device: str, rng: np.random.Generator) -> list[int]:
        """Drawn at odds that favour those of which the device sent most last time."""
        model = self.model
        tier = self.model.tiers[-1]
        owners = slices.layer_of_each(model, tier)
        fixed = frozen(model, tier)
        layers = np.flatnonzero(np.bincount(owners if fixed is None else owners[~fixed])[: len(model.layers)])
        if not len(layers):
            return []
        sent = self.arrays.get(f"sent/{device}", np.ones(len(model.layers)))[layers] + np.float64(1e-30)
        odds = (1 - EXPLORATION) * sent / sent.sum() + EXPLORATION / len(layers)
        return sorted(rng.choice(layers, min(self.job.compress.curvature, len(layers)), replace=False, p=odds).tolist())
