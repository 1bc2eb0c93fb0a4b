"""Looking values up by index, and adding their gradients back."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tierfed_export.graphs.builder import Builder, Value
from tierfed_export.graphs.operators.registry import Unsupported, rule


@rule("embedding")
def _embedding(g: Builder, out: Value, table: Value, indices: Value, *_: object) -> Value:
    return g.op("Gather", table, indices)


@rule("embedding_dense_backward")
def _embedding_backward(
    g: Builder, out: Value, gradient: Value, indices: Value, _rows: int, padding: int, _by_frequency: bool
) -> Value:
    if padding >= 0:
        used = g.op("Not", g.op("Equal", indices, g.number(padding, indices.dtype)))
        used = g.reshape(g.cast(Value(used.name, dtype="bool"), out.dtype), [*indices.shape, 1])
        gradient = g.op("Mul", gradient, used)
    return _add_at(g, g.full(out.shape, 0), 0, indices, gradient)


def _add_at(g: Builder, x: Value, axis: int, indices: Value, source: Value) -> Value:
    """Add `source` to `x` at these indices along one axis.

    `ScatterND` would need fewer indices, but its threads race where one repeats.
    """
    count = prod(indices.shape)
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    places = g.op("Expand", g.reshape(indices, [count, *[1] * (x.rank - axis - 1)]), g.sizes(shape))
    return g.op("ScatterElements", x, places, g.reshape(source, shape), axis=axis, reduction="add")


@rule("index_select")
def _index_select(g: Builder, out: Value, x: Value, axis: int, indices: Value) -> Value:
    return g.op("Gather", x, indices, axis=axis)


@rule("index_add")
def _index_add(g: Builder, out: Value, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return _add_at(g, x, axis % x.rank, indices, source)


def _on_one_axis(g: Builder, x: Value, indices: Sequence[Value | None]) -> tuple[Value, int, Value]:
    """Merge a tensor's indexed axes into one, and return the tensor, that axis and the indices along it."""
    given = [index for index in indices if index]
    axis = len(indices) - len(given)
    end = len(indices)
    if any(indices[:axis]) or any(index.dtype == "bool" for index in given):
        raise Unsupported("indexing by a mask or on axes that lie apart", "use torch.where or gather")
    if len(given) == 1:
        return x, axis, given[0]
    places = g.ints(0)
    for index, length in zip(given, x.shape[axis:], strict=False):
        size = g.number(length, "int64")
        places = g.op("Add", g.op("Mul", places, size), g.op("Mod", g.cast(index, "int64"), size))
    merged = g.reshape(x, [*x.shape[:axis], prod(x.shape[axis:end]), *x.shape[end:]])
    return merged, axis, places.shaped(np.broadcast_shapes(*(index.shape for index in given)))


@rule("index", "_unsafe_index")
def _index(g: Builder, out: Value, x: Value, indices: Sequence[Value | None]) -> Value:
    return _index_select(g, out, *_on_one_axis(g, x, indices))


@rule("index_put", "_unsafe_index_put")
def _index_put(
    g: Builder, out: Value, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False
) -> Value:
    if not accumulate:
        raise Unsupported("an assignment to a part of a tensor", "use torch.where")
    return g.reshape(_add_at(g, *_on_one_axis(g, x, indices), source), out.shape)


@rule("gather")
def _gather(g: Builder, out: Value, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    return g.op("GatherElements", x, indices, axis=axis)


@rule("scatter")
def _scatter(g: Builder, out: Value, x: Value, axis: int, indices: Value, source: Value | float) -> Value:
    updates = source if isinstance(source, Value) else g.full(indices.shape, source, out.dtype)
    return g.op("ScatterElements", x, indices, updates, axis=axis)


@rule("scatter_add")
def _scatter_add(g: Builder, out: Value, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return g.op("ScatterElements", x, indices, source, axis=axis, reduction="add")
