"""A TFLite file as C source, with a header that says what TFLite Micro needs to run it."""

import re
from collections.abc import Sequence
from math import prod

_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}
_ROW = 24


def c_files(
    tier: str,
    contents: bytes,
    shapes: tuple[Sequence[int], Sequence[int]],
    operators: Sequence[str],
    arena: int | None,
    legend: str = "",
) -> dict[str, bytes]:
    """Write a model's `.c` and `.h` files, by name.

    `shapes` are those of one sample and of its output, and `legend` has comments on what their values mean.
    """
    name = "tierfed_" + re.sub(r"\W", "_", tier)
    macro = name.upper()
    input_shape, output_shape = shapes
    methods = [_METHODS.get(operator, operator.title().replace("_", "")) for operator in operators]
    calls = ", \\\n    ".join(f"(resolver).Add{method}()" for method in methods)
    sample = f"one unscaled sample of shape {list(input_shape)}"
    layout = f"{sample}, in C order, and an output of shape {list(output_shape)}"
    arena_lines = f"""
/* What the interpreter used on a 64-bit host with the reference kernels. Optimised kernels may need more. */
#define {macro}_ARENA_BYTES {arena}
"""
    header = f"""/* The tier "{tier}" for TFLite Micro, written by tierfed release. */
#ifndef {macro}_H
#define {macro}_H
{legend}
/* Floats in and out: {layout}. */
#define {macro}_INPUTS {prod(input_shape)}
#define {macro}_OUTPUTS {prod(output_shape)}
#define {macro}_MODEL_BYTES {len(contents)}
{arena_lines if arena else ""}
/* For a tflite::MicroMutableOpResolver<{macro}_OPERATORS>. */
#define {macro}_OPERATORS {len(operators)}
#define {macro}_ADD_OPERATORS(resolver) ( \\
    {calls})

#ifdef __cplusplus
extern "C" {{
#endif
extern const unsigned char {name}_model[{macro}_MODEL_BYTES];
#ifdef __cplusplus
}}
#endif

#endif
"""
    rows = "\n".join(",".join(map(str, contents[at : at + _ROW])) + "," for at in range(0, len(contents), _ROW))
    source = f"""#include "{tier}.h"

#if defined(__GNUC__)
__attribute__((aligned(16)))
#else
_Alignas(16)
#endif
const unsigned char {name}_model[{macro}_MODEL_BYTES] = {{
{rows}
}};
"""
    return {f"{tier}.c": source.encode(), f"{tier}.h": header.encode()}
