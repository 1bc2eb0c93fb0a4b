"""From a path to a job file: see what kind of data it is, draft a job, and read the data as that job will."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tierfed.data import infer_schema, read_data
from tierfed.data.sources import data_files, is_media, is_table, possible_data, reading
from tierfed.errors import UsageError
from tierfed.job.loader import load_job
from tierfed.starter.guessing.arrays import draft_arrays
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.fleet import draft_fleet
from tierfed.starter.guessing.media import draft_media
from tierfed.starter.guessing.names import BY_FOLDER
from tierfed.starter.guessing.parts import Parts, find_parts
from tierfed.starter.guessing.tables import draft_tables
from tierfed.starter.guessing.tasks import ANY_SCHEMA
from tierfed.starter.guessing.text import draft_text, is_prose

ROUNDS = 30
MOST_STEPS_UP = 2
"""Data that is further from the job than so many folders up is named by its whole path."""


def write_job(job: Path, data: Path, encoding: str | None, label: Sequence[str]) -> Draft:
    """Write a new job file for the data, and return its draft."""
    draft = Draft()
    draft.set("name", re.sub(r"[^A-Za-z0-9]+", "-", job.resolve().parent.name).strip("-")[:40] or "my-job")
    draft.set("rounds", ROUNDS)
    parts = find_parts(data if data.name not in ("", "..") else data.resolve())
    draft.set("data.train", _located(parts.train, job.parent), "for the emulator; real devices bring their own")
    if parts.test:
        draft.set("data.test", _located(parts.test, job.parent))
        draft.say(f"Training on {parts.train}, and testing on {parts.test}.")
    if encoding:
        _check_encoding(encoding)
        draft.set("data.encoding", encoding)
    try:
        with reading(parts.train):
            _draft_for_kind(draft, parts, encoding, label)
    except UsageError as error:
        if 'encoding = "' in str(error):
            raise UsageError(f"{error}. Here, pass it as in --encoding cp1252") from error
        raise

    job.parent.mkdir(parents=True, exist_ok=True)
    with job.open("x", encoding="utf-8") as file:
        file.write(draft.to_toml())
    try:
        _complete(draft, job)
    except UsageError as error:  # The fix is often a key of the job, so the file stays.
        raise UsageError(f"wrote {job}, but it cannot run yet: {error}") from error
    job.write_text(draft.to_toml(), encoding="utf-8")
    return draft


def _draft_for_kind(draft: Draft, parts: Parts, encoding: str | None, label: Sequence[str]) -> None:
    possible = possible_data(parts.train)
    if possible and not label and all(is_prose(file, encoding) for file in possible):
        return draft_text(draft, possible)
    # A table beside folders of clips or images, such as a list of them, is not the data.
    are_media = 2 * sum(file.parent != parts.train for file in filter(is_media, possible)) > len(possible)
    files = data_files(parts.train, BY_FOLDER if are_media and parts.train.is_dir() else ANY_SCHEMA)
    if tables := [file for file in files if is_table(file.path, ANY_SCHEMA)]:
        return draft_tables(draft, parts, tables, encoding, label)
    if label:
        raise UsageError(f"--label names a table's column, and {parts.train} has no table; leave it out")
    if is_media(files[0].path):
        return draft_media(draft, parts, files)
    return draft_arrays(draft, parts, files[0].path)


def _complete(draft: Draft, file: Path) -> None:
    """Read all the data as the job will, and size the fleet by it."""
    job = load_job(file)
    schema = infer_schema(job)
    assert job.data.train
    train = read_data(job.locate(job.data.train), schema)
    if not len(train):
        raise UsageError(f"{job.locate(job.data.train)} gives no sample to train on; give more data")
    counted = f"That makes {len(train):,} {'sample' if len(train) == 1 else 'samples'} to train on"
    if train.unlabelled:
        counted += f", beside {train.count_unlabelled():,} with no label"
    if job.data.test and (tested := len(read_data(job.locate(job.data.test), schema))):
        counted += f", and {tested:,} to test on"
    elif job.data.test:
        del draft.values["data.test"]
        counted += ". The test data gives none to score by, and is left out"
    draft.say(f"{counted}.")
    draft_fleet(draft, train)


def _located(path: Path, folder: Path) -> str:
    """Spell a path so that a job file in this folder finds it."""
    whole = path.parent.resolve() / path.name
    if "\\" in whole.as_posix() or re.search("[\ud800-\udfff]", str(whole)):
        raise UsageError(f"a job file cannot name {str(path)!a}; rename it, in UTF-8 and with no backslash")
    if whole.anchor != folder.resolve().anchor:
        return whole.as_posix()
    relative = Path(os.path.relpath(whole, folder.resolve()))
    is_far = relative.parts.count("..") > MOST_STEPS_UP or str(relative).startswith("~")
    return (whole if is_far else relative).as_posix()


def _check_encoding(encoding: str) -> None:
    try:
        "x".encode(encoding)
    except (LookupError, ValueError) as error:
        raise UsageError(f"--encoding {encoding!r} is not one that Python knows; try cp1252 or utf-16") from error
