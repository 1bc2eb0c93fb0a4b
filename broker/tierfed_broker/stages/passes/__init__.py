"""The stages in which devices send sums that are the same however the fleet's data is split.

They give each tier exact batch-norm statistics and a solved head, and they train a fleet whose classes are skewed.
"""
