"""Trying a model in TFLite Micro. That runs in a process of its own, since it aborts on some models."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tierfed.util.arrays import Array, Floats
from tierfed_release.checks import Unmade


def run_in_micro(contents: bytes, x: Floats, arena: int) -> tuple[Array, int]:
    """Run a model on `x`, and return its outputs and the bytes of the arena that the interpreter used."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model").write_bytes(contents)
        np.save(Path(scratch, "x.npy"), x)
        done = subprocess.run([sys.executable, "-m", __name__, scratch, str(arena)], capture_output=True, text=True)
        log = done.stderr + done.stdout
        missing = re.search(r"opcode '(\w+)'|op code (\w+)", log)
        if done.returncode and missing:
            raise Unmade(f"TFLite Micro has no operator {missing[1] or missing[2]}; use a model without it")
        used = re.search(r"Arena allocation total (\d+)", log)
        if done.returncode or not used:
            cause = "; ".join(log.partition("Traceback")[0].split("\n")[:2]) or log.strip().rpartition("\n")[2]
            raise Unmade(f"TFLite Micro cannot run it: {cause.strip('; ') or 'the interpreter crashed'}")
        return np.load(Path(scratch, "outputs.npy")), int(used[1])


def _main(folder: Path, arena: int) -> None:
    """Run the folder's model on its samples. This is the child process."""
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(folder / "model"), arena_size=arena)
    outputs = []
    for sample in np.load(folder / "x.npy"):
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0).copy())
    np.save(folder / "outputs.npy", np.concatenate(outputs))
    interpreter.print_allocations()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
