"""The header that settings and samples share. `ports/common/tf_seal.c` checks it."""

import struct
import zlib

HEADER = struct.Struct("<4sIII")


def sealed(magic: bytes, version: int, body: bytes) -> bytes:
    """Put the header before a body: the magic, the version, the body's length and its CRC-32."""
    return HEADER.pack(magic, version, len(body), zlib.crc32(body)) + body
