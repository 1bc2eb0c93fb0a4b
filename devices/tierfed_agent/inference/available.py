"""Which inference runtimes this device has. None is imported to find out: that takes memory, and may crash."""

from importlib.util import find_spec

import numpy as np

from tierfed.catalog import Runnable


def runnable_formats() -> tuple[Runnable, ...]:
    onnx: tuple[Runnable, ...] = ("onnx",) if find_spec("onnxruntime") else ()
    return (*onnx, "tflite", "tflite-int8") if tflite_package() else onnx


def tflite_package() -> str | None:
    """The package whose `interpreter` module runs TFLite files here."""
    if find_spec("ai_edge_litert"):
        return "ai_edge_litert"
    # Beside NumPy 2 it imports, and then fails on the first model.
    return "tflite_runtime" if find_spec("tflite_runtime") and np.__version__.startswith("1.") else None
