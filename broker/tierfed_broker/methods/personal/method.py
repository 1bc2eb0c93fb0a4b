"""Where personal models meet the round: which model each device trains, and which of its layers travel."""

from collections.abc import Sequence
from functools import cache

import onnx
from msgspec.structs import replace

from tierfed.compression.quantization import quantize
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Aggregator
from tierfed_broker.aggregation.broadcast import BroadcastWeights
from tierfed_broker.methods.method import Method
from tierfed_broker.methods.personal.fedgh import FedGH
from tierfed_broker.methods.personal.fedsak import FedSAK
from tierfed_broker.methods.personal.stage import Personalize
from tierfed_broker.methods.personal.uploads import ClassMeansReader, NoUpdateReader, SharedLayersReader
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.selection.candidate import Candidate, Demand, Ineligible
from tierfed_broker.state.records import DeviceRecord


class PersonalModels(Method):
    """Shares only some layers. Each device keeps the others, and may have a model of its group's own."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._rules = context.job.personal
        self._first_weights = cache(self._cut_first_weights)

    def objection(self, name: str, device: DeviceRecord, demand: Demand) -> Ineligible | None:
        if not device.report.knows(Personalize.task_kind):
            return Ineligible("its client cannot keep a personal model", lasting=True)
        if demand.task_kind == Personalize.task_kind and not device.updates and self._rules.share != "all":
            return Ineligible("it has not trained its own layers yet", lasting=True)
        return None

    def model_for(self, name: str) -> str:
        return self._context.job.group_of(name)

    def aggregator(self, stage: Stage, weights: Floats, sent: Floats) -> Aggregator | None:
        context = self._context
        if self._rules.merge == "fedsak":
            return FedSAK(context.model, weights, context.job, context.state.personal, context.record)
        if self._rules.merge == "fedgh":
            return FedGH(context.model, weights, sent, self._rules.head_lr)
        return None

    def starting_weights(self, member: Candidate, submodel: Submodel, common: BroadcastWeights) -> BroadcastWeights:
        """Put the shared layers into the group's first weights. A device replaces the others with its own."""
        share = self._rules.share
        common_model = self._context.model
        own_model = self._context.card.models[member.model]
        tier = own_model.tier(submodel.tier)
        shared = common.values[slices.shared(common_model, common_model.tier(submodel.tier), share)]
        values = self._first_weights(member.model, submodel).copy()
        values[slices.shared(own_model, tier, share)] = shared
        return BroadcastWeights(values, slices.sizes(own_model, tier))

    def configure(self, round: Round, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            assignment.task = replace(assignment.task, share=self._rules.share)
            if round.stage.trains:
                self._configure_training(assignment)

    def _configure_training(self, assignment: Assignment) -> None:
        reader_type: type[SharedLayersReader | NoUpdateReader] = SharedLayersReader
        if self._rules.share == "none":
            reader_type = NoUpdateReader
        elif self._rules.merge == "fedgh":
            reader_type = ClassMeansReader
            assignment.task = replace(assignment.task, means=True, samples=self._context.job.train.norm_samples)
        plain = assignment.reader
        assignment.reader = reader_type(plain.device, plain.model, plain.schema, common=self._context.model)

    def _cut_first_weights(self, group: str, submodel: Submodel) -> Floats:
        context = self._context
        model = context.card.models[group]
        weights = quantize(context.state.personal[f"first/{group}"], model, context.job.compress.weight_bits)
        return submodel.placement(model).take(weights)


def with_bare_graph(graphs: dict[str, bytes]) -> dict[str, bytes]:
    """Add an inference graph whose only input is `x`. A device completes it with its own weights and statistics."""
    model = onnx.load_from_string(graphs["infer"])
    for entry in [entry for entry in model.graph.input if entry.name != "x"]:
        model.graph.input.remove(entry)
    return graphs | {"bare": bytes(model.SerializeToString(deterministic=True))}
