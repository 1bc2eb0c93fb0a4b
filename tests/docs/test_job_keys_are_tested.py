"""Every job key is set by some test. A key that nothing sets can stop working unnoticed."""

import ast
import re
from pathlib import Path

import pytest

import surface

TESTS = Path(__file__).parents[1]
WRITTEN_AS_DICTIONARIES = ("model", "data")
"""Tests of export and of the readers also give these tables in Python, such as `{"crop": 1}`."""
ENTRY_MARKS = {"fleet": "board", "fault": "kind"}
"""An entry of these lists is often written apart from the list's name. It is known by the key that it must have."""


def is_set_in(key, text):
    """Say whether a piece of TOML, or a setting as `--set` takes it, gives the key a value."""
    table, _, name = key.rpartition(".")
    if not table:
        return bool(re.search(rf"^{name}(\.[\w.]+)? ?=|^\[+{name}\]", text, re.M))
    patterns = [
        rf"\b{table}\.(\w+\.)?{name}(\.\w+)? ?=",  # round.devices=3, or fleet.0.count=3
        rf"\b{table}(\.\w+)? ?= ?\[?\{{.*\b{name} ?=",  # round={devices=3}
        rf"^\[+{table}\]+\n([^\[\n].*\n)*{name} ?=",  # A line under [round]
    ]
    if table in ENTRY_MARKS:
        patterns.append(rf"^(?=.*\b{ENTRY_MARKS[table]}=).*\b{name}=")
    return any(re.search(pattern, text, re.M) for pattern in patterns)


def texts_and_dictionary_keys():
    """Collect the strings in all other tests, and the keys of their dictionaries. A formatted value reads as `x`."""
    texts = set()
    dictionary_keys = set()
    for file in set(TESTS.rglob("*.py")) - {Path(__file__)}:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value)
            elif isinstance(node, ast.JoinedStr):
                texts.add("".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values))
            elif isinstance(node, ast.Dict):
                dictionary_keys |= {key.value for key in node.keys if isinstance(key, ast.Constant)}
    return [text for text in texts if "=" in text], dictionary_keys


def test_every_job_key_is_set_by_a_test():
    texts, dictionary_keys = texts_and_dictionary_keys()
    keys = set(surface.job_keys())
    tables = {key.partition(".")[0] for key in keys if "." in key}
    untested = []
    for key in sorted(keys - tables):
        table, _, name = key.rpartition(".")
        if table in WRITTEN_AS_DICTIONARIES and name in dictionary_keys:
            continue
        if not any(is_set_in(key, text) for text in texts if name in text):
            untested.append(key)
    assert not untested, f"give each a test of its effect, as in tests/emulator/test_job_keys.py: {' '.join(untested)}"


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("score.lr", "score.lr=true", True),
        ("score.lr", "score={floor=0,lr=true}", True),
        ("score.lr", "[score]\nfloor = 0\nlr = true", True),
        ("score.lr", "[score]\nfloor = 0\n[train]\nlr = 1", False),
        ("score.lr", "train.lr=1", False),
        ("score.loss", "score.loss_cap=2", False),
        ("score.loss", "raise score.loss a little", False),
        ("fleet.rate", "board='pi4',rate=20", True),
        ("fleet.rate", "limits.rate=20", False),
    ],
)
def test_a_key_counts_only_where_it_is_set_in_its_own_table(key, text, expected):
    assert is_set_in(key, text) == expected
