"""Carrying out a task: training, calibrating, evaluating and compressing."""
