"""Cutting a log, which has one reading a row, into the windows that a model takes."""
