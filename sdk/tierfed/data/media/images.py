"""Decoding images through Pillow, and fitting them to the model's input."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tierfed.data.media.formats import UnreadableError
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768
MAX_FILE_BYTES = 256 << 20

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's name for each number of channels."""
_QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""
_DRAFT_MARGIN = 4
"""A large JPEG is decoded at a fraction of its size, which leaves at least so many times the pixels of each side."""
_SIXTEEN_BITS = 65535
_warnings_lock = threading.Lock()


class Picture(NamedTuple):
    """What an image's header says, once the image is upright."""

    channels: int
    height: int
    width: int


def describe(file: Path) -> Picture:
    """Read an image's header. Grey counts as one channel, and any colour as three."""
    with _opened(file) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        # Pillow gives the size of a TIFF as it is once upright.
        height, width = image.size if is_turned and image.format != "TIFF" else image.size[::-1]
        return Picture(1 if Image.getmodebase(image.mode) == "L" else 3, height, width)


@dataclass(frozen=True)
class ImageDecoder:
    """An image decoder gives each image upright, from 0 to 255, in one size and with one set of channels."""

    shape: tuple[int, ...]
    picture: Picture
    channels_last: bool

    @staticmethod
    def of(schema: Schema) -> "ImageDecoder":
        """Return the decoder for a schema, or refuse an input that cannot hold an image."""
        shape = schema.input
        if len(shape) == 2:
            return ImageDecoder(shape, Picture(1, *shape), channels_last=False)
        if len(shape) != 3 or schema.channels not in _MODES:
            raise UsageError(
                f"input = {list(shape)} does not fit images; give [channels, height, width], such as input = "
                "[3, 64, 64] for colour or [1, 64, 64] for grey"
            )
        height, width = shape[:2] if schema.channels_last else shape[1:]
        return ImageDecoder(shape, Picture(schema.channels, height, width), schema.channels_last)

    def decode(self, file: Path) -> Array:
        channels, height, width = self.picture
        with _opened(file) as image:
            least_side = _DRAFT_MARGIN * max(height, width)
            image.draft(None, (least_side, least_side))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            is_deep = image.mode.startswith(("I", "F"))
            pixels = self._deep_pixels(image) if is_deep else self._pixels(image)
        pixels = pixels.reshape(height, width, channels)
        return (pixels if self.channels_last else pixels.transpose(2, 0, 1)).reshape(self.shape).copy()

    def expand(self, decoded: Array) -> Floats:
        return decoded.astype(np.float32)

    def _pixels(self, image: Image.Image) -> Array:
        """Convert and resize an image of 8 bits. If the input has no alpha, what is transparent becomes white."""
        mode = _MODES[self.picture.channels]
        if image.has_transparency_data and mode != "RGBA":
            layer = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.new("RGB", image.size, "white")
            image.paste(layer, mask=layer)
        return self._resized(image if image.mode == mode else image.convert(mode))

    def _deep_pixels(self, image: Image.Image) -> Array:
        """Scale and resize a grey image of 16 bits. Its finer steps are kept, since a thermal image has few others."""
        values = np.asarray(image)
        if image.mode == "F" or not 0 <= values.min() <= values.max() <= _SIXTEEN_BITS:
            raise UnreadableError("its pixels are on no known scale; save it with 8 or 16 bits to a pixel")
        grey = self._resized(Image.fromarray(values.astype(np.float32))) / (_SIXTEEN_BITS / 255)
        planes = [grey, grey, grey, np.full_like(grey, 255)]
        return np.stack(planes[: self.picture.channels], axis=-1)

    def _resized(self, image: Image.Image) -> Array:
        return np.asarray(image.resize((self.picture.width, self.picture.height), Image.Resampling.BILINEAR))


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    """Open an image whose header is within the limits. Pillow's warnings about large or odd files are dropped."""
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableError(f"it is over {MAX_FILE_BYTES >> 20} MiB, which is the limit; save it smaller")
    too_large = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} to a side; save it smaller"
    with file.open("rb") as stream, _warnings_lock, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(stream, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                    raise UnreadableError(f"it is {image.width:,} by {image.height:,}, and {too_large}")
                yield image
        except (UnreadableError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise UnreadableError(f"it is too large: {too_large}") from error
        except UnidentifiedImageError as error:
            raise UnreadableError(f"it is damaged, or is not an image of these kinds: {', '.join(_FORMATS)}") from error
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise UnreadableError(f"it is damaged ({error})") from error
