"""A bundle: what export makes and a gateway runs. It holds the job, its card, graphs and first weights."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import safetensors.numpy

from tierfed.card import MAIN, Card, Tier
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.loader import latest, override, restore_job, written_keys
from tierfed.protocol.graph_check import with_constants
from tierfed.scoring.metric import check_metric
from tierfed.submodels.constants import constants_of
from tierfed.util.arrays import Floats
from tierfed.util.atomic_write import sync, write_atomically
from tierfed.util.record import Record

FORMAT = 6
MANIFEST = "bundle.json"
WEIGHTS = "weights.safetensors"
OPEN_TO_CHANGE = (
    *("rounds", "target", "metric", "train", "round", "score", "energy", "server", "compress"),
    *("forever", "limits", "versions", "sites", "privacy"),
)
"""The keys and tables that `--set` may change in a bundle. The others went into its graphs."""


class _Exported(Record, frozen=True):
    """The job as it was exported, and the settings that have been laid over it."""

    job: dict[str, Any]
    written: tuple[str, ...]
    settings: tuple[str, ...]


class _Manifest(Record, frozen=True):
    """The contents of `bundle.json`."""

    format: int
    job: dict[str, Any]
    card: Card
    weights: str
    """The digest of the file of first weights."""
    source: tuple[str, ...]
    written: tuple[str, ...] = ()
    """The keys of the job that the user wrote. Format 1 lacks them, so there it is those that differ from a default."""
    exported: _Exported | None = None


@dataclass(frozen=True)
class Overlay:
    """The `key=value` settings that make a bundle's job from the one that was exported."""

    exported: Job
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Bundle:
    """A bundle is an exported job, with its card, graphs and first weights.

    `export` makes one, and a gateway runs it.
    """

    job: Job
    card: Card
    weights: Mapping[str, Floats]
    """Each model's first weights."""
    graphs: dict[str, bytes]
    """ONNX graphs, layer tables and each tier's constants, by digest."""
    source: dict[str, bytes]
    """The files that define `build` and the loss, and the neighbours that they import. A gateway never runs them."""
    overlay: Overlay | None = field(default=None, kw_only=True)
    """What `with_settings` has done to the job."""

    @property
    def settings(self) -> tuple[str, ...]:
        """The `key=value` settings that lie over the exported job. A bundle that was given another job has none."""
        overlay = self.overlay
        if overlay and override(overlay.exported, overlay.settings) == self.job:
            return overlay.settings
        return ()

    def graph(self, tier: Tier, name: str) -> bytes:
        """Return one of a tier's ONNX graphs, such as `train`, with the tier's constants in it."""
        return with_constants(self.graphs[tier.graphs[name].digest], self.constants(tier))

    def constants(self, tier: Tier) -> dict[str, Floats]:
        """Return a tier's exact frozen tensors, and its offsets, by the names of the inputs that take them."""
        return constants_of(tier, self.graphs)

    def with_settings(self, settings: Sequence[str]) -> Self:
        """Return the bundle with keys of its job changed, as by `--set`. Keys that went into the graphs cannot be."""
        exported = self.without_settings().job
        job = override(exported, (*self.settings, *settings))
        # Fine-tuning leaves the graphs alone, so its two keys may change although the rest of `[slicing]` may not.
        fine_tuning = {"finish": job.slicing.finish, "finish_lr": job.slicing.finish_lr}
        slicing = self.job.slicing.model_copy(update=fine_tuning)
        for key, value in self.job.model_copy(update={"slicing": slicing}):
            if key not in OPEN_TO_CHANGE and getattr(job, key) != value:
                raise UsageError(f"--set cannot change {key} in a bundle; change the job file, and export it again")
        check_metric(job.metric, self.card.data)
        return replace(self, job=job, overlay=Overlay(exported, latest((*self.settings, *settings))))

    def without_settings(self) -> Self:
        """Return the bundle with its job as that was exported."""
        job = self.overlay.exported if self.overlay and self.settings else self.job
        return replace(self, job=job, overlay=None)

    def for_group(self, name: str) -> Self:
        """Return the bundle with that group's model as its only one."""
        prefix = group_source(name)
        card = Card(data=self.card.schema(name), models={MAIN: self.card.models[name]})
        source = {
            file.removeprefix(prefix): contents for file, contents in self.source.items() if file.startswith(prefix)
        }
        return replace(self, job=self.job.for_group(name), card=card, weights={MAIN: self.weights[name]}, source=source)

    def save(self, folder: Path | str) -> None:
        """Write the bundle, in place of an earlier one if that is all the folder holds."""
        folder = Path(folder).resolve()
        check_destination(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
            new = Path(scratch, "new")
            for name, contents in self._files().items():
                write_atomically(new / name, contents)
            if folder.exists():
                shutil.move(folder, Path(scratch, "old"))
            new.rename(folder)
        sync(folder.parent)

    def is_in(self, folder: Path) -> bool:
        """Say whether the folder holds every file of this bundle, unchanged."""
        files = self._files().items()
        return all((folder / name).is_file() and (folder / name).read_bytes() == contents for name, contents in files)

    def _files(self) -> dict[str, bytes]:
        """Return the contents of each of the bundle's files, by its path within the folder."""
        weights = safetensors.numpy.save(dict(self.weights))
        exported = None
        if settings := self.settings:
            job = self.without_settings().job
            exported = _Exported(job.model_dump(mode="json"), written_keys(job), settings)
        manifest = _Manifest(
            format=FORMAT,
            job=self.job.model_dump(mode="json"),
            card=self.card,
            weights=digest(weights),
            source=tuple(self.source),
            written=written_keys(self.job),
            exported=exported,
        )
        return (
            {MANIFEST: msgspec.json.format(manifest.encode(), indent=1), WEIGHTS: weights}
            | {name: self.graphs[expected] for name, expected in _graph_files(self.card).items()}
            | {f"source/{name}": contents for name, contents in self.source.items()}
        )

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        """Read a bundle's folder, and check its files."""
        folder = Path(folder)
        if not (folder / MANIFEST).is_file():
            raise UsageError(f"{folder} is not a bundle; make one with `tierfed export JOB --out FOLDER`")

        def read(name: str, expected: str) -> bytes:
            contents = (folder / name).read_bytes()
            if digest(contents) != expected:
                raise ValueError(f"{name} does not match its checksum")
            return contents

        try:
            keys = json.loads((folder / MANIFEST).read_bytes())
            if keys["format"] > FORMAT:
                raise UsageError(f"{folder} is in bundle format {keys['format']}; upgrade tierfed to open it")
            manifest = msgspec.convert(keys, _Manifest)
            overlay = None
            if exported := manifest.exported:
                overlay = Overlay(restore_job(exported.job, exported.written), exported.settings)
            return cls(
                restore_job(manifest.job, manifest.written),
                manifest.card,
                safetensors.numpy.load(read(WEIGHTS, manifest.weights)),
                {expected: read(name, expected) for name, expected in _graph_files(manifest.card).items()},
                {name: (folder / "source" / _inside(name)).read_bytes() for name in manifest.source},
                overlay=overlay,
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"the bundle {folder} is damaged ({cause}); copy or export it again") from error


def group_source(name: str) -> str:
    """Return what the names of a group's files start with, in a bundle's `source`."""
    return "" if name == MAIN else f"groups/{name}/"


def check_destination(folder: Path) -> None:
    """Refuse a place where saving a bundle would destroy something else."""
    try:
        manifest = _Manifest.decode((folder / MANIFEST).read_bytes())
        ours = {MANIFEST, WEIGHTS, *_graph_files(manifest.card), *(f"source/{name}" for name in manifest.source)}
    except (OSError, ValueError):
        ours = set()
    if folder.is_file() or any(
        path.is_file() and str(path.relative_to(folder)) not in ours for path in folder.rglob("*")
    ):
        raise UsageError(f"{folder} holds something other than a bundle; choose a new or empty folder")


def _inside(name: str) -> Path:
    """Return the path, or raise ValueError if it would lead out of the bundle."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} lies outside it")
    return Path(name)


def _graph_files(card: Card) -> dict[str, str]:
    """Return the digest of each graph, layer table and tier's constants, by its path within the bundle."""
    files: dict[str, str] = {}
    for model_name, model in card.models.items():
        for tier in model.tiers:
            stem = f"graphs/{Path(model_name).name}/{tier.name}"
            files |= {f"{stem}.{Path(name).name}.onnx": graph.digest for name, graph in tier.graphs.items()}
            if tier.table:
                files[f"{stem}.table"] = tier.table.blob.digest
            if tier.constants:
                files[f"{stem}.constants"] = tier.constants.blob.digest
    return files
