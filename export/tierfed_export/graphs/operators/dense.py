"""Matrix products."""

from tierfed_export.graphs.builder import Builder, Value
from tierfed_export.graphs.operators.registry import rule


@rule("mm")
def _product(g: Builder, out: Value, a: Value, b: Value, *bias: Value) -> Value:
    a, flip_a = g.untransposed(a)
    b, flip_b = g.untransposed(b)
    flips = {name: 1 for name, flip in (("transA", flip_a), ("transB", flip_b)) if flip}
    return g.op("Gemm", a, b, *bias, **flips)


@rule("addmm")
def _product_and_bias(g: Builder, out: Value, bias: Value, a: Value, b: Value) -> Value:
    return _product(g, out, a, b, bias)


@rule("bmm")
def _batched_product(g: Builder, out: Value, a: Value, b: Value) -> Value:
    return g.op("MatMul", a, b)
