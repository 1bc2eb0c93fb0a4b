"""The memory that an agent needs for what a job does beside plain local steps. `Tier.ram` has that of the steps.

The bytes for each weight are peaks that were measured, and `benchmarks/memory.py` holds the totals against real agents.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tierfed.card import Tier, beyond_allowance
from tierfed.job import Job

_FLOAT = 4
_FOR_EACH_VALUE_SENT = 34
"""Choosing and encoding the largest entries works on their positions, as int64."""
_TO_SEND_ALL = 8
"""Three copies of the update as bytes, less the residual that such a job does without."""
_FOR_TERNARY = 8
_FOR_MASKS = 38
_LEFT_BY_MASKS = 22
_MOST_LEFT_BY_MASKS = 30_000_000
"""Masking leaves freed arrays with malloc, which gives only the large ones back to the system."""
_FOR_CURVATURE = 28
_FOR_MOVING_SLICES = {"prefix": 0, "rolling": 10, "random": 40}
"""For each weight of the whole model, over which the residual then spreads."""
_FORWARD = 12
"""The weights as they came, with a solved head, and as the runtime arranges them. A residual may lie beside them."""
_FOR_EACH_PAIR_OF_FEATURES = 48


class Extras(NamedTuple):
    """The bytes that a job's codec and methods take at one tier."""

    held: int = 0
    """What lies beside all else."""
    upload: int = 0
    """The most that the agent holds while it makes the upload, by when the runtime has given back its memory."""

    @staticmethod
    def of(tier: Tier, tiers: Sequence[Tier], job: Job) -> "Extras":
        whole = max(each.parameters for each in (tier, *tiers))
        each = _FOR_CURVATURE if job.compress.curvature else 0
        if job.slicing.ordered_dropout:
            each += 2 * _FLOAT
        if job.is_personal:
            each += 4 * _FLOAT
        held = each * tier.parameters
        if job.train.gradient_rounds and job.model.task == "classification":
            # A gradient round runs the narrower tiers too, in part where a residual would otherwise lie.
            narrower = sum(other.parameters for other in tiers if other.width < tier.width)
            held += max(0, _FORWARD * narrower - _FLOAT * tier.parameters // 2)
        if tier.parameters < whole:
            held += _FOR_MOVING_SLICES[job.slicing.units] * whole
        upload = tier.vectors_ram + int(_for_encoding(job) * tier.parameters) + tier.constants_ram
        if job.privacy.secure_aggregation:
            upload += min(_LEFT_BY_MASKS * tier.parameters, _MOST_LEFT_BY_MASKS)
        return Extras(held, upload)

    def added_to(self, training: int) -> int:
        """Return the peak of a task whose plain local steps take so many bytes."""
        return max(training, beyond_allowance(self.upload)) + beyond_allowance(self.held)


def forward_ram(tier: Tier, batch: int, summed_features: int = 0) -> int:
    """Return the bytes that an agent needs to run a tier forward, and to sum the products of so many features."""
    # A forward pass lets go of each activation once the next is made.
    fixed = tier.constants_ram + tier.front_end_ram + batch * (tier.activation_bytes // 2)
    large = tier.vectors_ram + _FOR_EACH_PAIR_OF_FEATURES * summed_features**2
    return fixed + max(_FORWARD * tier.parameters, beyond_allowance(large))


def _for_encoding(job: Job) -> float:
    """Return the bytes for each weight that it takes to turn an update into an upload."""
    compress = job.compress
    if job.privacy.secure_aggregation:
        return _FOR_MASKS
    if compress.coding.lossless:
        return _TO_SEND_ALL
    if compress.codec == "qsgd":
        return 20 + 4 * compress.bits
    may_send_all = compress.schedule != "constant" or compress.cap != "none"
    density = 1.0 if may_send_all else compress.density
    return _FOR_EACH_VALUE_SENT * density + (_FOR_TERNARY if compress.codec == "ternary" else _FLOAT)
