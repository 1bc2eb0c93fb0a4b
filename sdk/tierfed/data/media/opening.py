"""Opening a set of clips or images as an array whose rows are decoded on demand."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.data.dataset import Remark
from tierfed.data.lazy import LazyArray, Rows
from tierfed.data.media import cache
from tierfed.data.media.formats import Decoder, UnreadableError, is_audio, mostly_audio
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats, Indices
from tierfed.util.lazy import needs_extra
from tierfed.util.names import printable

_RATES_COMPARED = 200


@dataclass(frozen=True, eq=False)
class Media:
    """The samples of those clips or images that could be read."""

    x: Rows
    """float32 `[kept, *input]`."""
    kept: Indices
    """Each sample's place among the files that were given."""
    remarks: tuple[Remark, ...]
    """Why each of the other files was skipped."""


class _Files:
    """A source that has a row for each file. It holds only their paths."""

    def __init__(self, decoder: Decoder, paths: Array) -> None:
        self.decoder = decoder
        self.paths = paths
        self.shape = (len(paths), *decoder.shape)
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, rows: Any, /) -> Floats:
        samples = np.empty((np.size(rows), *self.decoder.shape), np.float32)
        for place, path in enumerate(self.paths[np.ravel(rows)]):
            try:
                samples[place] = self.decoder.expand(cache.decoded(self.decoder, path))
            except (OSError, UnreadableError) as error:
                raise UsageError(
                    f"cannot read {printable(path)} any more: {cache.cause(error)}. It was removed or changed while "
                    "in use; put it back, or start again"
                ) from error
        return samples.reshape(*np.shape(rows), *self.decoder.shape)


class _FileArray(LazyArray):
    """A lazy array of files. A selection keeps only its own paths, and so is cheap to send to another process."""

    def __init__(self, files: _Files) -> None:
        super().__init__([files])
        self._files = files

    def select(self, index: Array | slice) -> LazyArray:
        return _FileArray(_Files(self._files.decoder, self._files.paths[index]))


def open_media(files: Sequence[Path], schema: Schema) -> Media:
    """Check that each file decodes, and return the samples of those that do. It is an error if none does."""
    if not files:
        return Media(np.empty((0, *schema.input), np.float32), np.empty(0, np.int64), ())
    are_clips = mostly_audio(files)
    decoder = _decoder(are_clips, schema)
    stray = "it is an image among clips" if are_clips else "it is a clip among images"
    paths = np.array([str(file.absolute()) for file in files], object)
    faults = [
        cache.fault(decoder, path) if is_audio(file) == are_clips else stray
        for file, path in zip(files, paths, strict=True)
    ]
    kept = np.flatnonzero([fault is None for fault in faults])
    if not len(kept):
        others = f". Nor can any other of the {len(files):,} files be read" if len(files) > 1 else ""
        raise UsageError(printable(f"cannot read {files[0]}: {faults[0]}{others}"))
    remarks = tuple(
        Remark(file, "skipped file", 1, printable(f"Skipped {file}: {fault}."))
        for file, fault in zip(files, faults, strict=True)
        if fault is not None
    )
    return Media(_FileArray(_Files(decoder, paths[kept])), kept, remarks)


def usual_rate(files: Sequence[Path]) -> float | None:
    """Return the commonest sample rate among the first clips, or None if these are not clips."""
    if not files or not mostly_audio(files):
        return None
    with needs_audio():
        from tierfed.data.media.audio import describe
    rates: Counter[int] = Counter()
    for file in islice(filter(Path.is_file, filter(is_audio, files)), _RATES_COMPARED):
        with suppress(OSError, UnreadableError):  # Opening the set names such a file.
            rates[describe(file).rate] += 1
    return float(rates.most_common(1)[0][0]) if rates else None


@contextmanager
def needs_audio() -> Iterator[None]:
    """Turn a failed import of the audio decoder into the line that mends it."""
    try:
        with needs_extra("media"):
            yield
    except OSError as error:  # soundfile's wheels bring the library along, but not on a 32-bit Pi.
        raise UsageError("soundfile cannot load libsndfile; run: sudo apt install libsndfile1") from error


def _decoder(for_clips: bool, schema: Schema) -> Decoder:
    if for_clips:
        with needs_audio():
            from tierfed.data.media.audio import ClipDecoder
        return ClipDecoder.of(schema)
    with needs_extra("media"):
        from tierfed.data.media.images import ImageDecoder
    return ImageDecoder.of(schema)
