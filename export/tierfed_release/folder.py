"""Writing a release's folder, in place of an earlier release and of nothing else."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from tierfed.catalog import SUFFIXES, Catalog, ModelFile
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.util.atomic_write import write_atomically
from tierfed_broker.models.folders import MODELS, PUBLISHED

ENDINGS = {format: (suffix,) for format, suffix in SUFFIXES.items()} | {"c": (".c", ".h"), "torch": (".pt",)}
"""Every format, and how its files end."""


def check_destination(folder: Path, run: Path, tiers: Iterable[str], formats: Iterable[str]) -> None:
    """Refuse a folder that belongs to the run, or in which the release would overwrite a user's file."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file; name a folder for the release")
    place = folder.resolve()
    home = run.resolve()
    if place == home or any(place.is_relative_to(home / name) for name in (MODELS, PUBLISHED, "bundle")):
        raise UsageError(f"{folder} belongs to the run; choose a folder of its own for the release")
    earlier = Catalog.load(folder)
    ours = {file.file for file in earlier.files} if earlier else set()
    for name in {tier + ending for format in formats for ending in ENDINGS[format] for tier in tiers} - ours:
        if (folder / name).exists():
            raise UsageError(f"{folder / name} is not from an earlier release; move it, or choose another folder")


def write(folder: Path, catalog: Catalog, contents: Mapping[str, bytes]) -> None:
    """Write a release's files and catalog, and remove those of an earlier release that are out of date.

    Earlier files of the very same models stay listed, so that formats can be added one at a time.
    """
    earlier = Catalog.load(folder) or catalog
    rounds = {file.tier: file.round for file in catalog.files}
    others = [file for file in earlier.files if file.file not in contents and _is_unchanged(file, folder)]
    kept = [file for file in others if earlier.run == catalog.run and rounds.get(file.tier) == file.round]
    for name, file_contents in contents.items():
        write_atomically(folder / name, file_contents)
    files = sorted((*catalog.files, *kept), key=lambda file: list(rounds).index(file.tier))
    msgspec.structs.replace(catalog, files=tuple(files)).save(folder)
    for file in others:
        if file not in kept:
            (folder / file.file).unlink()


def _is_unchanged(file: ModelFile, folder: Path) -> bool:
    """Say whether a released file is still as it was written. One that the user has changed is theirs now."""
    path = folder / file.file
    return path.is_file() and digest(path.read_bytes()) == file.digest
