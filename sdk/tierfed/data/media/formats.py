"""Which files are clips or images, and what the decoders of the two have in common."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Protocol

from tierfed.util.arrays import Array, Floats

AUDIO_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
SUFFIXES = (*AUDIO_SUFFIXES, *IMAGE_SUFFIXES)


class UnreadableError(Exception):
    """A file's contents cannot be made a sample. The message says why, and does not name the file."""


class Decoder(Hashable, Protocol):
    """A decoder turns files into samples of one shape. Equal decoders give equal samples."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def decode(self, file: Path) -> Array:
        """Return a file's sample, in the narrowest type that loses nothing."""

    def expand(self, decoded: Array) -> Floats:
        """Return a decoded sample as the model takes it."""


def is_audio(file: Path) -> bool:
    return file.suffix.lower() in AUDIO_SUFFIXES


def mostly_audio(files: Sequence[Path]) -> bool:
    """Say whether some media files are a set of clips, and not one of images."""
    return 2 * sum(map(is_audio, files)) >= len(files)
