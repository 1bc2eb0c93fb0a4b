"""Starting the tiers of a trained model: order its units, settle the Scaler, and let the narrow tiers recover."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from tierfed.card import Model
from tierfed.job import Job
from tierfed.job.trained import starting_trained
from tierfed_export.model.functional import Network
from tierfed_export.model.instantiate import seeded
from tierfed_export.model.modes import Pass
from tierfed_export.model.objectives import Tensors
from tierfed_export.model.user_code import Source, users_code
from tierfed_export.pretrained import effort
from tierfed_export.pretrained.detection import find_fresh_layers
from tierfed_export.pretrained.distillation import distil
from tierfed_export.pretrained.imitation import choose_imitation
from tierfed_export.pretrained.importance import importance_of_units
from tierfed_export.pretrained.ordering import arrange
from tierfed_export.pretrained.samples import read_samples, source_of
from tierfed_export.pretrained.teacher import Closeness, Teacher
from tierfed_export.pretrained.units import Units, first_units, take_all
from tierfed_export.slicing.index_groups import Groups

Report = Callable[[str], None]
_NOISE_SAMPLES = 256
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What a model's tiers start from."""

    job: Job
    """The job, with what export has settled about trained weights."""
    networks: dict[str, Network]
    order: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """As the card has it."""
    own: dict[str, Tensors] = field(default_factory=dict)
    """The tensors that a narrow tier has in place of its slices, by tier."""


def start_tiers(
    code: Source, job: Job, networks: dict[str, Network], groups: Groups, model: Model, progress: Report
) -> Start:
    """Prepare the tiers of a model that is trained already, and leave any other as it is.

    The widest tier's module is reordered in place. `model` describes all its tensors, the frozen ones too.
    """
    report = partial(_tell, progress)
    top, widest = next(iter(networks.items()))
    fresh = find_fresh_layers(code, job, top, widest.module)
    if fresh is None:
        if job.data.distil:
            log.warning("data.distil is not used, since the weights look untrained; see model.pretrained")
        return Start(job, networks)
    if not model.groups:
        return Start(starting_trained(job, job.model.scaler), networks)
    fix = "If its weights are not trained ones, set pretrained = false under [model]"
    with seeded(job.seed), users_code("the trained model failed on samples", fix):
        teacher = _make_teacher(job, widest, groups, fresh, report)
        return _start(job, networks, groups, model, teacher, report)


def _tell(progress: Report, line: str) -> None:
    """Also log a line of progress, for commands that show no other step of export. These steps may take minutes."""
    progress(line)
    log.info("%s", line)


def _make_teacher(job: Job, widest: Network, groups: Groups, fresh: Collection[str], report: Report) -> Teacher:
    """Give the widest tier the workstation's samples, or else random ones."""
    tensors = {name: tensor.detach().clone() for name, tensor in widest.module.named_parameters()}
    draw = _usable_draw(widest, tensors)
    trial = widest.objective.samples(3, draw)
    imitation = choose_imitation(widest, groups, fresh, trial)
    values = trial[0].numel() + imitation.observe(widest, tensors, trial, Pass())[0].numel()
    most = effort.count_samples(widest, effort.count_operations(widest, trial), values)
    if source := source_of(job):
        x = read_samples(job, source, widest.schema, most)
        if len(x) >= effort.FEWEST_SAMPLES:
            report(f"The weights are trained ones. Comparing the tiers on {len(x):,} samples of {source}")
            return Teacher(imitation, tensors, x, source)
        report(f"{source} has fewer than {effort.FEWEST_SAMPLES} samples, which is too few to distil on")
    report("The weights are trained ones. With no samples to distil on, the tiers are compared on random inputs")
    return Teacher(imitation, tensors, widest.objective.samples(min(most, _NOISE_SAMPLES), draw), source=None)


def _usable_draw(widest: Network, tensors: Tensors) -> int:
    """Choose the kind of random samples: only positive ones, if the model takes a root or a logarithm of them."""
    output = widest.forward(tensors, {"x": widest.objective.samples(3, 0)}, Pass())
    return 0 if output.isfinite().all() else 1


def _start(
    job: Job, networks: dict[str, Network], groups: Groups, model: Model, teacher: Teacher, report: Report
) -> Start:
    """Reorder the widest tier if that serves the narrow ones, and then distil into each of those."""
    top, *narrower = networks
    batches = effort.count_importance_batches(effort.count_operations(teacher.network, teacher.x[:2]))
    importance = importance_of_units(teacher, groups, batches)
    way = arrange(teacher, {name: networks[name] for name in narrower}, groups, importance)
    scaler = "The Scaler stays on" if way.has_scaler else "There is no Scaler"
    report(f"The units {'are ordered by importance' if way.is_reordered else 'keep their order'}. {scaler}")
    for name, tensor in take_all(groups, teacher.tensors, way.order).items():
        networks[top].module.get_parameter(name).detach().copy_(tensor)
    networks = {name: way.network(network) for name, network in networks.items()}

    own = {}
    if teacher.source and job.slicing.units == "prefix":
        learners = _learners(job, model)
        for name in narrower:
            units = first_units(groups, name, way.order)
            own[name] = _recover(teacher, networks[name], groups, units, learners, partial(_say, report, name))
    order = {group: tuple(units.tolist()) for group, units in way.order.items()} if way.is_reordered else {}
    job = starting_trained(job, way.has_scaler, teacher.source)
    return Start(job, networks, order, own)


def _say(report: Report, tier: str, rest: str) -> None:
    report(f"Tier {tier} {rest}")


def _learners(job: Job, model: Model) -> list[str]:
    """Name the tensors that distillation may change.

    A head that the gateway solves or trains has no offset. Nor do statistics and fixed tables learn by gradients.
    """
    heads = {tensor.name for tensor in model.tensors if tensor.role == "head" and job.personal.merge == "fedgh"}
    heads.update(model.head or ())
    narrowed = {tensor.name.rpartition(".")[0] for tensor in model.tensors if any(tensor.axes)}
    learners = []
    for tensor in model.tensors:
        layer, _, key = tensor.name.rpartition(".")
        is_weight = layer in narrowed and ("weight" in key or "bias" in key)
        if tensor.name not in heads and (tensor.role != "frozen" or is_weight):
            learners.append(tensor.name)
    return learners


def _recover(
    teacher: Teacher, network: Network, groups: Groups, units: Units, learners: list[str], say: Report
) -> Tensors:
    """Distil into one tier, and return those of its tensors that then differ from its slice."""
    sliced = take_all(groups, teacher.tensors, units)
    before = teacher.judge(network, sliced, units)
    say(f"{before.in_words}, as a slice")
    renormalised = take_all(groups, teacher.renormalised, units)
    start = sliced | {name: renormalised[name] for name in learners}
    steps = effort.count_steps(teacher.network, effort.count_operations(network, teacher.x[:2]))

    def progress(step: int, closeness: Closeness) -> None:
        if steps > effort.FEWEST_STEPS:
            say(f"{closeness.in_words}, at step {step:,} of {steps:,}")

    recovered = distil(teacher, network, units, start, learners, steps, before.error, progress)
    if not recovered:
        say("stays a slice, since distillation brings it no closer")
        return {}
    tensors, after = recovered
    say(f"{after.in_words}, after distillation")
    return {name: tensor for name, tensor in tensors.items() if not tensor.equal(sliced[name])}
