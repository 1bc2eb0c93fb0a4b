"""Arithmetic, comparisons and activations."""

from functools import partial
from math import log

import numpy as np

from tierfed_export.graphs.builder import Builder, Value
from tierfed_export.graphs.operators.registry import RULES, Unsupported, rule

Operand = Value | float

_DIRECT = {
    "abs": "Abs",
    "bitwise_and": "And",
    "bitwise_not": "Not",
    "bitwise_or": "Or",
    "cos": "Cos",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "hardswish": "HardSwish",
    "log": "Log",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "maximum": "Max",
    "minimum": "Min",
    "mish": "Mish",
    "mul": "Mul",
    "neg": "Neg",
    "reciprocal": "Reciprocal",
    "relu": "Relu",
    "round": "Round",
    "sgn": "Sign",
    "sigmoid": "Sigmoid",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
}
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}


def _typed(g: Builder, operand: Operand, dtype: str) -> Value:
    """Make a tensor or a plain number into a value of this type."""
    return g.cast(operand, dtype) if isinstance(operand, Value) else g.number(operand, dtype)


def _direct(kind: str, g: Builder, out: Value, *operands: Operand) -> Value:
    """Write an operator that ONNX has under the name `kind`."""
    if kind == "Mul" and isinstance(operands[0], Value) and operands[1] == 1:
        return g.cast(operands[0], out.dtype)
    if out.dtype == "bool":
        kind = {"Mul": "And", "Max": "Or", "Min": "And"}.get(kind, kind)
    return g.op(kind, *(_typed(g, operand, out.dtype) for operand in operands))


def _compare(kind: str, g: Builder, out: Value, a: Value, b: Operand) -> Value:
    dtype = np.result_type(a.dtype, b.dtype if isinstance(b, Value) else b).name
    return g.op(kind, _typed(g, a, dtype), _typed(g, b, dtype))


def _add(kind: str, g: Builder, out: Value, a: Operand, b: Operand, alpha: float = 1) -> Value:
    b = _typed(g, b, out.dtype)
    return g.op(kind, _typed(g, a, out.dtype), b if alpha == 1 else g.op("Mul", b, g.number(alpha, out.dtype)))


RULES.update({name: partial(_direct, kind) for name, kind in _DIRECT.items()})
RULES.update({name: partial(_compare, kind) for name, kind in _COMPARISONS.items()})
RULES.update(add=partial(_add, "Add"), sub=partial(_add, "Sub"))


@rule("div")
def _divide(g: Builder, out: Value, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _direct("Div", g, out, a, b)
    exact = g.op("Div", _typed(g, a, "float32"), _typed(g, b, "float32"))
    return g.cast(g.op("Floor", exact) if rounding_mode == "floor" else g.cast(exact, "int64"), out.dtype)


@rule("fmod")
def _fmod(g: Builder, out: Value, a: Operand, b: Operand) -> Value:
    return g.op("Mod", _typed(g, a, out.dtype), _typed(g, b, out.dtype), fmod=1)


@rule("remainder")
def _remainder(g: Builder, out: Value, a: Operand, b: Operand) -> Value:
    a = _typed(g, a, out.dtype)
    b = _typed(g, b, out.dtype)
    return g.op("Mod", g.op("Add", g.op("Mod", a, b, fmod=1), b), b, fmod=1)


@rule("ne")
def _not_equal(g: Builder, out: Value, a: Value, b: Operand) -> Value:
    return g.op("Not", _compare("Equal", g, out, a, b))


@rule("isnan")
def _is_nan(g: Builder, out: Value, x: Value) -> Value:
    return g.op("IsNaN", x)


@rule("where")
def _where(g: Builder, out: Value, condition: Value, a: Operand, b: Operand) -> Value:
    dtype = "int32" if out.dtype == "bool" else out.dtype  # onnxruntime does not choose between booleans.
    chosen = g.op("Where", condition, _typed(g, a, dtype), _typed(g, b, dtype))
    return g.cast(Value(chosen.name, dtype=dtype), out.dtype)


@rule("masked_fill")
def _masked_fill(g: Builder, out: Value, x: Value, mask: Value, fill: Operand) -> Value:
    return _where(g, out, mask, fill, x)


def _triangle(upper: int, g: Builder, out: Value, x: Value, diagonal: int = 0) -> Value:
    kept = g.op("Trilu", g.cast(x, "float32"), g.ints(diagonal), upper=upper)
    return g.cast(kept, out.dtype)


RULES.update(triu=partial(_triangle, 1), tril=partial(_triangle, 0))


@rule("_to_copy")
def _convert(g: Builder, out: Value, x: Value) -> Value:
    return g.cast(x, out.dtype)


@rule("pow")
def _power(g: Builder, out: Value, x: Operand, exponent: Operand) -> Value:
    x = _typed(g, x, out.dtype)
    if exponent == 1:
        return x
    if exponent == 2:
        return g.op("Mul", x, x)
    return g.op("Pow", x, exponent)


@rule("rsqrt")
def _inverse_root(g: Builder, out: Value, x: Value) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", x))


@rule("log1p")
def _log1p(g: Builder, out: Value, x: Value) -> Value:
    return g.op("Log", g.op("Add", x, 1.0))


def _logarithm(base: float, g: Builder, out: Value, x: Value) -> Value:
    return g.op("Mul", g.op("Log", x), 1 / log(base))


RULES.update(log2=partial(_logarithm, 2), log10=partial(_logarithm, 10))


@rule("clamp", "clamp_min")
def _clamp(g: Builder, out: Value, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    for kind, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            x = g.op(kind, x, _typed(g, bound, out.dtype))
    return x


@rule("hardtanh")
def _hardtanh(g: Builder, out: Value, x: Value, low: float = -1.0, high: float = 1.0) -> Value:
    return g.op("Clip", x, low, high)


@rule("hardsigmoid")
def _hardsigmoid(g: Builder, out: Value, x: Value) -> Value:
    return g.op("HardSigmoid", x, alpha=1 / 6)


@rule("leaky_relu")
def _leaky_relu(g: Builder, out: Value, x: Value, slope: float = 0.01) -> Value:
    return g.op("LeakyRelu", x, alpha=float(slope))


@rule("elu")
def _elu(g: Builder, out: Value, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale != 1:
        raise Unsupported("an ELU with a scaled input")
    if scale == 1:
        return g.op("Elu", x, alpha=float(alpha))
    return g.op("Selu", x, alpha=float(alpha), gamma=float(scale))


@rule("gelu")
def _gelu(g: Builder, out: Value, x: Value, approximate: str = "none") -> Value:
    return g.op("Gelu", x, approximate=approximate)


@rule("silu")
def _silu(g: Builder, out: Value, x: Value) -> Value:
    return g.op("Mul", x, g.op("Sigmoid", x))


@rule("threshold_backward")
def _relu_backward(g: Builder, out: Value, gradient: Value, x: Value, threshold: float) -> Value:
    """Write the gradient of a ReLU.

    Behind max pooling only the maxima have a gradient. Masking those spares keeping all of `x`.
    """

    def masked(gradient: Value, x: Value) -> Value:
        return g.op("Mul", gradient, g.cast(Value(g.op("Greater", x, threshold).name, dtype="bool"), out.dtype))

    unpool = g.producer(gradient.name, "MaxUnpool")
    pool = g.pooled.get(g.unreshaped(Value(unpool.input[1])).name) if unpool else None
    if not (unpool and pool):
        return masked(gradient, x)
    pool_input, pool_output = pool
    if pool_input.name != g.unreshaped(x).name:
        return masked(gradient, x)
    pooled, indices = map(Value, unpool.input)
    maxima = g.op("Reshape", pool_output, g.op("Shape", indices))
    windows = {attribute.name: list(attribute.ints) for attribute in unpool.attribute}
    return g.reshape(g.op("MaxUnpool", masked(pooled, maxima), indices, **windows), out.shape)
