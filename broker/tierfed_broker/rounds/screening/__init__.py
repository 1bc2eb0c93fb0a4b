"""Bounding what one faulty device can do to all that a fleet pools."""
