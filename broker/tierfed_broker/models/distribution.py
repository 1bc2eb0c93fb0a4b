"""Handing finished models to the devices. Each is offered a catalog of one tier's files, and pulls those it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from tierfed.card import Model
from tierfed.catalog import Catalog, Offered, Parts
from tierfed.digests import describe
from tierfed.job import Job
from tierfed.protocol.messages import RESERVE_MARGIN, Decline, Offer
from tierfed.workload import make_plan
from tierfed_broker.selection.operator_rules import bytes_left
from tierfed_broker.state.records import DeviceRecord

TIME_TO_ANSWER = 3.0
"""Seconds for which a gateway that is about to exit waits for a device to take up an offer."""


@dataclass(frozen=True)
class AvailableModels:
    catalog: Catalog
    files: Mapping[str, bytes]
    """By digest, with the blobs of those that come in parts."""
    parts: Mapping[str, Parts] = field(default_factory=dict)
    for_tables: Mapping[str, bytes] = field(default_factory=dict)
    """By tier, the models for the C client."""


class ModelDistributor:
    def __init__(self, model: Model, job: Job, clock: Callable[[float], float]) -> None:
        self.blobs: dict[str, bytes] = {}
        self._model = model
        self._job = job
        self._clock = clock
        self._sizes: dict[str, int] = {}
        self._offers: dict[tuple[str, bool], Offer] = {}
        """By tier, and whether the client runs tables."""
        self._tiers: dict[str, str] = {}
        self._declined: set[tuple[str, str]] = set()
        self._awaited: dict[str, float] = {}

    @property
    def busy_until(self) -> float:
        """When the last device that may still be fetching is given up on."""
        return max(self._awaited.values(), default=-inf)

    def restock(self, stock: AvailableModels) -> None:
        """A tier with no files is offered those of the next narrower one."""
        self.blobs = dict(stock.files)
        self._offers = {}
        offers: dict[bool, Offer] = {}
        self._tiers = {}
        self._sizes = {}
        self._declined = set()
        for tier in reversed(self._model.tiers):
            if files := tuple(file for file in stock.catalog.files if file.tier == tier.name):
                files = tuple(replace(file, score=file.score.brief()) for file in files)
                parts = {file.digest: stock.parts[file.digest] for file in files if file.digest in stock.parts}
                schema = replace(stock.catalog.data, usual=None)
                contents = Offered(run=stock.catalog.run, data=schema, files=files, parts=parts).encode()
                size = sum(
                    one.rest.size + one.weights.size if (one := parts.get(file.digest)) else file.size for file in files
                )
                offers[False] = self._list(tier.name, contents, size)
            if tier.name in stock.for_tables:
                offers[True] = self._list(tier.name, stock.for_tables[tier.name], 0)
            self._offers |= {(tier.name, kind): offer for kind, offer in offers.items()}

    def _list(self, tier: str, contents: bytes, further_bytes: int) -> Offer:
        blob = describe(contents)
        self.blobs[blob.digest] = contents
        self._tiers[blob.digest] = tier
        self._sizes[blob.digest] = blob.size + further_bytes
        return Offer(catalog=blob.digest, size=blob.size)

    def offer(self, name: str, device: DeviceRecord, now: float) -> Offer | None:
        """What the device lacks, unless fetching it would eat into its battery's reserve or pass its data cap."""
        report = device.report
        job = self._job
        low = report.battery is not None and report.battery <= job.round.reserve + RESERVE_MARGIN
        barred = name in job.round.exclude or device.excluded or device.quarantine
        wanted = self._offers and device.online and report.knows("predict") and not barred
        offer = self._offers.get((self._tier(device), report.runs_tables)) if wanted else None
        if not offer or offer.catalog == report.models or (low and not (report.charging or report.mains)):
            self.forget(name)
            return None
        if name not in self._awaited and self._sizes[offer.catalog] > bytes_left(device, job, self._clock(now)):
            return None
        self._awaited.setdefault(name, now + TIME_TO_ANSWER)
        return offer

    def reported(self, name: str, device: DeviceRecord) -> None:
        if device.report.models and (name, device.report.models) not in self._declined:
            device.model = self._tiers.get(device.report.models, device.model)

    def declined(self, name: str, device: DeviceRecord, decline: Decline) -> None:
        self._declined.add((name, decline.task))
        device.error = f"declined its model: {decline.reason}"

    def pulled(self, name: str, now: float) -> None:
        self._awaited[name] = now + self._job.round.deadline

    def forget(self, name: str) -> None:
        self._awaited.pop(name, None)

    def _tier(self, device: DeviceRecord) -> str:
        """The tier that it trained, or else the one that it would be given."""
        if known := device.report.tier or device.tier:
            return known
        plan = make_plan(device.report, self._model, self._job)
        return (plan.tier if plan else self._model.tiers[-1]).name
