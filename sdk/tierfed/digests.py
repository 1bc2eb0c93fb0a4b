"""The name of a blob, which is also its checksum."""

from hashlib import sha256

from tierfed.card import Blob

DIGEST_BYTES = 8


def digest(contents: bytes | bytearray | memoryview) -> str:
    """Return the start of the contents' SHA-256, in hexadecimal."""
    return sha256(contents).digest()[:DIGEST_BYTES].hex()


def describe(contents: bytes) -> Blob:
    """Return the digest and size of these contents."""
    return Blob(digest=digest(contents), size=len(contents))
