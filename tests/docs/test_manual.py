"""The manual agrees with the code, and the code still has all that each release offered."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import reference
import surface
from tierfed.cli import build_parser

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_nothing_that_a_release_offered_is_gone():
    """When a guide shows a new name, add its line to released.txt. Never take a line out."""
    promises = surface.promises()
    assert len(promises) > 800
    assert [line for line in promises if not surface.is_kept(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "c void tf_stop(tf_client *client, int now);",
        "command tierfed status --yaml",
        "job round.lr",
        "message up/task",
        "message down/task.colour",
        "python tierfed.nowhere.load_job",
        "python tierfed.Site.open",
        "python tierfed.load_job(file)",
        "python tierfed.load_job(settings) at 0",
        "python tierfed.load_job(*settings)",
        "python tierfed.Site.enroll(sign_in) at 2",
        "route /api/devices/ID/tasks",
        "status devices.width",
        "status rounds.seconds",
    ],
)
def test_a_promise_that_the_code_does_not_keep_is_noticed(line):
    assert not surface.is_kept(line)


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run python scripts/reference.py"


@EACH_PAGE
def test_a_pages_commands_keys_imports_and_links_exist(page):
    parser = build_parser()
    keys = set(surface.job_keys())
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for command in re.split(r"&&|;|[|&>]", re.sub(r"\s#.*", "", line)):
            if command.split()[:1] == ["tierfed"]:
                given = parser.parse_args(shlex.split(command)[1:])
                for key in (
                    re.sub(r"\.\d+", "", setting.partition("=")[0]) for setting in getattr(given, "settings", ())
                ):
                    assert key in keys or key.startswith(("tiers.", "model.args.")), line
    for table in map(tomllib.loads, blocks(page, "toml")):
        for name, inner in table.items() if table.keys() & keys else ():
            entries = inner if isinstance(inner, list) else inner.values() if name == "groups" else [inner]
            named = {
                f"{name}.{key}"
                for table_keys in entries
                if isinstance(table_keys, dict) and name != "tiers"
                for key in table_keys
            }
            assert {name, *named} <= keys
    for node in (node for block in blocks(page, "python") for node in ast.parse(block).body):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tierfed"):
            exec(ast.unparse(node), {})
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())):
        assert (target := page.parent / path if path else page).exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
