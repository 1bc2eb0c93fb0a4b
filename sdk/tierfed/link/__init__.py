"""The MQTT client that gateways and devices use, with its addresses and credentials."""

from tierfed.link.address import Server

__all__ = ["Server"]
