"""Secure aggregation, under which the gateway sees only the sum of a round's updates."""
