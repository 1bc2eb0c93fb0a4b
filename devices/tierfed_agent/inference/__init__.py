"""Predicting with a finished model."""
