"""The card and the graphs travel as zlib streams."""

import zlib

from tierfed.errors import ProtocolError


def deflate(contents: bytes) -> bytes:
    return zlib.compress(contents, 9)


def inflate(blob: bytes, most: int) -> bytes:
    """Unpack one whole zlib stream of at most `most` bytes, or raise ProtocolError."""
    stream = zlib.decompressobj()
    try:
        contents = stream.decompress(blob, most + 1)
    except zlib.error as error:
        raise ProtocolError(f"a blob is not a zlib stream ({error})") from error
    if len(contents) > most or not stream.eof or stream.unused_data:
        raise ProtocolError(f"a zlib stream is cut short, padded, or unpacks to over {most:,} bytes")
    return contents
