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
SHELVES = (MODELS, PUBLISHED)


def list_models(state: Path, run: str) -> dict[str, list[Any]]:
    """A damaged catalog does not hide the other's models."""
    models = []
    problems = []
    for shelf in SHELVES:
        try:
            files = _files(state / shelf, run)
        except UsageError as error:
            problems.append(str(error))
            continue
        for file in files:
            facts = {
                key: getattr(file, key) for key in ("tier", "format", "round", "size", "digest", "score", "held_back")
            }
            models.append({"name": _name(file), "shelf": shelf, "url": f"api/models/{shelf}/{_name(file)}", **facts})
    return {"models": models, "problems": problems}


def read_model(state: Path, run: str, shelf: str, name: str) -> bytes:
    try:
        for file in _files(state / shelf, run) if shelf in SHELVES else ():
            if _name(file) == name:
                return file.read(state / shelf)
    except UsageError as error:
        raise RunError(str(error)) from error
    raise HTTPException(404, "there is no such model; /api/models lists them")


def list_bundles(state: Path) -> list[str]:
    return list(_bundles(state))


def find_bundle(state: Path, name: str) -> Path:
    if name not in (known := _bundles(state)):
        choices = f"choose from {', '.join(known)}" if known else "copy one there first"
        raise UsageError(f"{name!r:.80} is not the name of a bundle in the state folder's {BUNDLES}/; {choices}")
    return known[name].absolute()


def _bundles(state: Path) -> dict[str, Path]:
    """Name the bundles that were copied in, and those of the runs that a switch has set aside."""
    copied = {manifest.parent.name: manifest.parent for manifest in sorted((state / BUNDLES).glob(f"*/{MANIFEST}"))}
    return copied | {f"{EARLIER}/{run.name}": run / BUNDLE for run in earlier_runs(state)}


def _files(folder: Path, run: str) -> tuple[ModelFile, ...]:
    catalog = Catalog.load(folder)
    return catalog.files if catalog and catalog.run == run else ()


def _name(file: ModelFile) -> str:
    """Published files are kept under their digests."""
    return file.file.replace(file.digest, file.tier)
