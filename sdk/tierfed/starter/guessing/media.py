"""A job for folders of clips or images."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil
from pathlib import Path
from typing import TypeVar

import numpy as np

from tierfed.data.media.cache import cause
from tierfed.data.media.formats import UnreadableError, is_audio, mostly_audio
from tierfed.data.media.opening import needs_audio
from tierfed.data.sources import DataFile
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.starter.guessing import names
from tierfed.starter.guessing.draft import Draft, Value
from tierfed.starter.guessing.parts import Parts
from tierfed.starter.guessing.tasks import class_names, classify, find_anomalies, use_model
from tierfed.util.lazy import needs_extra
from tierfed.util.names import printable

FILES_LOOKED_AT = 300
HIGHEST_RATE = 16_000
LONGEST_SECONDS = 5
FEWEST_SAMPLES = 1024
LONGEST_SIDE = 64
SHORTEST_SIDE = 8
"""The zoo's cnn halves an image three times."""

Header = TypeVar("Header")


def draft_media(draft: Draft, parts: Parts, files: Sequence[DataFile]) -> None:
    paths = [file.path for file in files]
    are_clips = mostly_audio(paths)
    paths = [path for path in paths if is_audio(path) == are_clips]
    shape = _clip_shape(draft, paths) if are_clips else _image_shape(draft, paths)
    naming = _find_naming(parts, files)
    if naming.label_from == "file":
        names.write_naming(draft, naming)
    else:
        draft.set("data.label_from", "folder")
    in_train = names.count_classes(parts.train, naming)
    in_test = names.count_classes(parts.test, naming)
    if len(class_names(in_train)) < 2 and are_clips:
        raise UsageError(
            f"the clips in {parts.train} have no classes to tell apart; put them in a folder for each of two or more "
            "classes. To find anomalies in sound, write a job with an autoencoder of your own, since the zoo's cannot "
            f'learn a waveform: task = "autoencoder", input = {shape} and rate = {draft.values["data.rate"]}'
        )
    if len(class_names(in_train)) < 2:
        find_anomalies(draft, shape, "", in_train if class_names(in_train) else in_test)
        draft.say("To tell classes apart instead, put the files in a folder for each class.")
    else:
        if are_clips:
            use_model(draft, "spectrogram", shape, "")
        else:
            use_images(draft, shape)
        classify(draft, class_names(in_train + in_test))
    if are_clips:
        draft.guess("model.input", shape, "the channels and samples to which each clip is cut or padded")
    else:
        draft.guess("model.input", shape, "the channels, height and width to which each image is resized")


def _find_naming(parts: Parts, files: Sequence[DataFile]) -> Schema:
    """Take the classes from the folders, or if there are none, from names that many files share."""
    if not any(file.label for file in files) and (naming := names.by_file(parts)):
        counts = names.count_classes(parts.train, naming)
        if counts.total() >= 2 * len(counts):
            return naming
    return names.BY_FOLDER


def use_images(draft: Draft, shape: Sequence[int], **args: Value) -> None:
    """Use the zoo's cnn, at widths that a CPU trains in minutes."""
    use_model(draft, "cnn", shape, "one image", 0.25, **args)


def _clip_shape(draft: Draft, files: Sequence[Path]) -> list[int]:
    """Choose a rate, and a length that holds nearly every clip whole."""
    with needs_audio():
        from tierfed.data.media.audio import describe
    clips = _headers(files, describe)
    rates = Counter(clip.rate for clip in clips)
    lengths = [clip.seconds for clip in clips]
    spoken_rates = ", ".join(f"{rate:,}" for rate, _ in rates.most_common(4))
    draft.say(f"Found {len(files):,} clips at {spoken_rates} Hz, of {min(lengths):.2f} to {max(lengths):.2f} s.")
    rate = rates.most_common(1)[0][0]
    if rate > HIGHEST_RATE:
        rate = HIGHEST_RATE
        draft.guess("data.rate", rate, f"it keeps sound up to {rate // 2:,} Hz. Raise it, and input, for higher")
    else:
        draft.set("data.rate", rate, "samples a second")
    seconds = ceil(4 * np.quantile(lengths, 0.95)) / 4
    if seconds > LONGEST_SECONDS:
        seconds = LONGEST_SECONDS
        draft.say(f"Only the first {seconds} s of each file are used; cut long recordings into clips.")
    return [1, max(FEWEST_SAMPLES, round(seconds * rate))]


def _image_shape(draft: Draft, files: Sequence[Path]) -> list[int]:
    """Choose colour if any image has it, and the commonest size, shrunk if that is large."""
    with needs_extra("media"):
        from tierfed.data.media.images import describe
    pictures = _headers(files, describe)
    sizes = Counter((picture.height, picture.width) for picture in pictures)
    height, width = sizes.most_common(1)[0][0]
    channels = max(picture.channels for picture in pictures)
    size = f"{'of' if len(sizes) == 1 else 'of several sizes, such as'} {width:,} by {height:,} pixels"
    draft.say(f"Found {len(files):,} {'grey' if channels == 1 else 'colour'} images {size}.")
    scale = min(1, LONGEST_SIDE / max(height, width))
    return [channels, *(max(SHORTEST_SIDE, round(side * scale)) for side in (height, width))]


def _headers(files: Sequence[Path], describe: Callable[[Path], Header]) -> list[Header]:
    """Read the headers of some files from all over the set. Those that cannot be read are named later."""
    headers = []
    fault = "it is not a plain file"
    for file in filter(Path.is_file, files[:: ceil(len(files) / FILES_LOOKED_AT)]):
        try:
            headers.append(describe(file))
        except (OSError, UnreadableError) as error:
            fault = f"{file}: {cause(error)}"
    if not headers:
        raise UsageError(printable(f"none of the files can be read; for one, {fault}"))
    return headers
