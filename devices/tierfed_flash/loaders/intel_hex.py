"""Intel HEX, which carries several regions in one file that every debugger reads."""

import struct
from collections.abc import Iterable

from tierfed_flash.loaders.images import Part

_DATA = 0
_END = 1
_UPPER_ADDRESS = 4
_LINE = 32


def encode(parts: Iterable[Part]) -> bytes:
    """Encode the parts as one Intel HEX file.

    Parts start at multiples of 32, and are padded to them: some flash takes only whole words.
    """
    records = []
    upper = None
    for part in parts:
        for offset in range(0, len(part.contents), _LINE):
            high, low = divmod(part.address + offset, 1 << 16)
            if high != upper:
                upper = high
                records.append(_record(_UPPER_ADDRESS, 0, struct.pack(">H", upper)))
            records.append(_record(_DATA, low, part.contents[offset : offset + _LINE].ljust(_LINE, b"\xff")))
    return "".join([*records, _record(_END, 0, b"")]).encode()


def _record(kind: int, address: int, data: bytes) -> str:
    record = struct.pack(">BHB", len(data), address, kind) + data
    return f":{record.hex().upper()}{-sum(record) % 256:02X}\n"
