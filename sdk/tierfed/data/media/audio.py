"""Decoding audio through soundfile, and fitting it to the model's input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from tierfed.data.media.formats import UnreadableError
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats

MAX_RATE = 1_000_000
MAX_CHANNELS = 32
MAX_RESAMPLING = 1000
"""The greatest factor between a file's sample rate and the job's."""
MAX_VALUES = 1 << 25
"""The most values that are decoded for one clip, over all its channels."""
MAX_PEAK = 8.0
"""A file of floats may overshoot 1, and is clipped. Past this it is on another scale, which clipping would ruin."""

_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "OGG", "MP3", "AIFF")
_FULL_SCALE = 32768
_FILTER_REACH = 256
"""How far the resampler looks ahead, in samples at the lower of the two rates."""
_UNKNOWN_SIZE = 0x7F000000
"""A recorder that streams cannot know the size of its sound, and writes at least this in the header."""
_OVERSTATED_SIZE = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be \d+\)", re.MULTILINE)


class Recording(NamedTuple):
    """What an audio file's header says."""

    rate: int
    channels: int
    seconds: float


def describe(file: Path) -> Recording:
    """Read an audio file's header."""
    with _opened(file) as sound:
        return Recording(sound.samplerate, sound.channels, sound.frames / sound.samplerate)


@dataclass(frozen=True)
class ClipDecoder:
    """A clip decoder gives the start of each recording, from -1 to 1, at one rate and length."""

    shape: tuple[int, ...]
    channels: int
    channels_last: bool
    rate: float | None
    """Without a rate, each file keeps its own."""

    @staticmethod
    def of(schema: Schema) -> "ClipDecoder":
        """Return the decoder for a schema, or refuse an input that cannot hold a clip."""
        channels = 1 if len(schema.input) == 1 else schema.channels
        if len(schema.input) > 2 or channels > MAX_CHANNELS:
            raise UsageError(
                f"input = {list(schema.input)} does not fit audio; give [channels, samples], such as input = "
                f"[1, {round(schema.rate or 16000)}] for one second, and let the model compute any spectrogram"
            )
        return ClipDecoder(schema.input, channels, schema.channels_last, schema.rate)

    def decode(self, file: Path) -> Array:
        length = prod(self.shape) // self.channels
        with _opened(file) as sound:
            own_rate = sound.samplerate
            frames = _read(sound, self._frames_needed(length, own_rate))
        frames = self._with_channels(frames)
        if self.rate is not None and self.rate != own_rate:
            frames = soxr.resample(frames, own_rate, self.rate)
        clip = np.zeros((length, self.channels), np.float32)
        clip[: len(frames)] = frames[:length].clip(-1, 1)
        return _narrowed((clip if self.channels_last else clip.T).reshape(self.shape))

    def expand(self, decoded: Array) -> Floats:
        return np.asarray(decoded / _FULL_SCALE if decoded.dtype == np.int16 else decoded, np.float32)

    def _frames_needed(self, length: int, own_rate: int) -> int:
        """Count the frames of a file that decide the first `length` samples."""
        if self.rate is None or self.rate == own_rate:
            return length
        ratio = own_rate / self.rate
        if not 1 / MAX_RESAMPLING <= ratio <= MAX_RESAMPLING:
            raise UnreadableError(
                f"its rate is {own_rate:,} Hz and the job's is {self.rate:g}, and the limit between them is a factor "
                f"of {MAX_RESAMPLING:,}"
            )
        return ceil(length * ratio + _FILTER_REACH * max(1, ratio))

    def _with_channels(self, frames: Floats) -> Floats:
        """Mix `[frames, channels]` down to mono, or play mono on both sides of stereo."""
        own_channels = frames.shape[1]
        if own_channels == self.channels:
            return frames
        if self.channels == 1:
            return np.asarray(frames.mean(axis=1, keepdims=True))
        if (own_channels, self.channels) == (1, 2):
            return frames.repeat(2, axis=1)
        raise UnreadableError(
            f"input = {list(self.shape)} takes {self.channels} channels, and it has {own_channels}; an input of "
            "[1, samples] takes any number"
        )


@contextmanager
def _opened(file: Path) -> Iterator[soundfile.SoundFile]:
    """Open a file whose header is within the limits."""
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            if sound.format not in _FORMATS:
                raise UnreadableError(f"it holds {sound.format} audio; save it as WAV or FLAC")
            if sound.samplerate > MAX_RATE:
                raise UnreadableError(f"its rate is {sound.samplerate:,} Hz, and the limit is {MAX_RATE:,}")
            if sound.channels > MAX_CHANNELS:
                raise UnreadableError(f"it has {sound.channels:,} channels, and the limit is {MAX_CHANNELS}")
            yield sound
    except soundfile.LibsndfileError as error:
        raise UnreadableError(f"it is damaged, or is not audio ({error.error_string.rstrip('.')})") from error


def _read(sound: soundfile.SoundFile, needed: int) -> Floats:
    """Return up to so many frames, as `[frames, channels]`."""
    expected = min(needed, sound.frames)
    if expected * sound.channels > MAX_VALUES:
        raise UnreadableError(
            f"one clip of it is {expected * sound.channels:,} values, and the limit is {MAX_VALUES:,}; shorten input"
        )
    frames: Floats = sound.read(expected, dtype="float32", always_2d=True)
    if len(frames) < needed and _is_cut_short(sound, len(frames)):
        raise UnreadableError("it is cut short, and holds less sound than its header says")
    if not len(frames):
        raise UnreadableError("it holds no sound")
    peak = np.abs(frames).max()
    if not peak <= MAX_PEAK:
        raise UnreadableError(f"its samples reach {peak:g}; scale them to lie from -1 to 1")
    return frames


def _is_cut_short(sound: soundfile.SoundFile, frames_read: int) -> bool:
    """Say whether a file that was read to its end should have gone on.

    libsndfile corrects the length of a truncated WAV or AIFF file, and tells of that only in its log.
    """
    if overstated := _OVERSTATED_SIZE.search(sound.extra_info):
        return int(overstated[1]) < _UNKNOWN_SIZE
    return bool(sound.format != "MP3" and frames_read < sound.frames)  # An MP3's length may be an estimate.


def _narrowed(clip: Floats) -> Array:
    """Return a clip as int16 if that loses nothing, as it does not for most recordings."""
    steps = clip * _FULL_SCALE
    whole = np.minimum(steps, _FULL_SCALE - 1).astype(np.int16)
    return whole if np.array_equal(whole, steps) else clip
