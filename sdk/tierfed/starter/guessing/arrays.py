"""A job for `.npz` files of ready samples."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from tierfed.data.labels import Labels
from tierfed.data.npzfile import array_shapes, read_npz
from tierfed.data.scaling import Moments
from tierfed.data.sources import data_files, reading
from tierfed.errors import UsageError
from tierfed.schema import Problem, Schema
from tierfed.starter.guessing import tasks
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.media import SHORTEST_SIDE, use_images
from tierfed.starter.guessing.parts import Parts
from tierfed.starter.guessing.text import CONTEXT, predict_tokens

MOST_CHANNELS = 32
MOST_SCALED_APART = 1000
SHORTEST_CLIP = 4000
"""A single channel of so many readings is taken for sound."""
LARGEST_VOCABULARY = 1 << 24


def draft_arrays(draft: Draft, parts: Parts, first: Path) -> None:
    with reading(first):
        shapes = array_shapes(first)
    draft.say("Found ready samples: " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) + ".")
    if not prod(shapes["x"][1:]):
        raise UsageError(f"{first}: x has shape {list(shapes['x'])}, so its samples hold no values; save it again")
    if len(shapes["x"]) == 1 and "y" not in shapes:
        return _draft_tokens(draft, parts)
    shape = shapes["x"][1:] or (1,)
    targets = shapes.get("y", ())[1:]
    is_forecast = len(targets) == 2 and prod(targets) > 1
    task: Problem = "regression" if prod(targets) > 1 else "autoencoder"  # An autoencoder takes labels or none.
    schema = Schema(task=task, input=shape, outputs=prod(targets), horizon=targets[0] if is_forecast else 0)

    channels_last = _has_channels_last(shape)
    moments = Moments(_scaled_apart(shape, channels_last))
    labels = Counter[str]()
    are_marks = True
    trained_on: list[str] = []
    for path in parts.paths():
        for file in _files(path):
            samples = read_npz(file, schema)
            if path == parts.train:
                moments.add(samples.x, channels_last)
            if isinstance(samples.y, Labels):
                labels += samples.y.counts()
            elif samples.y is not None:
                are_marks &= bool(np.isin(samples.y, (0, 1)).all())
        if path == parts.train:
            trained_on = tasks.class_names(labels)

    if task == "autoencoder" and len(trained_on) < 2:
        if _is_clip(shape):
            draft.say("If x is sound, add classes as y or use a model of your own: the zoo's cannot learn a waveform.")
        return tasks.find_anomalies(draft, shape, "one sample", labels)
    _use_model(draft, shape, channels_last)
    if task == "regression" and are_marks and len(targets) == 1:
        tasks.mark_labels(draft, schema.outputs)
    elif task == "regression":
        tasks.regress(draft, list(targets) if is_forecast else schema.outputs)
    elif tasks.are_quantities(trained_on):
        tasks.regress(draft, 1)
    else:
        tasks.classify(draft, tasks.class_names(labels))
    mean, std = moments.scaling()
    draft.set("data.mean", mean, "of the training data; the model scales its input by these two")
    draft.set("data.std", std)


def _files(path: Path) -> list[Path]:
    return [file.path for file in data_files(path, tasks.ANY_SCHEMA) if file.path.suffix.lower() == ".npz"]


def _has_channels_last(shape: Sequence[int]) -> bool:
    """Say whether samples look like `[readings, channels]` or `[height, width, channels]`."""
    if len(shape) == 2:
        return shape[0] >= tasks.SHORTEST_SIGNAL and shape[1] < shape[0]
    return len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= SHORTEST_SIDE


def _is_clip(shape: Sequence[int]) -> bool:
    return len(shape) <= 2 and prod(shape) == shape[-1] >= SHORTEST_CLIP


def _scaled_apart(shape: Sequence[int], channels_last: bool) -> int:
    """Count the channels that get a mean of their own."""
    if channels_last:
        return shape[1] if len(shape) == 2 else 1
    return shape[0] if shape[0] <= MOST_SCALED_APART else 1


def _use_model(draft: Draft, shape: Sequence[int], channels_last: bool) -> None:
    if channels_last and len(shape) == 2:
        tasks.use_sensor(draft, shape, "readings and channels", channels_last=True)
        draft.set("data.window", shape[0], "which tells the readings from the channels")
    elif channels_last:
        use_images(draft, shape, channels_last=True)
    elif len(shape) == 3 and shape[0] <= MOST_CHANNELS and min(shape[1:]) >= SHORTEST_SIDE:
        use_images(draft, shape)
    elif _is_clip(shape):
        tasks.use_model(draft, "spectrogram", shape, "one clip")
        draft.guess("data.rate", 8000 if shape[-1] <= 8000 else 16_000, "samples a second, if this is sound")
    elif len(shape) == 2 and shape[0] <= shape[1] and shape[1] >= tasks.SHORTEST_SIGNAL:
        tasks.use_sensor(draft, shape, "channels and readings")
    else:
        tasks.use_model(draft, "mlp", shape, "one sample")


def _draft_tokens(draft: Draft, parts: Parts) -> None:
    """Predict the next token of one stream of whole numbers."""
    schema = Schema(task="next-token", input=(CONTEXT,), outputs=LARGEST_VOCABULARY)
    greatest = 1
    for file in (file for path in parts.paths() for file in _files(path)):
        samples = read_npz(file, schema)
        greatest = max(greatest, int(np.max(samples.x, initial=0)), int(np.max(np.asarray(samples.y), initial=0)))
    predict_tokens(draft, CONTEXT)
    draft.guess("model.vocabulary", greatest + 1, "x is one stream of tokens")
    draft.say("With one axis and no y, x is taken for a stream of tokens.")
