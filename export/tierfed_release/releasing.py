"""Releasing a run: make each tier's files, score them, and write them with their catalog."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.catalog import Catalog, ModelFile, ScoredOn
from tierfed.data import Dataset, read_data
from tierfed.digests import digest
from tierfed.errors import RunError, UsageError
from tierfed.schema import Schema
from tierfed.scoring import Score, tally
from tierfed.scoring.metric import class_names
from tierfed.training.feeds import hide_tokens
from tierfed.util.arrays import Floats
from tierfed.util.lazy import install_line
from tierfed.util.names import suggest
from tierfed_broker.state.database import read_state
from tierfed_broker.status import Status
from tierfed_release import folder
from tierfed_release.checks import MIN_SAMPLES, Unmade
from tierfed_release.formats import Made, TierFormats
from tierfed_release.personal import of_device
from tierfed_release.report import Release, Skipped

if TYPE_CHECKING:
    from tierfed_release.rebuilding import Rebuilt

_NEEDS = dict.fromkeys(("tflite", "tflite-int8", "c"), ("litert_torch", "tflite")) | {"torch": ("torch", "export")}
"""A package, and the extra that brings it."""
_NOTABLE_LOSS = 0.01


def release(
    run: Path | str,
    out: Path | str,
    *,
    formats: Sequence[str] | None = None,
    test: Path | str | None = None,
    calibrate: Path | str | None = None,
    source: Path | str | None = None,
    device: Path | str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Release:
    """Write the newest models of a broker's state folder or an emulator's run to `out`.

    A format that cannot be made is listed under `skipped`. Any format but ONNX runs the model's source, which is
    the bundle's copy unless `source` names the job's folder, and brings the widest tier's state dict with it.
    In a personal job, `device` is an agent's state folder, or an id in an emulator's run.
    """
    run = Path(run)
    out = Path(out)
    wanted = _wanted(formats)
    state = read_state(run)
    if state.served and (state.status.forever or state.status.phase in ("done", "failed")):
        state = state.as_written()
    bundle = Bundle.load(run / "bundle")
    if state.status.personal or device:
        bundle, state = of_device(bundle, state, run, device)
    status = state.status
    tiers = [tier.name for tier in bundle.card.models[MAIN].tiers if tier.name in state.usable]
    if not (tiers and status.rounds):
        raise UsageError(f"{run} has no trained model yet; see `tierfed status {run}`")
    if source is not None and not Path(source).is_dir():
        raise UsageError(f"{source} is not a folder; name the one that holds the job file")
    folder.check_destination(out, run, tiers, wanted)
    schema = bundle.card.data
    test_data, scoring_note = _test_data(test, status, schema)
    samples = None if calibrate is None else _calibration_samples(calibrate, schema)
    test_samples = None if test_data is None else _as_seen(test_data.x, schema)

    unfinished = f"The run is not finished: these are its models after {status.rounds} rounds."
    notes = [scoring_note, *[unfinished] * (status.phase != "done")]
    if status.phase == "done" and status.versions:
        unpromoted = [tier for tier in tiers if status.tiers[tier].promoted is None]
        notes += [f"The gateway does not hand out {tier}: {status.held_back(tier)}." for tier in unpromoted]
    reason = "no device of this width or wider gave norm statistics"
    lacking = [tier for tier in status.tiers if tier not in tiers]
    skipped = [Skipped(tier=tier, format=one, reason=reason) for tier in lacking for one in wanted if one != "torch"]
    files: list[ModelFile] = []
    contents: dict[str, bytes] = {}
    with ExitStack() as stack:
        rebuild = _rebuilder(bundle, source, stack)
        for tier in tiers:
            maker = TierFormats(bundle, state, tier, rebuild, samples, test_samples)
            for format in (one for one in wanted if one != "torch" or tier == tiers[0]):
                try:
                    if missing := _missing(format):
                        raise Unmade(missing)
                    if progress:
                        progress(f"Making {format} of tier {tier}")
                    made = maker.make(format)
                except Unmade as error:
                    skipped.append(Skipped(tier=tier, format=format, reason=str(error)))
                    continue
                files += _entries(made, tier, format, status, schema, test_data)
                contents |= made.files
                notes += made.notes
    if not files:
        raise RunError(f"nothing could be released: {skipped[-1].reason}")
    folder.write(out, Catalog(run=status.run, data=schema, files=tuple(files)), contents)
    notes += _losses(files)
    return Release(
        folder=str(out),
        files=tuple(files),
        skipped=tuple(skipped),
        notes=tuple(dict.fromkeys(notes)),
        classes=class_names(schema) if files[0].score.confusion else (),
    )


def _wanted(formats: Sequence[str] | None) -> list[str]:
    if formats is None:
        return list(folder.ENDINGS)
    for format in formats or [""]:
        if format not in folder.ENDINGS:
            raise UsageError(f"there is no format {format!r}; {suggest(format, folder.ENDINGS)}")
        if missing := _missing(format):
            raise UsageError(missing)
    return [one for one in folder.ENDINGS if one in formats or (one == "torch" and set(formats) != {"onnx"})]


def _missing(format: str) -> str | None:
    package, extra = _NEEDS.get(format, ("onnx", "broker"))
    return None if find_spec(package) else install_line(package, extra)


def _rebuilder(bundle: Bundle, source: Path | str | None, stack: ExitStack) -> Callable[[], "Rebuilt"]:
    """Torch is loaded and the user's code is run once, and only if a format needs them."""

    @cache
    def rebuild() -> "Rebuilt":
        from tierfed_release.rebuilding import rebuilt

        try:
            return stack.enter_context(rebuilt(bundle, None if source is None else Path(source)))
        except UsageError as error:
            fix = "" if source else ". If it needs files that the bundle lacks, pass --source with the job's folder"
            raise Unmade(f"cannot rebuild the model: {error}{fix}") from error

    return rebuild


def _test_data(given: Path | str | None, status: Status, schema: Schema) -> tuple[Dataset | None, str]:
    """The data on which to score, and a sentence that says where the scores come from."""
    if path := given or (status.test if status.test and Path(status.test).exists() else None):
        if not len(data := read_data(path, schema)):
            raise UsageError(f"{path} has no rows; add some, or leave out --test")
        return data, f"Each file was scored on {path}, which has {len(data):,} samples."
    if all(tier.score == Score() for tier in status.tiers.values()):
        return None, "There are no scores; pass --test to measure each file."
    origin = f"the gateway's, on {status.test}, which is not here" if status.test else "the devices', on held-out data"
    return None, f"Scores are {origin}, for the files that agree with the ONNX model; pass --test to measure each."


def _calibration_samples(path: Path | str, schema: Schema) -> Floats:
    try:
        x = read_data(path, schema).x
    except UsageError:
        if not schema.needs_labels:
            raise
        # Calibration needs no labels, and neither does an autoencoder.
        x = read_data(path, msgspec.structs.replace(schema, task="autoencoder", outputs=1, label=None, labels=None)).x
    if len(x) < MIN_SAMPLES:
        raise UsageError(f"{path} has {len(x)} samples; calibrate on {MIN_SAMPLES} or more, ideally hundreds")
    return _as_seen(x, schema)


def _as_seen(x: Floats, schema: Schema) -> Floats:
    return hide_tokens(schema, x, np.random.default_rng(0)) if schema.task == "masked-token" else x


def _entries(
    made: Made, tier: str, format: str, status: Status, schema: Schema, test: Dataset | None
) -> list[ModelFile]:
    known = status.tiers[tier]
    entries = list[ModelFile]()
    score = Score(threshold=known.score.threshold)
    scored_on: ScoredOn | None = None
    if test is not None:
        measured = tally(schema, made.predict, test).score(schema)
        score, scored_on = (score, None) if measured == Score() else (measured, "test")
    elif made.exact and known.score != Score() and known.scored in (None, known.version):
        score = known.score
        scored_on = "gateway" if status.test else "devices"
    for name, contents in made.files.items():
        entry = ModelFile(
            file=name, tier=tier, format=format, round=known.version or 0, digest=digest(contents), size=len(contents)
        )
        entries.append(entry if entries else msgspec.structs.replace(entry, score=score, scored_on=scored_on))
    return entries


def _losses(files: Sequence[ModelFile]) -> list[str]:
    accuracy = {file.file: file.score.accuracy for file in files if file.score.accuracy is not None}
    best = {file.tier: accuracy[file.file] for file in reversed(files) if file.file in accuracy}
    return [
        f"{file.file} loses {100 * loss:.1f} points; try --calibrate with more, or more typical, samples."
        for file in files
        if file.format == "tflite-int8" and file.file in accuracy
        if (loss := best[file.tier] - accuracy[file.file]) > _NOTABLE_LOSS
    ]
