import atexit
import gc
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The workers already fill the cores, and a pool's spare threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# `make test` puts some of its tools into the virtual environment.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.prefix, "bin")), os.environ["PATH"]])
os.environ.setdefault("PICO_SDK_PATH", str(Path(sys.prefix, "pico/usr/src/pico-sdk")))
if "PYTEST_XDIST_WORKER" not in os.environ:  # The workers inherit it, so the commands of one session share a cache.
    os.environ["TIERFED_EXPORT_CACHE"] = tempfile.mkdtemp(prefix="tierfed-exports-")
    atexit.register(shutil.rmtree, os.environ["TIERFED_EXPORT_CACHE"], ignore_errors=True)

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

gc.set_threshold(20_000)  # At the default of 700, an export spends a tenth of its time collecting.

collect_ignore = ["booted", "cluster"]  # `make test-system` names those folders.

DATA = Path(os.environ.get("TIERFED_DATA", Path(__file__).parents[2] / "shared" / "data")).resolve()
LONG_FILES = (
    "system/test_mqtt",
    "system/test_packaging",
    "broker/test_durability",
    "system/test_quickstart",
    "firmware/test_qemu",
    "system/test_commands",
    "system/test_jobs",
    "system/test_emulating",
    "system/test_skewed_sites",
)
"""These have tests of real processes, which take up to a minute each."""


def pytest_collection_modifyitems(config, items):
    """A clone without the data sets deselects the tests that read them. CI never does."""
    if not DATA.is_dir() and not os.environ.get("CI"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("data")])
        items[:] = [item for item in items if not item.get_closest_marker("data")]
    items[:] = longest_first(items, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def longest_first(items, workers):
    """Begin each worker's share with some of the long files, so that none is left to run alone at the end."""
    files = [[item for item in items if item.nodeid.startswith(f"tests/{name}.py")] for name in LONG_FILES]
    long = {item for file in files for item in file}
    others = [item for item in items if item not in long]
    ordered = []
    for worker in range(workers):
        own = [item for file in files[worker::workers] for item in file]
        room = max((len(items) - len(ordered)) // (workers - worker) - len(own), 0)
        ordered += own + others[:room]
        del others[:room]
    return ordered + others


def pytest_collection_finish(session):
    """Spare every test two costs of the libraries that have now been imported."""
    gc.freeze()
    # Pytest adds handlers to loggers that do not propagate, and torch dumps stacks to this one if it has any.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def real_data():
    return DATA


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """What `tierfed init` writes, exported once."""
    from support.projects import Project

    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A dense model with no norms, in two tiers."""
    from support.toys import Toy

    return Toy(tmp_path_factory.mktemp("toy"))
