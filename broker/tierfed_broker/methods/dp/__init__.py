"""Differential privacy: clipping and noise, and charging the privacy budget."""
