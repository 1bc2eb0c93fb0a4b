"""Checking a device's upload against its task. Nothing reaches the model unless all of it passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Model
from tierfed.compression import codec
from tierfed.errors import ProtocolError
from tierfed.job import Job
from tierfed.protocol import upload
from tierfed.protocol.messages import Result
from tierfed.protocol.split_learning import SQUARES, read_squares
from tierfed.scoring import MAX_TALLY_BYTES, Tally
from tierfed.screening.guesses import MOST_GUESSES, unpack_guesses
from tierfed.screening.survey import MAX_SURVEY_BYTES, Survey
from tierfed.submodels import slices
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array, Floats
from tierfed_broker.aggregation import Partial, Update
from tierfed_broker.rounds.assignment import Assignment

LARGEST_CHANGE = 1e6
"""No training moves a weight this far, and enough such changes would overflow the model."""


@dataclass
class DecodedUpload:
    update: Update | None = None
    partials: list[Partial] = field(default_factory=list)
    norms: dict[str, NormStatistics] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    ranges: Floats | None = None
    survey: Survey | None = None
    guesses: Array | None = None
    """A row for each of some samples: its label, and the model's answer."""
    length: float = 0.0
    """Of its update."""
    update_bytes: int = 0
    norm_bytes: int = 0

    @property
    def accuracy(self) -> float | None:
        """The share of its guesses that are right."""
        if self.guesses is None or not len(self.guesses):
            return None
        return float(np.mean(self.guesses[:, 0] == self.guesses[:, 1]))


def check_result(result: Result, assignment: Assignment, job: Job, sizes: Mapping[str, int] | None = None) -> None:
    """What can be refused before a byte of the upload is pulled. `sizes` are its sections' largest."""
    task = assignment.task
    limits = job.limits
    for what, claimed, most in (("samples", result.samples, limits.samples), ("steps", result.steps, limits.steps)):
        if claimed > most and not assignment.site:
            raise ProtocolError(f"a result from {claimed:,} {what}, where limits.{what} is {most:,}")
    largest = sum(upload.framed_size(name, size) for name, size in (sizes or _sizes(assignment, job)).items())
    least = min(1, largest)
    if task.asks_for_survey:
        largest += upload.framed_size(upload.INPUTS, MAX_SURVEY_BYTES)
        largest += upload.framed_size(upload.GUESSES, 2 * MOST_GUESSES)
    if not least <= result.size <= largest:
        raise ProtocolError(f"an upload of {result.size:,} bytes, where this task's can be {least} to {largest:,}")
    if not result.samples or (task.kind == "train" and not result.steps):
        raise ProtocolError("a result from no samples or no steps")


def _sizes(assignment: Assignment, job: Job) -> dict[str, int]:
    task = assignment.task
    model = assignment.model
    classes = assignment.schema.outputs
    tier = model.tier(task.tier)
    scores = {upload.TALLY: MAX_TALLY_BYTES} | ({upload.CLASSES: upload.classes_size(classes)} if task.classes else {})
    if task.kind == "keep":
        return scores
    sizes = {upload.norm_section(one): upload.norm_size(model.tier(one).norm_channels) for one in task.measured_tiers}
    if task.kind == "evaluate":
        return sizes | scores | {upload.RANGES: upload.ranges_size(tier.activations)}
    if task.kind != "train" or task.share == "none":
        return sizes
    if task.means:
        return {upload.LABELS: upload.labels_size(classes), upload.MEANS: 4 * _length(assignment)}
    update = task.coding.largest_size(_length(assignment), len(model.tensors))
    if assignment.site:
        for mean, divisors in map(upload.sum_sections, job.tiers):
            sizes |= {mean: update, divisors: upload.divisors_size(tier.parameters)}
        return sizes
    sizes |= {upload.SQUARES: SQUARES.size} if assignment.back else {upload.WITHIN: 4} if task.bound else {}
    return sizes | {upload.UPDATE: update, upload.LABELS: upload.labels_size(classes)}


def _length(assignment: Assignment) -> int:
    """The weights of which it sends a change."""
    task = assignment.task
    tier = assignment.model.tier(assignment.task.tier)
    return int(slices.shared(assignment.model, tier, task.share).sum()) if task.share else tier.parameters


def read_upload(blob: bytes, device: str, assignment: Assignment, job: Job, common: Model) -> DecodedUpload:
    """Whatever model the device trains, its update comes out as one of the `common` model."""
    task = assignment.task
    model = assignment.model
    sections = upload.unpack(blob)
    tier = model.tier(task.tier)
    found = DecodedUpload()
    for name in task.measured_tiers if task.kind != "keep" else ():
        if (section := sections.pop(upload.norm_section(name), None)) is not None:
            most = 2**32 if assignment.site else task.samples
            norm = upload.decode_norm(section, model.tier(name).norm_channels, most)
            found.norms[name] = assignment.back.norm(norm) if assignment.back else norm
            found.norm_bytes += len(section)
    if task.asks_for_survey and upload.INPUTS in sections:
        found.survey = Survey.unpack(sections[upload.INPUTS], assignment.schema)
    if task.asks_for_survey and task.version and upload.GUESSES in sections:
        found.guesses = unpack_guesses(sections[upload.GUESSES], assignment.schema)
    if task.kind in ("evaluate", "keep"):
        if not task.classes:
            sections.pop(upload.CLASSES, None)
        found.tally = upload.decode_tally(sections, assignment.schema.outputs)
        if upload.RANGES in sections:
            found.ranges = upload.decode_ranges(sections[upload.RANGES], tier.activations)
    elif task.kind == "train" and assignment.site:
        for group in job.tiers if job.round.shares and not task.alone else ("", *job.tiers):
            mean, divisors = (sections.get(name) for name in upload.sum_sections(group))
            if mean is not None and divisors is not None:
                pair = _change(mean, tier.parameters), upload.decode_divisors(divisors, tier.parameters)
                found.partials.append(Partial(task.submodel, group, *pair))
                found.update_bytes += len(mean) + len(divisors)
        if not found.partials:
            raise ProtocolError("the upload has no sums; if the parent has round.shares, the child needs them too")
    elif task.kind == "train":
        found.update = _update(sections, device, assignment, common)
        found.length = found.update.change.magnitude
        found.update_bytes = sum(len(sections.get(name, b"")) for name in (upload.UPDATE, upload.LABELS, upload.MEANS))
    return found


def _update(sections: Mapping[str, bytes], device: str, assignment: Assignment, common: Model) -> Update:
    task = assignment.task
    classes = assignment.schema.outputs
    tier = common.tier(assignment.task.tier)
    nothing = codec.Sparse(tier.parameters, np.zeros(0, np.int64), np.zeros(0, np.float32))
    if task.share == "none":
        return Update(device, task.submodel, nothing, 1.0, None)
    if task.means:
        held = upload.decode_labels(sections.get(upload.LABELS, b""), classes)
        features = slices.shape_in(slices.shared_tensors(common, "head")[0], tier)[1]
        means = _floats(sections.get(upload.MEANS, b""), int(held.sum()) * features).reshape(-1, features)
        return Update(device, task.submodel, nothing, 1.0, None, means=(np.flatnonzero(held), means))
    if upload.UPDATE not in sections:
        raise ProtocolError("the upload has no update")
    change = _change(sections[upload.UPDATE], _length(assignment))
    if task.share:
        places = np.flatnonzero(slices.shared(common, tier, task.share))
        change = codec.Sparse(tier.parameters, places[change.positions], change.values)
    elif assignment.back:
        change = assignment.back.change(change, read_squares(sections.get(upload.SQUARES, b"")))
    mask = sections.get(upload.LABELS) if task.mask_rows else None
    within = float(_floats(sections.get(upload.WITHIN, b""), 1)[0]) if task.bound else 0.0
    return Update(
        device, task.submodel, change, 1.0, None if mask is None else upload.decode_labels(mask, classes), within=within
    )


def _floats(section: bytes, count: int) -> Floats:
    if (
        not count
        or len(section) != 4 * count
        or not np.abs(values := np.frombuffer(section, "<f4")).max() <= LARGEST_CHANGE
    ):
        raise ProtocolError(f"a section of the upload is not {count:,} plausible numbers")
    return values


def _change(section: bytes, length: int) -> codec.Sparse:
    change = codec.decode(section, length)
    if change.magnitude > LARGEST_CHANGE and np.abs(change.values).max() > LARGEST_CHANGE:
        raise ProtocolError(f"the update moves a weight by more than {LARGEST_CHANGE:g}")
    return change
