"""The settings that an operator has laid over the bundle's job."""

from msgspec import Struct


class Settings(Struct, kw_only=True):
    """What a gateway remembers of its settings."""
