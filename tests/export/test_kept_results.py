"""A kept result is used only while all that it rests on is as it was. Each command here is a process of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from tierfed_export.cache import store

COMMAND = """
import glob, os, subprocess, sys
from pathlib import Path
from tierfed_export.cache.results import Results

if "safetensors" in sys.argv[1]:
    import safetensors.numpy

results = Results()
exec(os.environ.get("BEFORE", ""))
if found := results.find("key", str):
    print("kept", found.repeat(print))
else:
    result, doubt = results.make("key", lambda say: str(eval(sys.argv[1])), print)
    print(f"doubted ({doubt})" if doubt else "made", result)
"""


class Place:
    """A folder in which to run the command, with `lib` and then `later` on Python's path."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache/tierfed/exports"
        paths = [str(folder / "lib"), str(folder / "later"), str(folder / "site-packages"), os.getenv("PYTHONPATH", "")]
        self.variables = {"TIERFED_EXPORT_CACHE": str(folder / "cache"), "PYTHONPATH": os.pathsep.join(paths)}
        self.variables["PYTHONDONTWRITEBYTECODE"] = "1"
        files = {"a.txt": "1", "b.txt": "2", "many/x": "", "lib/own.py": "N = 1", "later/shadowed.py": "N = 1"}
        files["lib/settings.py"] = "import os; N = os.environ.get('SIZE', 1)"
        files["site-packages/installed/__init__.py"] = "from .inner import N"
        files["site-packages/installed/inner.py"] = "N = 1"
        for name, text in files.items():
            self.write(name, text)
        (folder / "latest").symlink_to("a.txt")
        self.save_weights(1)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def save_weights(self, value):
        safetensors.numpy.save_file({"w": np.array([value])}, self.folder / "w.safetensors")

    def relink(self):
        (self.folder / "latest").unlink()
        (self.folder / "latest").symlink_to("b.txt")

    def rewrite_with_the_same_times(self):
        before = (self.folder / "a.txt").stat()
        self.write("a.txt", "2")
        os.utime(self.folder / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))

    def run(self, expression):
        command = [sys.executable, "-c", COMMAND, expression]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | self.variables, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        self.stderr = done.stderr
        return done.stdout.strip()


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


IN_A_THREAD = "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(Path('a.txt').read_text).result()"
THROUGH_SCRATCH = (
    "(lambda scratch: Path(__import__('shutil').copy('a.txt', scratch.name)).read_text())"
    "(__import__('tempfile').TemporaryDirectory())"
)
CHANGES = {
    "a file": ("open('a.txt').read()", Place.rewrite_with_the_same_times),
    "a file that a thread reads": (IN_A_THREAD, lambda place: place.write("a.txt", "2")),
    "a file that is copied to scratch": (THROUGH_SCRATCH, lambda place: place.write("a.txt", "2")),
    "a file that appears": ("1 + Path('new').exists()", lambda place: place.write("new", "")),
    "a file's size": ("os.path.getsize('a.txt')", lambda place: place.write("a.txt", "11")),
    "a link": ("Path('latest').resolve().read_text()", Place.relink),
    "a folder's names": ("len(os.listdir('many'))", lambda place: place.write("many/y", "")),
    "a pattern's matches": ("len(glob.glob('many/*'))", lambda place: place.write("many/y", "")),
    "weights": ("safetensors.numpy.load_file('w.safetensors')['w'][0]", lambda place: place.save_weights(2)),
    "a variable": ("os.getenv('SIZE', 1)", lambda place: place.variables.update(SIZE="2")),
    "a copy of the environment": ("dict(os.environ).get('SIZE', 1)", lambda place: place.variables.update(SIZE="2")),
    "a module": ("__import__('own').N", lambda place: place.write("lib/own.py", "N = 2")),
    "a module that hides another": ("__import__('shadowed').N", lambda place: place.write("lib/shadowed.py", "N = 2")),
    "a module that appears": (
        "1 + bool(__import__('importlib.util').util.find_spec('optional'))",
        lambda place: place.write("later/optional.py", ""),
    ),
    "an installed package": (
        "__import__('installed').N",
        lambda place: place.write("site-packages/installed/inner.py", "N = 2"),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_result_is_used_again_until_what_it_read_changes(place, change):
    expression, make_change = CHANGES[change]
    assert place.run(expression) == "made 1"
    place.write("unread.txt", "")
    if "environ" not in expression:
        place.variables["UNREAD"] = "1"
    assert place.run(expression) == "kept 1"
    make_change(place)
    assert place.run(expression) == "made 2"


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("subprocess.call([sys.executable, '-V'], stdout=subprocess.DEVNULL)", "starts a program"),
        ("Path('log').write_text('')", "writes a file"),
        ("__import__('sqlite3').connect(':memory:')", "opens a database"),
        ("open('/dev/zero', 'rb').read(1)", "no plain file"),
        ("__import__('kiwisolver')", "imports kiwisolver, whose compiled code"),
    ],
)
def test_code_that_cannot_be_followed_is_never_kept(place, expression, reason):
    assert reason in place.run(expression)
    assert not list(place.cache.iterdir())


def test_what_a_module_read_before_the_computation_is_followed_or_else_doubted(place):
    expression = "__import__('settings').N"
    place.variables["BEFORE"] = "import settings"
    assert place.run(expression) == "doubted (settings was imported earlier) 1"
    place.variables["BEFORE"] = "with results.running(Path('a.txt')): exec(open('a.txt').read())"
    steps = {"pass": "made 1", "import json": "kept 1", "import settings; settings.N = 3": "made 3"}
    for policy, wanted in (steps | {"import settings": "made 1"}).items():
        place.write("a.txt", policy)
        assert place.run(expression) == wanted
    assert place.run(expression) == "kept 1"
    place.variables["SIZE"] = "2"
    assert place.run(expression) == "made 2"


def test_a_kept_result_says_what_the_first_did(place):
    place.variables["BEFORE"] = "import logging, warnings; logging.basicConfig(format='%(name)s %(message)s')"
    expression = "[logging.warning('5%'), warnings.warn('old'), print('own', file=sys.stderr), say('found'), 1][-1]"
    assert place.run(expression) == "found\nmade 1"
    first = place.stderr
    assert all(words in first for words in ("root 5%", "UserWarning: old", "own"))
    assert place.run(expression) == "found\nkept 1"
    assert place.stderr == first


def test_a_damaged_or_unusable_cache_only_costs_time(place):
    place.variables["TOKEN"] = "a-secret-value"
    place.run("len(os.environ['TOKEN'])")
    (entry,) = place.cache.iterdir()
    assert (place.cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    whole = entry.read_bytes()
    assert b"a-secret-value" not in whole
    for damaged in (whole[:-1] + b"5", whole[:10]):
        entry.write_bytes(damaged)
        assert place.run("1") == "made 1"
    place.variables["TIERFED_EXPORT_CACHE"] = str(place.folder / "a.txt")
    assert place.run("1").startswith("doubted (the cache cannot take it")


def test_what_was_used_longest_ago_makes_room(place, monkeypatch):
    monkeypatch.setenv("TIERFED_EXPORT_CACHE", place.variables["TIERFED_EXPORT_CACHE"])
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        store.write(name, bytes(1000))
        os.utime(place.cache / name, (age, age))
    assert store.read("a") == bytes(1000)
    store.write("d", bytes(1000))
    assert sorted(path.name for path in place.cache.iterdir()) == ["a", "c", "d"]
    with pytest.raises(OSError, match="too large"):
        store.write("e", bytes(2000))
