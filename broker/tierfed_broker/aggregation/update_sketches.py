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
"""The number of sums in a sketch. A cosine is then right to about 0.06."""
MEMORY = 0.9
"""The share of the fleet's direction that is kept from one round to the next."""
EXPLORATION = 0.2
"""The share of a layer's odds that does not depend on how much of it was sent."""


def sketch(coordinates: Indices, values: Array) -> Floats:
    """Return the count sketch of the values at those coordinates."""
    buckets = mix(coordinates.astype(np.uint32)) % (2 * SKETCH)  # The upper half stands for a minus sign.
    sums = np.bincount(buckets, values, 2 * SKETCH)
    return np.subtract(sums[:SKETCH], sums[SKETCH:], dtype=np.float32)


@dataclass(frozen=True)
class UpdateSketches:
    """Summaries of each device's last update and of the fleet's direction, for selection and compression."""

    job: Job
    model: Model
    arrays: dict[str, Floats]
    """The summaries by name. They are part of the gateway's saved state, and are updated in place."""

    @property
    def _scores_diversity(self) -> bool:
        return self.job.scored and self.job.score.diversity > 0

    def left_by(self, update: Update) -> dict[str, Floats]:
        """Return what to add to `arrays` if the update is used: its sketch, and the share of each layer sent."""
        summaries = {}
        change = update.change
        model = self.model
        if self._scores_diversity or self.job.round.selection == "fedcg":
            coordinates = update.submodel.placement(model).locate(change.indices)
            summaries[f"sketch/{update.device}"] = sketch(coordinates, change.values)
        if self.job.compress.curvature:
            layers = slices.layer_of_each(model, model.tier(update.submodel.tier))
            count = len(model.layers)
            sent = np.bincount(layers[change.positions], minlength=count)[:count]
            sizes = np.bincount(layers, minlength=count)[:count]
            summaries[f"sent/{update.device}"] = np.divide(sent, np.maximum(sizes, 1), dtype=np.float32)
        return summaries

    def follow(self, change: Array, active: Mask) -> None:
        """Take in a round's average change. Each tier has the direction of its own coordinates."""
        if not self._scores_diversity:
            return
        whole = np.where(active, change, 0)
        for tier in self.model.tiers:
            coordinates = slices.prefix(self.model, tier)
            new = sketch(coordinates, whole[coordinates])
            name = f"direction/{tier.name}"
            self.arrays[name] = MEMORY * self.arrays.get(name, new) + (1 - MEMORY) * new

    def sketch_of(self, device: str) -> Floats | None:
        """Return the sketch of a device's last update, if there is one."""
        return self.arrays.get(f"sketch/{device}")

    def diversity(self, device: str, tier: str) -> float:
        """Return one minus the cosine of a device's last update with the fleet's direction, up to 1; 0.5 if unknown."""
        if self.job.slicing.units != "prefix":
            tier = self.model.tiers[0].name
        own = self.sketch_of(device)
        direction = self.arrays.get(f"direction/{tier}")
        if own is None or direction is None:
            return 0.5
        norms = np.linalg.norm(own) * np.linalg.norm(direction)
        if not norms:
            return 0.5
        cosine = float(own @ direction / norms)
        return min(max(1 - cosine, 0.0), 1.0)

    def layers_to_curve(self, device: str, rng: np.random.Generator) -> list[int]:
        """Draw the layers whose curvature a device measures, favouring those of which it sent most last time."""
        model = self.model
        tier = model.tiers[-1]
        layer_of_weight = slices.layer_of_each(model, tier)
        fixed = frozen(model, tier)
        if fixed is not None:
            layer_of_weight = layer_of_weight[~fixed]
        trainable = np.flatnonzero(np.bincount(layer_of_weight)[: len(model.layers)])
        if not len(trainable):
            return []
        sent = self.arrays.get(f"sent/{device}", np.ones(len(model.layers)))[trainable] + np.float64(1e-30)
        odds = (1 - EXPLORATION) * sent / sent.sum() + EXPLORATION / len(trainable)
        count = min(self.job.compress.curvature, len(trainable))
        return sorted(rng.choice(trainable, count, replace=False, p=odds).tolist())
