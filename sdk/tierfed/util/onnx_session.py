"""The one place where onnxruntime is loaded and set up."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from tierfed.errors import UsageError
from tierfed.util.arrays import Array
from tierfed.util.names import suggest

# The official wheels upload usage events unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

CPU = ("CPUExecutionProvider",)
FIRST_REGION = 16 << 20
"""The bytes of the arena's first region, which it never gives back."""
_FATAL_ONLY = 4  # Failures arrive as exceptions, so the log would only repeat them.

# One arena for all sessions: a device runs them in turn, so each would only hold memory that another could use.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg(
        {"initial_chunk_size_bytes": FIRST_REGION, "initial_growth_chunk_size_bytes": 2 * FIRST_REGION}
    ),
)


def check_providers(providers: Sequence[str]) -> None:
    """Refuse an execution provider that this onnxruntime lacks."""
    available = onnxruntime.get_available_providers()
    for provider in providers:
        if provider not in available:
            raise UsageError(f"this onnxruntime has no provider {provider!r}; {suggest(provider, available)}")


def _options(threads: int, has_weights: bool = False) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not has_weights:
        # A blocked layout needs weights that are in the graph. Without them it only reorders the activations around
        # each pooling, and upsets the order of the nodes, which takes up to half as much memory again.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


class Graph(Protocol):
    """Something that runs as a loaded graph does."""

    def run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        """Return the outputs for these inputs."""


class Session:
    """A loaded graph. Threads may share one."""

    def __init__(
        self, graph: bytes, threads: int = 1, providers: Sequence[str] = CPU, has_weights: bool = False
    ) -> None:
        """A finished model `has_weights` of its own. A tier's graphs take theirs as inputs."""
        options = _options(threads, has_weights)
        # Planned reuse holds buffers for later, and a memory pattern is made anew for each batch size. The arena
        # alone is as fast as either, in two thirds of the memory.
        options.enable_mem_reuse = False
        options.enable_mem_pattern = False
        # The order in which export wrote the nodes, which frees each layer's activations as soon as it can.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.use_env_allocators", "1")
        self._session = onnxruntime.InferenceSession(graph, options, providers=list(providers))
        self.inputs: tuple[str, ...] = tuple(entry.name for entry in self._session.get_inputs())
        """The names of the inputs that a run must be given."""

    def run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        outputs: list[Array] = self._session.run(None, {name: np.asarray(inputs[name]) for name in inputs})
        return outputs

    def given(self, constants: Mapping[str, Array]) -> Graph:
        """Return the graph with those of these inputs that it takes already given. They are never copied."""
        if not constants:
            return self
        return _WithConstants(self, {name: constants[name] for name in self.inputs if name in constants})


class _WithConstants:
    """A loaded graph, with some inputs that are the same in every run."""

    def __init__(self, session: Session, constants: Mapping[str, Array]) -> None:
        self._session = session
        self._constants = constants

    def run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        return self._session.run({**inputs, **self._constants})


def release_memory() -> None:
    """Give the arena's unused regions back to the system. The runtime does that only at the end of a run."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _identity()._session.run(None, {"x": np.zeros(1, np.float32)}, options)


@cache
def _identity() -> Session:
    """Load the smallest graph, which gives back its float input `x`."""
    graph = b'\n\x10\n\x01x\x12\x01y"\x08Identity\x12\x01gZ\t\n\x01x\x12\x04\n\x02\x08\x01b\x03\n\x01y'
    return Session(b"\x08\t:%" + graph + b"B\x02\x10\x14")


def fold_constants(graph: bytes, destination: Path) -> None:
    """Write the graph with its constant parts worked out, in standard operators only."""
    options = _options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(destination)
    onnxruntime.InferenceSession(graph, options, providers=list(CPU))


def write_as_run(graph: bytes, destination: Path) -> None:
    """Write the graph as the runtime runs it, with some nodes fused into operators of its own."""
    options = _options(1)
    options.optimized_model_filepath = str(destination)
    onnxruntime.InferenceSession(graph, options, providers=list(CPU))
