"""Carrying a board's serial line to an MQTT broker."""
