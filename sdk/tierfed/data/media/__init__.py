"""Audio clips and images as samples. soundfile, soxr and Pillow are imported only when a file needs them."""

from tierfed.data.media.formats import SUFFIXES
from tierfed.data.media.opening import Media, open_media, usual_rate

__all__ = ["SUFFIXES", "Media", "open_media", "usual_rate"]
