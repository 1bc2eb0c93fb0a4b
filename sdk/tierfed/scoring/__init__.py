"""Scoring a model, from sums that add up over batches and devices. Gateways, devices and release all use these."""

from tierfed.scoring.score import Score
from tierfed.scoring.sums import BATCH, MAX_TALLY_BYTES, Predict, Tally, tally

__all__ = ["BATCH", "MAX_TALLY_BYTES", "Predict", "Score", "Tally", "tally"]
