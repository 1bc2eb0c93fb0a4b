"""The name of a blob, which is also its checksum."""

from hashlib import sha256

from tierfed.card import Blob
from tierfed.util.joined import Joined

DIGEST_BYTES = 8


def digest(contents: bytes | bytearray | memoryview) -> str:
    """Return the start of the contents' SHA-256, in hexadecimal."""
    return sha256(contents).digest()[:DIGEST_BYTES].hex()


def describe(contents: bytes | Joined) -> Blob:
    """Return the digest and size of these contents."""
    hashed = sha256()
    for piece in contents.pieces if isinstance(contents, Joined) else [contents]:
        hashed.update(piece)
    return Blob(digest=hashed.digest()[:DIGEST_BYTES].hex(), size=len(contents))
