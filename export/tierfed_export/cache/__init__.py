"""Keeping exports between commands. Nothing here loads torch, unless an export has to be made."""
