"""Handing finished models to the devices. Each is offered the best tier that it can run, and pulls the files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from tierfed.card import Model
from tierfed.catalog import Catalog, ModelFile, Offered, Parts
from tierfed.digests import describe
from tierfed.job import Job
from tierfed.protocol.messages import RESERVE_MARGIN, Decline, Offer
from tierfed.util.joined import Joined
from tierfed.workload import constants_lacking, make_plan
from tierfed_broker.models.best_tier import PromotedScores
from tierfed_broker.selection.operator_rules import bytes_left
from tierfed_broker.state.records import DeviceRecord

TIME_TO_ANSWER = 3.0
"""The seconds for which a gateway that is about to exit waits for a device to take up an offer."""


@dataclass(frozen=True)
class AvailableModels:
    """The finished models that a gateway can hand out."""

    catalog: Catalog
    files: Mapping[str, bytes | Joined]
    """The contents of each file by digest, with the blobs of those that come in parts."""
    parts: Mapping[str, Parts] = field(default_factory=dict)
    """How to put together each file that comes in parts, by its digest."""
    for_tables: Mapping[str, Joined] = field(default_factory=dict)
    """The models for the C client, by tier."""
    scores: PromotedScores = field(default_factory=PromotedScores)


class ModelDistributor:
    """Decides which model each device is offered, and keeps track of those that are still fetching."""

    def __init__(self, model: Model, job: Job, clock: Callable[[float], float]) -> None:
        self.blobs: dict[str, bytes | Joined] = {}
        self._model = model
        self._job = job
        self._clock = clock
        self._sizes: dict[str, int] = {}
        """The bytes that taking up an offer may cost, by the digest of its catalog."""
        self._with_constants: set[str] = set()
        """The digest of each catalog whose files need their tier's constants."""
        self._offers: dict[tuple[str, bool], Offer] = {}
        """The offer for each tier, and for whether the client runs layer tables."""
        self._tiers: dict[str, str] = {}
        """The tier of each offer, by the digest of its catalog."""
        self._declined: set[tuple[str, str]] = set()
        """Each device that has declined an offer, with the digest of that catalog."""
        self._awaited: dict[str, float] = {}
        """The time until which each device that may be fetching is waited for."""

    @property
    def busy_until(self) -> float:
        """The time at which the last device that may still be fetching is given up on."""
        return max(self._awaited.values(), default=-inf)

    def replace_models_on_offer(self, available: AvailableModels) -> None:
        """Replace the models on offer. Each tier's devices get the best model that is no wider than that tier."""
        self.blobs = dict(available.files)
        self._offers = {}
        self._tiers = {}
        self._sizes = {}
        self._with_constants = set()
        self._declined = set()
        names = [tier.name for tier in self._model.tiers]
        for place, name in enumerate(names):
            can_run = names[place:]
            if files := _files_for(can_run, available):
                self._offers[name, False] = self._offer_files(files, available)
            if with_tables := [tier for tier in can_run if tier in available.for_tables]:
                best = available.scores.best(with_tables)
                self._offers[name, True] = self._make_offer(best, available.for_tables[best], 0)

    def _offer_files(self, chosen: Sequence[ModelFile], available: AvailableModels) -> Offer:
        """Make the offer of a catalog of these files."""
        catalog = available.catalog
        files = tuple(replace(file, score=file.score.brief()) for file in chosen)
        parts = {}
        size = 0
        for file in files:
            if split_file := available.parts.get(file.digest):
                parts[file.digest] = split_file
                size += split_file.rest.size + split_file.weights.size
            else:
                size += file.size
        schema = replace(catalog.data, usual=None)
        contents = Offered(run=catalog.run, data=schema, files=files, parts=parts).encode()
        offer = self._make_offer(files[0].tier, contents, size)
        if any(split_file.constants for split_file in parts.values()):
            self._with_constants.add(offer.catalog)
        return offer

    def _make_offer(self, tier: str, contents: bytes | Joined, further_bytes: int) -> Offer:
        """Make a blob ready to be pulled, and return its offer. `further_bytes` are those of the files it lists."""
        blob = describe(contents)
        self.blobs[blob.digest] = contents
        self._tiers[blob.digest] = tier
        self._sizes[blob.digest] = blob.size + further_bytes
        return Offer(catalog=blob.digest, size=blob.size)

    def offer(self, name: str, device: DeviceRecord, now: float) -> Offer | None:
        """Offer what the device lacks, unless fetching it would eat into its battery's reserve or pass its data cap."""
        report = device.report
        job = self._job
        is_low = report.battery is not None and report.battery <= job.round.reserve + RESERVE_MARGIN
        must_save_battery = is_low and not (report.charging or report.mains)
        is_barred = device.excluded or device.quarantine
        offer = None
        if self._offers and device.online and report.knows("predict") and not is_barred:
            offer = self._offers.get((tier_of(device, self._model, job), report.runs_tables))
        if not offer or offer.catalog == report.models or must_save_battery:
            self.forget(name)
            return None
        size = self._sizes[offer.catalog]
        if offer.catalog in self._with_constants:
            size += constants_lacking(self._model.tier(self._tiers[offer.catalog]), report)
        if name not in self._awaited and size > bytes_left(device, job, self._clock(now)):
            return None
        self._awaited.setdefault(name, now + TIME_TO_ANSWER)
        return offer

    def reported(self, name: str, device: DeviceRecord) -> None:
        """Note which tier's model a device holds, by its latest report."""
        if device.report.models and (name, device.report.models) not in self._declined:
            device.model = self._tiers.get(device.report.models, device.model)

    def declined(self, name: str, decline: Decline) -> None:
        """Note that a device has turned its model down."""
        self._declined.add((name, decline.task))

    def pulled(self, name: str, now: float) -> None:
        """Note that a device is fetching, and wait for it for up to a round's deadline."""
        self._awaited[name] = now + self._job.round.deadline

    def is_fetching(self, name: str) -> bool:
        """Say whether a device has been offered a model that it has yet to deal with."""
        return name in self._awaited

    def forget(self, name: str) -> None:
        """Stop waiting for a device."""
        self._awaited.pop(name, None)


def tier_of(device: DeviceRecord, model: Model, job: Job) -> str:
    """Return the tier that a device has trained, or else the one that it would be given."""
    if known := device.report.tier or device.tier:
        return known
    plan = make_plan(device.report, model, job)
    return (plan.tier if plan else model.tiers[-1]).name


def _files_for(can_run: Sequence[str], available: AvailableModels) -> list[ModelFile]:
    """Choose the files for a device that can run these tiers, which are listed from the widest.

    The best tier's files come first, since a device predicts with the first tier that it has a runtime for. Files that
    were published in other formats for its own tier follow, since it may have no other runtime than theirs.
    """
    files = available.catalog.files
    with_files = [tier for tier in can_run if any(file.tier == tier for file in files)]
    if not with_files:
        return []
    own = with_files[0]
    own_files = [file for file in files if file.tier == own]
    # A published file may be of another round than the promoted model, whose score then says nothing about it.
    scored = [file for file in files if file.round == available.scores.rounds.get(file.tier)]
    ranked = [tier for tier in with_files if any(file.tier == tier and file.format == "onnx" for file in scored)]
    best = available.scores.best(ranked) if own in ranked else own
    if best == own:
        return own_files
    best_files = [file for file in scored if file.tier == best]
    return best_files + [file for file in own_files if file.format != "onnx"]
