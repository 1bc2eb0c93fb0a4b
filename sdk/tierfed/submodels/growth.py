"""Carrying a model's weights over to the same model with further classes. Classes are matched by name."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from tierfed.card import Ancestor, Model, Tensor
from tierfed.data.labels import meaning
from tierfed.schema import Schema
from tierfed.util.arrays import Floats, Indices

ABSENT_LOGIT = -4.0
"""Under multi-label, a new label starts at this logit, and so is never given until it has been learnt."""


def names_of_classes(schema: Schema) -> tuple[str, ...]:
    """Return the name of each of a classifier's outputs."""
    columns = schema.label if schema.task == "multi-label" and len(schema.label or ()) == schema.outputs else None
    return schema.labels or columns or tuple(map(str, range(schema.outputs)))


def class_rows(old: Schema, new: Schema) -> tuple[int, ...] | None:
    """Return the number that each old class has in the new job, or None if that lacks one."""
    if old.task != new.task:
        return None
    if old.task not in ("classification", "multi-label"):
        return () if old.outputs == new.outputs else None
    old_names = names_of_classes(old)
    new_names = names_of_classes(new)
    if set(old_names) <= set(new_names):
        return tuple(map(new_names.index, old_names))
    places = {meaning(name): place for place, name in enumerate(new_names)}
    rows = [places[meaning(name)] for name in old_names if meaning(name) in places]
    if len(set(rows)) == old.outputs:
        return tuple(rows)
    # A number stands for the class at that place, once the classes are named by words.
    gains_names = not old.labels and all(isinstance(name, str) for name in places) and new.outputs >= old.outputs
    return tuple(range(old.outputs)) if gains_names and old.task == "classification" else None


@dataclass(frozen=True)
class Growth:
    """Where the weights of an earlier model lie in one that has further classes, and perhaps further categories."""

    ancestor: Ancestor
    model: Model
    schema: Schema

    def misfit(self) -> str | None:
        """Name a tensor that has changed in some other way."""
        pairs = zip(self.ancestor.shapes, self.model.tensors, strict=True)
        return next((tensor.name for shape, tensor in pairs if self._kept(shape, tensor) is None), None)

    @cached_property
    def coordinates(self) -> Indices:
        """For each of the earlier model's weights, its place in the new one."""
        parts = []
        start = 0
        for shape, tensor in zip(self.ancestor.shapes, self.model.tensors, strict=True):
            kept = self._kept(shape, tensor)
            assert kept is not None
            parts.append(np.arange(start, start + tensor.size).reshape(tensor.shape)[np.ix_(*kept)].ravel())
            start += tensor.size
        return np.concatenate(parts)

    def grown(self, weights: Floats) -> Floats:
        """Return the whole earlier model's weights as the new model's, which then gives the same answers."""
        olds = np.split(weights, np.cumsum([prod(shape) for shape in self.ancestor.shapes])[:-1])
        tensors = zip(olds, self.ancestor.shapes, self.model.tensors, strict=True)
        grown = np.concatenate([self._filled(old.reshape(shape), tensor).ravel() for old, shape, tensor in tensors])
        grown[self.coordinates] = weights
        return grown

    def _filled(self, old: Floats, tensor: Tensor) -> Floats:
        """Return the tensor with what its new rows start as, throughout.

        A new class gets the mean of the others' rows. Its logit is then their mean, which never exceeds the greatest.
        A new word gets the weights of the last code, which has stood for every word that the job did not know.
        """
        filled = np.zeros(tensor.shape, np.float32)
        if old.shape == tensor.shape:
            return filled
        axis = next(axis for axis, length in enumerate(old.shape) if length != tensor.shape[axis])
        if self._is_embedding(tensor):
            filled[:] = old[-1]
        elif self._takes_one_hot(old.shape, tensor):
            filled[:] = old[:, self._one_hot_sources]
        elif self.schema.task == "multi-label":
            filled[:] = ABSENT_LOGIT if old.ndim == 1 else 0
        else:  # If one logit stands for two classes, the first has a row of zeros.
            filled[:] = old.sum(axis=axis, keepdims=True) / len(self.ancestor.rows)
            np.moveaxis(filled, axis, 0)[list(self.ancestor.rows)] = 0
        return filled

    def _kept(self, shape: tuple[int, ...], tensor: Tensor) -> list[Indices] | None:
        """Return for each axis where its earlier positions lie now, or None if that cannot be told."""
        if len(shape) != len(tensor.shape):
            return None
        kept = [np.arange(length) for length in shape]
        changed = [axis for axis, length in enumerate(shape) if length != tensor.shape[axis]]
        if not changed:
            return kept
        axis = changed[0]
        if len(changed) > 1 or tensor.axes[axis] is not None:
            return None
        if self._is_embedding(tensor):
            return kept if axis == 0 and shape[0] < tensor.shape[0] else None
        if self._takes_one_hot(shape, tensor):
            kept[1] = np.unique(self._one_hot_sources, return_index=True)[1]
            return kept
        has_one_logit = (shape[axis], len(self.ancestor.rows)) == (1, 2)
        if tensor.shape[axis] != self.schema.outputs or not (has_one_logit or shape[axis] == len(self.ancestor.rows)):
            return None
        kept[axis] = np.array(self.ancestor.rows[-shape[axis] :])
        return kept

    @cached_property
    def _one_hot_sources(self) -> Indices:
        """For each value of a sample whose codes are made one-hot, the earlier value whose weights it starts with."""
        columns = {place: column for column, places in self.schema.category_places().items() for place in places}
        sources: list[int] = []
        for place in range(prod(self.schema.input)):
            first = sources[-1] + 1 if sources else 0
            codes = len(self.schema.categories[columns[place]]) + 1 if place in columns else 1
            last = self.ancestor.words.get(columns[place], 0) if place in columns else 0
            sources += [first + min(code, last) for code in range(codes)]
        return np.array(sources)

    def _takes_one_hot(self, shape: tuple[int, ...], tensor: Tensor) -> bool:
        """Say whether a tensor is the weight of a dense layer that has an input for each category."""
        if not (self.schema.codes and len(shape) == 2):
            return False
        sources = self._one_hot_sources
        return (shape[1], tensor.shape[1]) == (sources[-1] + 1, len(sources)) and shape[1] < len(sources)

    def _is_embedding(self, tensor: Tensor) -> bool:
        return any(tensor.name in layer.tensors for layer in self.model.layers if layer.kind == "Embedding")
