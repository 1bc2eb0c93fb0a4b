"""Scoring a release's files: on test data if there is any, and else by the scores that the run recorded."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from tierfed.catalog import ModelFile, ScoredOn
from tierfed.data import Dataset, read_data
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.scoring import Score, tally
from tierfed_broker.state.records import RunRecord
from tierfed_release.formats import Made

_NOTABLE_LOSS = 0.01


def read_test_data(given: Path | str | None, record: RunRecord, schema: Schema) -> tuple[Dataset | None, str]:
    """Return the data on which to score, and a sentence that says where the scores come from."""
    path = given
    if not path and record.test and Path(record.test).exists():
        path = record.test
    if path:
        data = read_data(path, schema)
        if not len(data):
            raise UsageError(f"{path} has no rows; add some, or leave out --test")
        return data, f"Each file was scored on {path}, which has {len(data):,} samples."
    if all(tier.score == Score() for tier in record.tiers.values()):
        return None, "There are no scores; pass --test to measure each file."
    origin = f"the gateway's, on {record.test}, which is not here" if record.test else "the devices', on held-out data"
    return None, f"Scores are {origin}, for the files that agree with the ONNX model; pass --test to measure each."


def scored_entries(
    made: Made, tier: str, format: str, record: RunRecord, schema: Schema, test: Dataset | None
) -> list[ModelFile]:
    """Make a catalog entry for each file of one format. The first holds the model, and so carries the score."""
    known = record.tiers[tier]
    score = Score(threshold=known.score.threshold)
    scored_on: ScoredOn | None = None
    if test is not None:
        measured = tally(schema, made.predict, test).score(schema)
        if measured != Score():
            score = measured
            scored_on = "test"
    elif made.exact and known.score != Score() and known.scored in (None, known.version):
        score = known.score
        scored_on = "gateway" if record.test else "devices"
    version = known.version or 0
    first, *others = (
        ModelFile(file=name, tier=tier, format=format, round=version, digest=digest(contents), size=len(contents))
        for name, contents in made.files.items()
    )
    return [msgspec.structs.replace(first, score=score, scored_on=scored_on), *others]


def int8_loss_notes(files: Sequence[ModelFile]) -> list[str]:
    """Warn of each int8 file that is notably less accurate than the first scored file of its tier."""
    baselines: dict[str, float] = {}
    notes = []
    for file in files:
        accuracy = file.score.accuracy
        if accuracy is None:
            continue
        loss = baselines.setdefault(file.tier, accuracy) - accuracy
        if file.format == "tflite-int8" and loss > _NOTABLE_LOSS:
            notes.append(
                f"{file.file} loses {100 * loss:.1f} points; try --calibrate with more, or more typical, samples."
            )
    return notes
