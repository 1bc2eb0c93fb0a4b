"""A parent gateway's side of the hierarchy. It takes each child for one device, which sends sums and not an update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import fields, replace

from tierfed.errors import ProtocolError
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed_broker.aggregation import Partial
from tierfed_broker.methods.method import Method, calibrating_all_it_holds
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.uploads import DecodedUpload, Sections, UploadReader, read_change
from tierfed_broker.selection.candidate import Demand, Ineligible
from tierfed_broker.selection.passes import gradient_bits
from tierfed_broker.stages.evaluate import Evaluate
from tierfed_broker.stages.passes.gradient import GradientRound, Probe
from tierfed_broker.stages.training import TrainingStage
from tierfed_broker.state.records import DeviceRecord

_LEFT_TO_THE_CHILD = {
    *("epochs", "steps", "optimizer", "momentum", "beta2", "decay", "clip", "proximal", "nested", "distil"),
    *("mask_loss", "mask_rows", "codec", "feedback", "curved"),
}
_UNSET = {field.name: field.default for field in fields(Task) if field.name in _LEFT_TO_THE_CHILD}


@dataclass
class SumsReader(UploadReader):
    """Reads a child gateway's mean change and its divisors: for all of its devices, or for those of each tier."""

    shares: Mapping[str, float] = field(kw_only=True)

    def sizes(self, task: Task) -> dict[str, int]:
        sizes = super().sizes(task)
        length = self.tier(task).parameters
        for tier in self.model.tiers:
            mean, divisors = upload.sum_sections(tier.name)
            sizes[mean] = task.coding.largest_size(length, len(self.model.tensors))
            sizes[divisors] = upload.divisors_size(length)
        return sizes

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        decoded = super().read(task, sections)
        length = self.tier(task).parameters
        groups = [tier.name for tier in self.model.tiers]
        if task.alone or not self.shares:
            groups.insert(0, "")
        for group in groups:
            mean, divisors = (sections.get(name) for name in upload.sum_sections(group))
            if mean is not None and divisors is not None:
                change = read_change(mean, length)
                decoded.partials.append(Partial(task.submodel, group, change, upload.decode_divisors(divisors, length)))
                decoded.update_bytes += len(mean) + len(divisors)
        if not decoded.partials:
            raise ProtocolError("the upload has no sums; if the parent has round.shares, the child needs them too")
        return decoded


@dataclass
class ParentGateway(Method):
    """Gives tasks to the child gateways that the job names, and turns away any other."""

    context: RunContext

    def objection(self, name: str, device: DeviceRecord, demand: Demand) -> Ineligible | None:
        if device.report.relays and name not in self.context.job.sites.weights:
            return Ineligible("it is a gateway that sites.weights does not name", lasting=True)
        return None

    def configure(self, round: Round, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            if assignment.member.report.relays:
                self._configure_child(round, assignment)

    def _configure_child(self, round: Round, assignment: Assignment) -> None:
        job = self.context.job
        stage = round.stage
        task = calibrating_all_it_holds(assignment.task, round)
        if isinstance(stage, TrainingStage):
            density = 1.0 if stage.tier else job.sites.density  # Fine-tuning leaves no remainder to send later.
            lr = job.train.lr * stage.lr_share(round)
            task = replace(task, **_UNSET, lr=lr, density=density, bits=job.sites.bits)
        elif isinstance(stage, GradientRound):  # A gradient leaves no remainder either.
            task = replace(task, codec=_UNSET["codec"], density=1.0, bits=gradient_bits(job.sites.bits))
        elif isinstance(stage, Probe):
            task = replace(task, probe=True)
        elif isinstance(stage, Evaluate) and stage.wants_ranges:
            task = replace(task, withheld=self.context.promotion.foreseen_objection(stage.tier))
        if stage.trains:
            plain = assignment.reader
            assignment.reader = SumsReader(plain.device, plain.model, plain.schema, shares=job.round.shares)
        assignment.task = task
        assignment.reader.is_one_device = False
        assignment.factor = job.sites.weights[assignment.member.device]
