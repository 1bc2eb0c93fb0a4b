"""Checking and decoding a device's upload. Nothing reaches the model unless all of it passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Model, Tier
from tierfed.compression import codec
from tierfed.errors import ProtocolError
from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import FitSums
from tierfed.job.tables.operations import LimitsTable
from tierfed.protocol import upload
from tierfed.protocol.messages import Result, Task
from tierfed.schema import Schema
from tierfed.scoring import MAX_TALLY_BYTES, Tally
from tierfed.scoring.histogram import MAX_PACKED_BYTES
from tierfed.screening.guesses import MOST_GUESSES, unpack_guesses
from tierfed.screening.survey import MAX_SURVEY_BYTES, Survey
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array, Floats
from tierfed_broker.aggregation import Partial, Update

LARGEST_CHANGE = 1e6
"""No training moves a weight this far, and enough such changes would overflow the model."""

Sections = Mapping[str, bytes]


@dataclass
class DecodedUpload:
    """What one device sent, once it has been checked."""

    update: Update | None = None
    update_norm: float = 0.0
    """The L2 norm of its update."""
    partials: list[Partial] = field(default_factory=list)
    """A child gateway's sums, in place of an update."""
    norms: dict[str, NormStatistics] = field(default_factory=dict)
    """Batch-norm statistics, by tier."""
    tally: Tally = field(default_factory=Tally)
    ranges: Floats | None = None
    survey: Survey | None = None
    guesses: Array | None = None
    """A row for each of some samples: its label, and the model's answer."""
    census: Census | None = None
    features: dict[str, FeatureSums] = field(default_factory=dict)
    """The sums of the head's input, by tier."""
    fit: FitSums | None = None
    extras: dict[str, object] = field(default_factory=dict)
    """Whatever else a stage's own reader has decoded, for that stage's `commit`."""
    update_bytes: int = 0
    norm_bytes: int = 0
    sums_bytes: int = 0

    @property
    def accuracy(self) -> float | None:
        """The share of its guesses that are right."""
        if self.guesses is None or not len(self.guesses):
            return None
        return float(np.mean(self.guesses[:, 0] == self.guesses[:, 1]))


@dataclass
class UploadReader:
    """Reads the upload of one task. This base takes the batch-norm statistics and the survey that any task may ask for.

    A kind of upload extends `sizes` and `read`. One whose task has exchanges before its upload also overrides
    `largest_note` and `answer`.
    """

    device: str
    model: Model
    """The model that the task names."""
    schema: Schema
    is_one_device: bool = True
    """If not, the sender speaks for a whole fleet, and the limits on one device's samples do not apply."""

    def sizes(self, task: Task) -> dict[str, int]:
        """Return the largest size of each section that the task asks for."""
        tiers = map(self.model.tier, task.measured_tiers)
        return {upload.norm_section(tier.name): upload.norm_size(tier.norm_channels) for tier in tiers}

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        """Decode the sections, or raise `ProtocolError`."""
        decoded = DecodedUpload()
        most_samples = task.samples if self.is_one_device else 2**32
        for tier in map(self.model.tier, task.measured_tiers):
            if (section := sections.get(upload.norm_section(tier.name))) is not None:
                decoded.norms[tier.name] = upload.decode_norm(section, tier.norm_channels, most_samples)
                decoded.norm_bytes += len(section)
        if task.asks_for_survey and upload.INPUTS in sections:
            decoded.survey = Survey.unpack(sections[upload.INPUTS], self.schema)
        if task.asks_for_survey and task.version and upload.GUESSES in sections:
            decoded.guesses = unpack_guesses(sections[upload.GUESSES], self.schema)
        return decoded

    def loss(self, task: Task, result: Result) -> float | None:
        """Return the loss that the gateway keeps for this task."""
        return None if task.quiet else result.loss

    def largest_note(self) -> int:
        """Return the most bytes that the device may send in one exchange within its task."""
        return 0

    def answer(self, note: bytes) -> bytes:
        """Return the gateway's side of such an exchange."""
        raise ProtocolError("its task has no exchanges")

    def check(self, task: Task, result: Result, limits: LimitsTable, sizes: Mapping[str, int]) -> None:
        """Refuse a result before a byte of its upload is pulled, if it claims more than its task can give."""
        claims = (("samples", result.samples, limits.samples), ("steps", result.steps, limits.steps))
        for what, claimed, most in claims:
            if claimed > most and self.is_one_device:
                raise ProtocolError(f"a result from {claimed:,} {what}, where limits.{what} is {most:,}")
        largest = sum(upload.framed_size(name, size) for name, size in sizes.items())
        least = 0 if task.kind in ("sum", "measure") else min(1, largest)  # It may have too few samples to tell.
        if task.asks_for_survey:
            largest += upload.framed_size(upload.INPUTS, MAX_SURVEY_BYTES)
            largest += upload.framed_size(upload.GUESSES, 2 * MOST_GUESSES)
        if not least <= result.size <= largest:
            raise ProtocolError(f"an upload of {result.size:,} bytes, where this task's can be {least} to {largest:,}")
        if not result.samples or (task.kind in ("train", "gradient") and not result.steps):
            raise ProtocolError("a result from no samples or no steps")

    def tier(self, task: Task) -> Tier:
        return self.model.tier(task.tier)


class UpdateReader(UploadReader):
    """Reads the change that a device has made to its tier's weights."""

    def sizes(self, task: Task) -> dict[str, int]:
        sizes = super().sizes(task)
        sizes[upload.UPDATE] = task.coding.largest_size(self.update_length(task), len(self.model.tensors))
        sizes[upload.LABELS] = upload.labels_size(self.schema.outputs)
        if task.bound:
            sizes[upload.WITHIN] = 4
        return sizes

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        decoded = super().read(task, sections)
        if upload.UPDATE not in sections:
            raise ProtocolError("the upload has no update")
        sent = read_change(sections[upload.UPDATE], self.update_length(task))
        if task.table:
            sent = _first(self.tier(task).parameters, sent)
        change = self.whole_change(task, sent, sections)
        mask = sections.get(upload.LABELS) if task.mask_rows else None
        labels = None if mask is None else upload.decode_labels(mask, self.schema.outputs)
        vote = float(read_floats(sections.get(upload.WITHIN, b""), 1)[0]) if task.bound else 0.0
        decoded.update = Update(self.device, task.submodel, change, 1.0, labels, within=vote)
        decoded.update_norm = change.magnitude
        decoded.update_bytes = len(sections[upload.UPDATE]) + len(sections.get(upload.LABELS, b""))
        return decoded

    def update_length(self, task: Task) -> int:
        """Return the number of weights of which the device sends a change."""
        tier = self.tier(task)
        return tier.table_parameters if task.table else tier.parameters

    def whole_change(self, task: Task, sent: codec.Sparse, sections: Sections) -> codec.Sparse:
        """Return the change to the whole tier of the common model, given the one that the device sent."""
        return sent


class ScoreReader(UploadReader):
    """Reads a model's tally on the samples that a device holds out, and the ranges of its activations."""

    def sizes(self, task: Task) -> dict[str, int]:
        sizes = super().sizes(task)
        sizes[upload.TALLY] = MAX_TALLY_BYTES
        sizes[upload.RANGES] = upload.ranges_size(self.tier(task).activations)
        if self.schema.task == "autoencoder":
            sizes[upload.SCORES] = MAX_PACKED_BYTES
        if task.classes:
            sizes[upload.CLASSES] = upload.classes_size(self.schema.outputs)
        return sizes

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        decoded = super().read(task, sections)
        wanted = {name: section for name, section in sections.items() if task.classes or name != upload.CLASSES}
        decoded.tally = upload.decode_tally(wanted, self.schema.outputs)
        if upload.RANGES in sections:
            decoded.ranges = upload.decode_ranges(sections[upload.RANGES], self.tier(task).activations)
        return decoded


def read_floats(section: bytes, count: int) -> Floats:
    """Decode exactly so many float32 values, of a size that training could give."""
    if count and len(section) == 4 * count:
        values = np.frombuffer(section, "<f4")
        if np.abs(values).max() <= LARGEST_CHANGE:
            return values
    raise ProtocolError(f"a section of the upload is not {count:,} plausible numbers")


def read_change(section: bytes, length: int) -> codec.Sparse:
    """Decode a change to so many weights, of a size that training could give."""
    change = codec.decode(section, length)
    if change.magnitude > LARGEST_CHANGE and np.abs(change.values).max() > LARGEST_CHANGE:
        raise ProtocolError(f"the update moves a weight by more than {LARGEST_CHANGE:g}")
    return change


def _first(length: int, change: codec.Sparse) -> codec.Sparse:
    """Return the C client's change without its end, where the frozen weights lie."""
    if length == change.length:
        return change
    positions = change.indices
    is_kept = positions < length
    return codec.Sparse(length, positions[is_kept], change.values[is_kept])
