"""The C core calls downward only. The symbols of its compiled objects show which file needs which."""

import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tierfed_flash.building import CORE


def symbols(file: Path, which: str) -> set[str]:
    """Return the external names that `nm` lists for an object file under that option."""
    listed = subprocess.run(["nm", "-gP", which, file], capture_output=True, text=True, check=True).stdout
    return {line.split()[0] for line in listed.splitlines()}


@pytest.fixture(scope="module")
def needs(tmp_path_factory) -> dict[str, set[str]]:
    """Map each file of the core to the files whose functions or constants it uses."""
    folder = tmp_path_factory.mktemp("objects")
    subprocess.run(["cc", "-std=c99", "-O0", "-c", *CORE.glob("*.c")], cwd=folder, check=True)
    objects = sorted(folder.glob("*.o"))
    homes = {name: file.stem for file in objects for name in symbols(file, "--defined-only")}
    return {file.stem: {homes[name] for name in symbols(file, "--undefined-only") & homes.keys()} for file in objects}


def test_the_files_of_the_core_form_no_cycle(needs):
    assert {"tf_task", "tf_model_store"} <= needs["tf_client"]
    TopologicalSorter(needs).prepare()  # A CycleError names the files of the cycle.


def test_no_file_calls_those_that_hold_the_public_functions(needs):
    assert not {"tf_client", "tf_predict", "tf_ring"} & set().union(*needs.values())
