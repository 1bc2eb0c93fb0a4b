"""Carrying packets between the gateway and its devices, on a virtual clock or over MQTT."""
