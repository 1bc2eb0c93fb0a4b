"""Which inference runtimes this device has. None is imported to find out: that takes memory, and may crash."""

from importlib.util import find_spec

import numpy as np

from tierfed.catalog import Runnable


def runnable_formats() -> tuple[Runnable, ...]:
    """Return the formats of model that this device can run, the preferred one first."""
    formats: list[Runnable] = []
    if find_spec("onnxruntime"):
        formats.append("onnx")
    if tflite_package():
        formats += ["tflite", "tflite-int8"]
    return tuple(formats)


def tflite_package() -> str | None:
    """Return the package whose `interpreter` module runs TFLite files here, if there is one."""
    if find_spec("ai_edge_litert"):
        return "ai_edge_litert"
    # Beside NumPy 2 it imports, and then fails on the first model.
    return "tflite_runtime" if find_spec("tflite_runtime") and np.__version__.startswith("1.") else None
