"""What the network may name in the state folder: models that a catalog lists, and the bundles that it holds."""

from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from tierfed.bundle import MANIFEST
from tierfed.catalog import Catalog, ModelFile
from tierfed.errors import RunError, UsageError
from tierfed_broker.gateway.backups import BUNDLE, EARLIER, earlier_runs
from tierfed_broker.models.folders import MODELS, PUBLISHED

BUNDLES = "bundles"
MODEL_FOLDERS = (MODELS, PUBLISHED)
"""The folders that hold models. The API calls such a folder a `shelf`."""
_LISTED_FIELDS = ("tier", "format", "round", "size", "digest", "score", "held_back")


def list_models(state: Path, run: str) -> dict[str, list[Any]]:
    """List the run's models in both folders. A damaged catalog is a problem, and does not hide the other's models."""
    models = []
    problems = []
    for folder in MODEL_FOLDERS:
        try:
            files = _files(state / folder, run)
        except UsageError as error:
            problems.append(str(error))
            continue
        for file in files:
            name = _name(file)
            facts = {key: getattr(file, key) for key in _LISTED_FIELDS}
            models.append({"name": name, "shelf": folder, "url": f"api/models/{folder}/{name}", **facts})
    return {"models": models, "problems": problems}


def read_model(state: Path, run: str, folder: str, name: str) -> bytes:
    """Return the contents of a model that `list_models` lists. No other file can be read."""
    if folder in MODEL_FOLDERS:
        try:
            for file in _files(state / folder, run):
                if _name(file) == name:
                    return file.read(state / folder)
        except UsageError as error:
            raise RunError(str(error)) from error
    raise HTTPException(404, "there is no such model; /api/models lists them")


def list_bundles(state: Path) -> list[str]:
    return list(_bundles(state))


def find_bundle(state: Path, name: str) -> Path:
    """Return the folder of a bundle that `list_bundles` names."""
    known = _bundles(state)
    if name not in known:
        choices = f"choose from {', '.join(known)}" if known else "copy one there first"
        raise UsageError(f"{name!r:.80} is not the name of a bundle in the state folder's {BUNDLES}/; {choices}")
    return known[name].absolute()


def _bundles(state: Path) -> dict[str, Path]:
    """Name the bundles that were copied in, and those of the runs that a switch has set aside."""
    copied = {manifest.parent.name: manifest.parent for manifest in sorted((state / BUNDLES).glob(f"*/{MANIFEST}"))}
    return copied | {f"{EARLIER}/{run.name}": run / BUNDLE for run in earlier_runs(state)}


def _files(folder: Path, run: str) -> tuple[ModelFile, ...]:
    """Return the files in a folder's catalog, unless they are of another run."""
    catalog = Catalog.load(folder)
    return catalog.files if catalog and catalog.run == run else ()


def _name(file: ModelFile) -> str:
    """Return a file's name for a download. A published file is stored under its digest, and is named for its tier."""
    return file.file.replace(file.digest, file.tier)
