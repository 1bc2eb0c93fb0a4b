"""All that a gateway needs to resume: its status, the model, and each tier's newest usable weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from msgspec import structs

from tierfed.card import MAIN, Card
from tierfed.digests import digest
from tierfed.job import Job
from tierfed.scoring import Score
from tierfed.util.arrays import Floats
from tierfed_broker.state.records import RunRecord, TierRecord

_VECTORS = ("finishing", "moments", "traces", "owed", "sent", "personal")
_MODELS = ("usable", "served")


@dataclass(frozen=True)
class TierModel:
    """A tier's weights, with the norm statistics that were taken at exactly those weights."""

    weights: Floats
    norm: Floats | None
    ranges: Floats | None = None
    """The least and greatest of each activation of the tier's `evaluate` graph, over the devices' samples."""

    def inputs(self) -> dict[str, Floats]:
        """What the tier's inference graph takes beside `x`."""
        return {"weights": self.weights} | ({} if self.norm is None else {"norm": self.norm})


@dataclass
class GatewayState:
    record: RunRecord
    weights: Floats
    usable: dict[str, TierModel] = field(default_factory=dict)
    finishing: dict[str, Floats] = field(default_factory=dict)
    """The weights of each tier that has trained alone since the last shared round."""
    moments: dict[str, Floats] = field(default_factory=dict)
    """The server optimizer's."""
    traces: dict[str, Floats] = field(default_factory=dict)
    """What is remembered of past updates."""
    served: dict[str, TierModel] = field(default_factory=dict)
    """Each tier's promoted model."""
    owed: dict[str, Floats] = field(default_factory=dict)
    """A child gateway's changes that its parent has yet to use, and `sent` the part that awaits a verdict."""
    sent: dict[str, Floats] = field(default_factory=dict)
    personal: dict[str, Floats] = field(default_factory=dict)
    """Weights apart from the shared model: `first/<group>`, FedSAK's `device/<id>`, and `head/<tier>`."""
    changed_rounds: set[int] = field(default_factory=set)
    """The rounds whose history has changed since the last save."""
    changed_devices: set[str] = field(default_factory=set)
    """The devices of which the next save must not leave out what has changed."""

    def promoted(self) -> "GatewayState":
        """The state as it is handed out: with each tier's promoted model as its usable one."""
        tiers = {
            name: structs.replace(tier, version=tier.promoted, scored=tier.promoted, score=tier.promoted_score)
            for name, tier in self.record.tiers.items()
        }
        return replace(self, record=structs.replace(self.record, tiers=tiers), usable=self.served)

    def as_written(self) -> "GatewayState":
        """Return the state as `models/` has it: a tier that was never promoted has its newest model there."""
        promoted = self.promoted()
        unpromoted = {name: self.record.tiers[name] for name in self.usable if name not in self.served}
        promoted.record.tiers |= {
            name: structs.replace(tier, score=tier.score if tier.scored == tier.version else Score())
            for name, tier in unpromoted.items()
        }
        return replace(promoted, usable=self.usable | self.served)

    def arrays(self) -> dict[str, Floats]:
        arrays = {"weights": self.weights}
        for kind in _VECTORS:
            arrays |= {f"{kind}/{name}": one for name, one in getattr(self, kind).items()}
        for kind in _MODELS:
            for tier, model in getattr(self, kind).items():
                arrays |= {f"{kind}/{tier}/{name}": one for name, one in vars(model).items() if one is not None}
        return arrays

    @classmethod
    def from_arrays(cls, record: RunRecord, arrays: Mapping[str, Floats]) -> Self:
        state = cls(record, arrays.get("weights", np.zeros(0, np.float32)))
        for path, array in arrays.items():
            kind, _, name = path.partition("/")
            if kind in _VECTORS:
                getattr(state, kind)[name] = array.copy()
            elif kind in _MODELS and name.endswith("/weights"):
                tier = name.removesuffix("/weights")
                pairs = (arrays.get(f"{kind}/{tier}/{part}") for part in ("norm", "ranges"))
                rest = (None if one is None else one.reshape(2, -1) for one in pairs)
                getattr(state, kind)[tier] = TierModel(array, *rest)
        return state


def first_state(job: Job, card: Card, first: Mapping[str, Floats], run: str) -> GatewayState:
    tiers = card.models[MAIN].tiers
    weights = first[MAIN]
    graphs = [tier.graphs["train"].digest for name in (MAIN, *job.groups) for tier in card.models[name].tiers]
    identity = json.dumps([card.data.columns, card.data.labels, graphs, *[job.personal.share] * job.is_personal])
    record = RunRecord(
        name=job.name,
        run=run,
        bundle=digest(identity.encode() + weights.tobytes()),
        rounds_planned=job.rounds,
        personal=job.is_personal,
        accuracy={tier.name: None for tier in tiers},
        rmse={tier.name: None for tier in tiers},
        tiers={tier.name: TierRecord(width=tier.width, parameters=tier.parameters) for tier in tiers},
    )
    return GatewayState(record, weights, personal={f"first/{name}": first[name] for name in first if job.is_personal})
