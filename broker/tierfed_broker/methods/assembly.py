"""Making the kind of round that a job calls for, and the weights that each of its devices starts from."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache

from tierfed.card import FRONT
from tierfed.compression.quantization import quantize
from tierfed.protocol.messages import Message, Task
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.training.batches import batches_per_epoch, count_steps
from tierfed.util.arrays import Floats
from tierfed.util.onnx_session import Session
from tierfed_broker.aggregation import Aggregator
from tierfed_broker.aggregation.broadcast import BroadcastWeights
from tierfed_broker.aggregation.heterofl import PartitionedAverage
from tierfed_broker.aggregation.tier_heads import TierHeads
from tierfed_broker.aggregation.trimmed_mean import TrimmedMean
from tierfed_broker.coordinator.commit import Ledger
from tierfed_broker.methods.dp.budget import DPRoundParams
from tierfed_broker.methods.dp.dp_fedavg import DPFedAvg
from tierfed_broker.methods.personal.fedgh import FedGH
from tierfed_broker.methods.personal.fedsak import FedSAK
from tierfed_broker.methods.secure_aggregation.round import SecureRound
from tierfed_broker.methods.split.server_half import ServerHalf, front_part
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.screening.suspects import Suspects
from tierfed_broker.rounds.weighting import MOST_GROWTH
from tierfed_broker.stages.plan import Stage


class Rounds:
    def __init__(self, ledger: Ledger, graphs: Mapping[str, bytes], send: Callable[[str, Message], None]) -> None:
        self._ledger = ledger
        self._send = send
        self._job = ledger.agenda.job
        self._model = ledger.agenda.model
        self._card = ledger.card
        self._state = ledger.state
        self.suspects = Suspects(self._state.status, self._job, self._card)
        self._session = lru_cache(2)(lambda name: Session(graphs[name]))
        self._first = cache(self._first_slice)

    def new(self, stage: Stage, terms: DPRoundParams | None = None, masked: bool = False) -> Round:
        ledger = self._ledger
        status = self._state.status
        sent = ledger.as_sent(weights := ledger.weights_for(stage), stage)
        kind = SecureRound if masked else Round
        aggregator = self._aggregator(stage, weights, sent, terms)
        return kind(
            stage,
            status.rounds,
            weights,
            sent,
            self._job,
            self._model,
            aggregator,
            status,
            ledger.traces,
            self._send,
            self.suspects,
            terms,
        )

    def start(self, round: Round, device: str, model: str, cut: Submodel) -> BroadcastWeights:
        """The weights of that model's tier, as the device is sent them."""
        common = round.aggregator.start(device, cut)
        tier = self._card.models[model].tier(cut.tier)
        if model == FRONT:
            return BroadcastWeights(common.values[front_part(self._card)], slices.sizes(self._card.models[FRONT], tier))
        if not self._job.is_personal:
            return common
        own = self._card.models[model]
        share = self._job.personal.share
        values = self._first(model, cut).copy()
        values[slices.shared(own, tier, share)] = common.values[
            slices.shared(self._model, self._model.tier(cut.tier), share)
        ]
        return BroadcastWeights(values, slices.sizes(own, tier))

    def back(self, round: Round, device: str, task: Task, samples: int) -> ServerHalf:
        samples = min(MOST_GROWTH * samples, task.samples) if task.kind == "measure" else MOST_GROWTH * samples
        steps = count_steps(samples, task.batch, task.epochs, task.steps) or batches_per_epoch(samples, task.batch)
        return ServerHalf(
            self._card, task, round.aggregator.start(device, task.submodel).values, steps + 1, self._session
        )

    def _first_slice(self, group: str, cut: Submodel) -> Floats:
        model = self._card.models[group]
        return quantize(self._state.personal[f"first/{group}"], model, self._job.compress.weight_bits)[
            cut.coordinates(model)
        ]

    def _aggregator(self, stage: Stage, weights: Floats, sent: Floats, terms: DPRoundParams | None) -> Aggregator:
        job = self._job
        model = self._model
        state = self._state
        if terms:
            return DPFedAvg(model, weights, sent, job, terms)
        if job.personal.merge == "fedsak":
            return FedSAK(model, weights, job, state.personal, state.status)
        if job.personal.merge == "fedgh":
            return FedGH(model, weights, sent, job.personal.head_lr)
        if job.server.rule != "mean":
            return TrimmedMean(model, weights, sent, job.server)
        if job.slicing.heads == "per-tier" and not stage.tier:
            return TierHeads(model, weights, job.round.shares, sent, state.personal)
        return PartitionedAverage(model, weights, None if stage.tier else job.round.shares, sent)
