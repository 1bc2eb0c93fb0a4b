"""An upload: named sections in one blob, and what the sections of a task's result hold."""

import struct
from collections.abc import Mapping
from typing import cast

import numpy as np
from msgspec.structs import replace

from tierfed.compression.deflate import deflate, inflate
from tierfed.errors import ProtocolError
from tierfed.scoring import Tally
from tierfed.scoring.classes import MOST_BINS_SENT, ClassCounts, bins_to_send
from tierfed.scoring.histogram import Histogram
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Floats, Mask

UPDATE = "update"
LABELS = "labels"
TALLY = "tally"
RANGES = "ranges"
MEANS = "means"
SQUARES = "squares"
WITHIN = "within"
SHARES = "shares"
INPUTS = "inputs"
GUESSES = "guesses"
CLASSES = "classes"
SCORES = "scores"
COUNTS = "counts"
FIT = "fit"
MAX_SECTIONS = 32
LARGEST_DIVISOR = 1e15
_FRAME = struct.Struct("<BI")  # the lengths of the name and the contents
_COUNT = struct.Struct("<I")
_CLASSES = struct.Struct("<BB")  # the base-2 logarithm of the bins, and the bytes of one count
_DEFLATED = 0
"""In place of the bytes of one count, this says that counts of four bytes follow, deflated."""


def norm_section(tier: str) -> str:
    """Return the name of the section with a tier's batch-norm statistics."""
    return f"norm/{tier}"


def features_section(tier: str) -> str:
    """Return the name of the section with the sums of a tier's features."""
    return f"features/{tier}"


def sum_sections(group: str) -> tuple[str, str]:
    """Return the names of the sections with a child gateway's mean change and its divisors.

    They are of one tier's devices, or with an empty `group` of all.
    """
    return f"mean/{group}", f"divisors/{group}"


def encode_divisors(divisors: Floats) -> bytes:
    return deflate(divisors.astype("<f4").tobytes())


def divisors_size(length: int) -> int:
    """Return the most bytes that so many divisors can take."""
    return 4 * length + length // 100 + 64


def decode_divisors(section: bytes, length: int) -> Floats:
    contents = inflate(section, 4 * length)
    if len(contents) != 4 * length:
        raise ProtocolError(f"the divisors are not those of {length:,} weights")
    divisors = np.frombuffer(contents, "<f4")
    if not ((divisors >= 0) & (divisors <= LARGEST_DIVISOR)).all() or not divisors.any():
        raise ProtocolError("the divisors are negative, too large, or all zero")
    return divisors


def framed_size(name: str, size: int) -> int:
    """Return the bytes that a section takes in an upload, with its header and name."""
    return _FRAME.size + len(name) + size


def pack(sections: Mapping[str, bytes]) -> bytes:
    """Join named sections into one blob."""
    return b"".join(_FRAME.pack(len(name), len(data)) + name.encode() + data for name, data in sections.items())


def unpack(blob: bytes) -> dict[str, bytes]:
    """Split a blob into its named sections, or raise ProtocolError."""
    sections: dict[str, bytes] = {}
    at = 0
    while at < len(blob):
        if at + _FRAME.size > len(blob) or len(sections) == MAX_SECTIONS:
            raise ProtocolError("the upload has a broken section header, or too many sections")
        name_length, size = _FRAME.unpack_from(blob, at)
        start = at + _FRAME.size + name_length
        name = blob[at + _FRAME.size : start].decode("latin-1")
        at = start + size
        if at > len(blob) or name in sections:
            raise ProtocolError("the upload has a section that is cut short or repeated")
        sections[name] = aligned(memoryview(blob)[start:at]) if name == UPDATE else blob[start:at]
    return sections


def aligned(vector: bytes | memoryview) -> bytes:
    """Copy an encoded vector to where it ends on a multiple of four bytes.

    Any float32 values are its end, so they are then used where they lie. The result is a view, which reads as bytes do.
    """
    padding = -len(vector) % 4
    return cast(bytes, memoryview(b"".join([bytes(padding), vector]))[padding:])


def labels_size(classes: int) -> int:
    return (classes + 7) // 8


def encode_labels(labels: Mask) -> bytes:
    return np.packbits(labels).tobytes()


def decode_labels(section: bytes, classes: int) -> Mask:
    if len(section) != labels_size(classes):
        raise ProtocolError(f"the label mask does not have {classes} classes")
    return np.unpackbits(np.frombuffer(section, np.uint8), count=classes).view(bool)


def norm_size(channels: int) -> int:
    return _COUNT.size + 8 * channels


def encode_norm(statistics: NormStatistics, brief: bool = False) -> bytes:
    """Encode batch-norm statistics. If `brief`, the moments are bfloat16: each float32, rounded to its upper half."""
    moments = statistics.moments.astype("<f4")
    halves = ((moments.view("<u4") + 0x8000) >> 16).astype("<u2")
    return _COUNT.pack(statistics.samples) + (halves if brief else moments).tobytes()


def decode_norm(section: bytes, channels: int, most_samples: int) -> NormStatistics:
    """Decode and check batch-norm statistics. The section's size tells float32 from bfloat16."""
    if len(section) == _COUNT.size + 4 * channels:
        halves = np.frombuffer(section, "<u2", offset=_COUNT.size)
        section = section[: _COUNT.size] + (halves.astype("<u4") << 16).tobytes()
    if len(section) != norm_size(channels):
        raise ProtocolError(f"the norm statistics do not have {channels} channels")
    (samples,) = _COUNT.unpack_from(section)
    moments = np.frombuffer(section, "<f4", offset=_COUNT.size).reshape(2, channels)
    if not 0 < samples <= most_samples or not np.isfinite(moments).all() or (moments[1] < 0).any():
        raise ProtocolError("the norm statistics are not finite, or not possible")
    return NormStatistics(samples, moments)


def classes_size(classes: int) -> int:
    """Return the most bytes that the counts by class can take."""
    plain = 4 * classes * (classes + 2 * MOST_BINS_SENT)
    return _CLASSES.size + plain + plain // 100 + 64


def encode_tally(tally: Tally, by_class: bool) -> dict[str, bytes]:
    """Return the sections for a tally: its sums and, if `by_class`, its counts by class."""
    sections = {TALLY: tally.encode()}
    if by_class and tally.classes:
        counts = tally.classes.coarsened(bins_to_send(len(tally.classes.confusion)))
        header = _CLASSES.pack(counts.bins.bit_length() - 1, _DEFLATED)
        sections[CLASSES] = header + deflate(np.rint(counts.rows()).astype("<u4").tobytes())
    return sections


def decode_tally(sections: Mapping[str, bytes], classes: int) -> Tally:
    try:
        tally = Tally.decode(sections.get(TALLY, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed tally: {error}") from error
    if SCORES in sections:
        tally = _with_scores(tally, sections[SCORES])
    if CLASSES not in sections:
        return tally
    counts = _decode_classes(sections[CLASSES], classes)
    # A child gateway's counts have been rounded, each by up to a half.
    if max(counts.confusion.sum(), counts.odds.sum(axis=(1, 2)).max()) > 2 * tally.count + classes**2:
        raise ProtocolError("the counts by class are of more samples than the tally")
    return replace(tally, classes=counts)


def _with_scores(tally: Tally, section: bytes) -> Tally:
    """Add the anomaly scores that a client has sent as a section, and not within its JSON."""
    try:
        scores = Histogram.unpack(section)
    except ValueError as error:
        raise ProtocolError(f"malformed scores: {error}") from error
    if scores.count != tally.count:
        raise ProtocolError("the tally does not have one score for each sample")
    return replace(tally, scores=scores)


def _decode_classes(section: bytes, classes: int) -> ClassCounts:
    log_bins, count_size = _CLASSES.unpack_from(section.ljust(_CLASSES.size, b"\xff"))
    if 2**log_bins > MOST_BINS_SENT or count_size not in (_DEFLATED, 2, 4):
        raise ProtocolError("the counts by class have a broken header")
    is_deflated = count_size == _DEFLATED
    if is_deflated:
        count_size = 4
    size = count_size * classes * (classes + 2 * 2**log_bins)
    contents = section[_CLASSES.size :]
    if is_deflated:
        contents = inflate(contents, size)
    if len(contents) != size:
        raise ProtocolError(f"the counts by class are not those of {classes} classes")
    return ClassCounts.from_rows(np.frombuffer(contents, f"<u{count_size}").reshape(classes, -1))


def ranges_size(activations: int) -> int:
    return 8 * activations


def encode_ranges(ranges: Floats) -> bytes:
    return np.nan_to_num(ranges).astype("<f4").tobytes()


def decode_ranges(section: bytes, activations: int) -> Floats:
    if len(section) != ranges_size(activations):
        raise ProtocolError(f"the ranges are not those of {activations} activations")
    ranges = np.frombuffer(section, "<f4").reshape(2, activations)
    if not np.isfinite(ranges).all():
        raise ProtocolError("the ranges are not finite")
    return ranges
