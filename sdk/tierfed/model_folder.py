"""Replacing a folder's models while another process reads them."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from tierfed.catalog import SUFFIXES, Catalog
from tierfed.digests import DIGEST_BYTES
from tierfed.util.atomic_write import write_atomically

_SUFFIXES = {str(name): suffix for name, suffix in SUFFIXES.items()}


def replace_models(folder: Path, catalog: Catalog, contents: Mapping[str, bytes]) -> Catalog:
    """Make the folder hold the catalog's models and no others, and return the catalog as it was saved.

    Files are named by digest, so a reader of the old catalog never meets a new file. `contents` has, by digest, those
    that the folder lacks.
    """
    files = tuple(replace(file, file=file.digest + _SUFFIXES[file.format]) for file in catalog.files)
    for file in files:
        if file.digest in contents:
            write_atomically(folder / file.file, contents[file.digest])
    catalog = replace(catalog, files=files)
    catalog.save(folder)
    for path in folder.glob("[0-9a-f]" * 2 * DIGEST_BYTES + ".*"):
        if all(path.name != file.file for file in files):
            path.unlink()
    return catalog
