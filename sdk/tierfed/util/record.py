"""The base of what is stored or sent as JSON."""

from typing import Self

import msgspec


class Record(msgspec.Struct, frozen=True):
    """Data that programs write for each other. Devices read it, and msgspec spares them pydantic's 10 MB."""

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, contents: bytes | str) -> Self:
        """Read a record from JSON, or raise ValueError. Unknown fields are ignored."""
        return msgspec.json.decode(contents, type=cls)
