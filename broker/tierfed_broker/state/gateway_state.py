"""All that a gateway needs to resume: its record, the model, and each tier's newest usable weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from msgspec import structs

from tierfed.card import MAIN, Card
from tierfed.digests import describe
from tierfed.job import Job
from tierfed.scoring import Score
from tierfed.util.arrays import Floats
from tierfed.util.joined import Joined
from tierfed_broker.state.records import RunRecord, TierRecord

_VECTORS = ("finishing", "moments", "traces", "owed", "sent", "personal", "fitted")
"""The fields of `GatewayState` that hold arrays by name. These names, and the next, are the stored format."""
_MODELS = ("usable", "served")
"""The fields that hold a `TierModel` for each tier."""


@dataclass(frozen=True)
class TierModel:
    """A tier's weights, with the batch-norm statistics that were taken at exactly those weights."""

    weights: Floats
    norm: Floats | None
    ranges: Floats | None = None
    """The least and greatest of each activation of the tier's `evaluate` graph, over the devices' samples."""

    def inputs(self) -> dict[str, Floats]:
        """Return what the tier's inference graph takes beside `x`."""
        if self.norm is None:
            return {"weights": self.weights}
        return {"weights": self.weights, "norm": self.norm}


@dataclass
class GatewayState:
    """A run's record, with all of its arrays.

    Models are replaced and never changed in place, so they may share their memory, and a save knows them by identity.
    """

    record: RunRecord
    weights: Floats
    """The shared model."""
    usable: dict[str, TierModel] = field(default_factory=dict)
    """Each tier's newest model that is ready for inference."""
    finishing: dict[str, Floats] = field(default_factory=dict)
    """The weights of each tier that has been fine-tuned since the last shared round."""
    moments: dict[str, Floats] = field(default_factory=dict)
    """The server optimizer's moment estimates."""
    traces: dict[str, Floats] = field(default_factory=dict)
    """The sketches of past updates."""
    served: dict[str, TierModel] = field(default_factory=dict)
    """Each tier's promoted model."""
    owed: dict[str, Floats] = field(default_factory=dict)
    """A child gateway's changes that its parent has yet to use."""
    sent: dict[str, Floats] = field(default_factory=dict)
    """The part of `owed` that has been sent, until the parent says whether it has used it."""
    personal: dict[str, Floats] = field(default_factory=dict)
    """Weights apart from the shared model: `first/<group>`, FedSAK's `device/<id>`, and `head/<tier>`."""
    fitted: dict[str, Floats] = field(default_factory=dict)
    """What is fitted to the devices' sums: `norm/<tier>` and `round/<tier>` for gradient rounds, and `head/<tier>`."""
    changed_rounds: set[int] = field(default_factory=set)
    """The rounds whose history has changed since the last save."""
    changed_devices: set[str] = field(default_factory=set)
    """The devices that the next save must write, even if it is not a thorough array."""

    def promoted(self) -> "GatewayState":
        """Return the state as it is handed out: with each tier's promoted model as its usable one."""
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
        """Return every array under the path by which it is stored, such as `usable/<tier>/norm`."""
        arrays = {"weights": self.weights}
        for kind in _VECTORS:
            arrays |= {f"{kind}/{name}": array for name, array in getattr(self, kind).items()}
        for kind in _MODELS:
            for tier, model in getattr(self, kind).items():
                arrays |= {f"{kind}/{tier}/{name}": array for name, array in vars(model).items() if array is not None}
        return arrays

    def models(self) -> list[Floats]:
        """Return the arrays that are never changed in place."""
        tiers = [model.weights for kind in _MODELS for model in getattr(self, kind).values()]
        return [self.weights, *self.finishing.values(), *tiers]

    @classmethod
    def from_arrays(cls, record: RunRecord, arrays: Mapping[str, Floats]) -> Self:
        """Rebuild a state from its record and what `arrays` returned."""
        state = cls(record, arrays.get("weights", np.zeros(0, np.float32)))
        for path, array in arrays.items():
            kind, _, name = path.partition("/")
            if kind in _VECTORS:
                getattr(state, kind)[name] = array.copy()
            elif kind in _MODELS and name.endswith("/weights"):
                tier = name.removesuffix("/weights")
                norm = _in_two_rows(arrays.get(f"{kind}/{tier}/norm"))
                ranges = _in_two_rows(arrays.get(f"{kind}/{tier}/ranges"))
                getattr(state, kind)[tier] = TierModel(array, norm, ranges)
        return state


def _in_two_rows(flat: Floats | None) -> Floats | None:
    return None if flat is None else flat.reshape(2, -1)


def first_state(job: Job, card: Card, first: Mapping[str, Floats], run: str) -> GatewayState:
    """Make the state before round 1. `first` has the initial weights of the main model and of each group's."""
    tiers = card.models[MAIN].tiers
    weights = first[MAIN]
    trained = [tier for name in (MAIN, *job.groups) for tier in card.models[name].tiers]
    graphs = [tier.graphs["train"].digest for tier in trained]
    graphs += [tier.constants.blob.digest for tier in trained if tier.constants]
    identity: list[object] = [card.data.columns, card.data.labels, graphs]
    personal = {}
    if job.is_personal:
        identity.append(job.personal.share)
        personal = {f"first/{name}": first[name] for name in first}
    record = RunRecord(
        name=job.name,
        run=run,
        bundle=describe(Joined([json.dumps(identity).encode(), weights.data])).digest,
        rounds_planned=job.rounds,
        personal=job.is_personal,
        accuracy={tier.name: None for tier in tiers},
        rmse={tier.name: None for tier in tiers},
        tiers={tier.name: TierRecord(width=tier.width, parameters=tier.all_parameters) for tier in tiers},
    )
    return GatewayState(record, weights.view(), personal=personal)
