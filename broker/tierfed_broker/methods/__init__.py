"""Variations on the plain round. `assembly.py` chooses those that a job needs."""
