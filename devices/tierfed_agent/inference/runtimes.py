"""Running a finished model's file in whichever runtime its format needs."""

import sys
from importlib import import_module
from importlib.util import find_spec
from threading import Lock

import numpy as np

from tierfed.errors import UsageError
from tierfed.scoring import Predict
from tierfed.util.arrays import Array, Floats
from tierfed_agent.inference.available import tflite_package


def load_model(contents: bytes, format: str, threads: int = 1) -> Predict:
    """Load a model's file as a function of a batch, which threads may share."""
    if format != "onnx":
        return _TFLite(contents, threads)
    from tierfed.util.onnx_session import Session

    session = Session(contents, threads, has_weights=True)
    return lambda x: session.run({"x": x})[0]


def missing_runtime(format: str) -> str:
    """Say why this device cannot run a format, and how to fix that."""
    if format == "onnx":
        return "ONNX models need onnxruntime: from your tierfed checkout, run pip install '.[agent]'"
    if find_spec("tflite_runtime"):
        return (
            f"tflite-runtime cannot load models beside NumPy {np.__version__}: run pip install 'numpy<2', "
            "or install its successor with pip install ai-edge-litert"
        )
    if sys.maxsize < 2**32 and sys.version_info >= (3, 12):
        return "no TFLite runtime is built for a 32-bit system with this Python: use Python 3.11, or a 64-bit system"
    return "TFLite models need a TFLite runtime: from your tierfed checkout, run pip install '.[lite]'"


class _TFLite:
    """A loaded TFLite model. It runs one sample at a time, since the files are made as TFLite Micro requires."""

    def __init__(self, contents: bytes, threads: int) -> None:
        if (package := tflite_package()) is None:
            raise UsageError(missing_runtime("tflite"))
        interpreter = import_module(f"{package}.interpreter").Interpreter(model_content=contents, num_threads=threads)
        interpreter.allocate_tensors()
        self._interpreter = interpreter
        self._lock = Lock()
        self._input = interpreter.get_input_details()[0]["index"]
        self._output = interpreter.get_output_details()[0]["index"]

    def __call__(self, x: Floats) -> Array:
        outputs = []
        with self._lock:
            for sample in x:
                self._interpreter.set_tensor(self._input, sample[None])
                self._interpreter.invoke()
                outputs.append(self._interpreter.get_tensor(self._output))
        return np.concatenate(outputs)
