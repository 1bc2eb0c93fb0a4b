"""Turning a cohort's plans into tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from tierfed.card import Card
from tierfed.job import Job
from tierfed.privacy.bands import FEWEST_SURVIVORS
from tierfed.protocol.messages import MAX_SAMPLES, PROTOCOL, Task, rounded
from tierfed.schema import Schema
from tierfed.scoring.classes import is_scored_by_class
from tierfed.submodels.extraction import Submodel
from tierfed.workload import download_bytes
from tierfed_broker.aggregation.broadcast import WeightPayload
from tierfed_broker.aggregation.update_sketches import UpdateSketches
from tierfed_broker.methods.dp.budget import DPRoundParams
from tierfed_broker.methods.screening import Checks
from tierfed_broker.rounds.weighting import planned_weight
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.selection.schedules import device_factor, retained, round_density, share_of_lr
from tierfed_broker.stages.plan import Agenda, Stage


def is_masked(job: Job, schema: Schema, stage: Stage, cohort: Sequence[Candidate]) -> bool:
    """Say whether a stage runs under secure aggregation. Scores by class do where they can, and else are not sent."""
    if not job.privacy.secure_aggregation:
        return False
    if stage.kind != "evaluate":
        return stage.kind in ("train", "measure")
    can_mask_scores = all(member.report.protocol >= PROTOCOL for member in cohort)
    return is_scored_by_class(schema) and can_mask_scores and len(cohort) >= FEWEST_SURVIVORS


@dataclass(frozen=True)
class Tasks:
    """The tasks of one round."""

    agenda: Agenda
    stage: Stage
    version: int
    cohort: Sequence[Candidate]
    traces: UpdateSketches
    card: Card
    checks: Checks
    terms: DPRoundParams | None = None

    def cut(self, member: Candidate) -> Submodel:
        tier = member.plan.tier
        slicing = self.agenda.job.slicing
        whole = tier == self.agenda.model.tiers[0]
        if self.stage.tier or slicing.units == "prefix" or whole or member.report.runs_tables or tier.cut:
            return Submodel(tier.name)
        key = self.version * slicing.stride if slicing.units == "rolling" else self._seed(member)
        return Submodel(tier.name, slicing.units, key % 2**32)

    def duties(self) -> dict[str, list[str]]:
        """Who measures which tiers. Norm statistics belong to one width, and need a device that holds its prefix.

        In a shared round each device covers its own tier, and the narrowest that can also cover a tier with
        nobody in the cohort. Asynchronous tasks come a few at a time, and cover only their own, as the C client does.
        A child gateway covers whichever its own devices do. Under secure aggregation each covers all that it can, since
        a sum must have several in it. A split device covers none, which would double its exchanges.
        """
        duties: dict[str, list[str]] = {member.device: [] for member in self.cohort}
        if self.stage.tier and self.stage.kind == "measure":
            return {name: [self.stage.tier.name] for name in duties}
        if self.stage.kind == "keep":
            return {one.device: [one.plan.tier.name] * bool(one.plan.tier.norm_channels) for one in self.cohort}
        if self.stage.shared and self.version and self.agenda.wants_model(self.version):
            able = [one for one in self.cohort if self.cut(one).rule == "prefix" and not one.plan.tier.cut]
            secure = self.agenda.job.privacy.secure_aggregation
            sites = {one.device for one in able if one.report.relays or secure}
            together = self.agenda.job.server.mode == "sync"
            for tier in self.agenda.model.tiers:
                widths = {
                    one.device: one.plan.tier.width
                    for one in able
                    if not one.report.runs_tables or one.plan.tier.name == tier.name
                }
                narrowest = min((width for width in widths.values() if width >= tier.width), default=None)
                for name, width in widths.items():
                    covers = name in sites or width == (narrowest if together else tier.width)
                    if tier.norm_channels and covers and width >= tier.width:
                        duties[name].append(tier.name)
        return duties

    def make(self, id: str, member: Candidate, parcel: WeightPayload, measure: list[str], used: str | None) -> Task:
        job = self.agenda.job
        stage = self.stage
        cut = self.cut(member)
        wants_ranges = stage.kind == "evaluate" and stage.closing and not stage.in_use and self.agenda.wants_ranges
        upload = member.load.bytes - download_bytes(member.plan.tier, job)
        task = Task(
            id=id,
            kind=stage.kind,
            model=member.model,
            version=self.version,
            tier=cut.tier,
            slice=cut.rule,
            key=cut.key,
            weights=parcel.whole[0].digest,
            size=parcel.whole[0].size,
            check=parcel.check,
            patch=parcel.patch[0].digest if parcel.patch else None,
            patch_size=parcel.patch[0].size if parcel.patch else 0,
            seconds=job.round.deadline,
            seed=self._seed(member),
            batch=member.plan.batch,
            reserve=ceil(round(1e4 * member.power.stop_at(upload), 6)) / 1e4,
            holdout=0.0 if member.plan.tier.cut else self.agenda.holdout,
            measure=",".join(measure),
            samples=job.train.norm_samples if measure or wants_ranges else 0,
            share=job.personal.share if job.is_personal else None,
            cut_bits=job.split.bits if member.plan.tier.cut else 32,
            used=used,
        )
        schema = self.card.schema(member.model)
        if self._is_masked:
            task = replace(task, masked=rounded(self._weight(member) / self._greatest_weight), key=stage.closing)
        if stage.kind in ("evaluate", "keep"):
            may_tell_classes = self._is_masked or not (job.privacy.secure_aggregation or job.privacy.epsilon)
            task = replace(task, classes=may_tell_classes and is_scored_by_class(schema), in_use=stage.in_use)
        if member.report.runs_tables and (table := member.plan.tier.table):
            task = replace(task, table=table.blob.digest, table_size=table.blob.size)
        if stage.kind == "poll":
            samples = min(job.score.poll * task.batch, MAX_SAMPLES)
            task = replace(task, samples=samples, mask_loss=job.train.masked_loss)
        elif stage.kind == "train":
            task = self._guarded(self._training(task, member))
        return self.checks.added_to(task, member, schema)

    @cached_property
    def _is_masked(self) -> bool:
        return is_masked(self.agenda.job, self.card.data, self.stage, self.cohort)

    def _weight(self, member: Candidate) -> float:
        samples = min(member.report.samples, self.checks.counted_samples(member))
        return planned_weight(samples, member.plan.work, self.agenda.job.round.weighting)

    @cached_property
    def _greatest_weight(self) -> float:
        return max(map(self._weight, self.cohort))

    def _guarded(self, task: Task) -> Task:
        """With what the job keeps from the gateway."""
        job = self.agenda.job
        terms = self.terms
        if job.personal.merge == "fedgh":
            return replace(task, means=True, samples=job.train.norm_samples)
        if task.masked:
            density = rounded(round_density(job, self.stage, self.version)) or 1.0
            task = replace(task, density=density, least=job.compress.min_values, feedback=task.feedback * (density < 1))
        if not terms:
            return task
        if job.privacy.noise_on == "device":
            task = replace(task, bound=terms.clip, noise=terms.update_noise, count_noise=terms.count_noise)
        return replace(task, quiet=True, bound=terms.clip if task.masked else task.bound)

    def _seed(self, member: Candidate) -> int:
        number = self.version + self.stage.closing * (self.stage.kind == "train")
        entropy = [self.agenda.job.seed, number, crc32(member.device.encode())]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def _training(self, task: Task, member: Candidate) -> Task:
        job = self.agenda.job
        stage = self.stage
        plan = member.plan
        rate = stage.rate if stage.tier else share_of_lr(job, self.version)
        if member.report.relays:  # A tier's own rounds leave no remainder to send later, so they are dense.
            density = 1.0 if stage.tier else job.sites.density
            return replace(task, alone=bool(stage.tier), lr=job.train.lr * rate, density=density, bits=job.sites.bits)
        if job.score.lr:
            rate *= 1 + max(member.score, job.score.floor)
        curved = []
        if job.compress.curvature and self.version and plan.coding.density < 1 and not task.table:
            curved = self.traces.layers_to_curve(member.device, np.random.default_rng(task.seed))
        return replace(
            task,
            alone=stage.tier is not None,
            epochs=plan.epochs,
            steps=plan.steps,
            lr=rounded(plan.lr * rate * device_factor(job, member.device, plan)),
            momentum=job.train.momentum if plan.copies else 0.0,
            decay=job.train.weight_decay,
            clip=job.train.clip,
            proximal=job.train.proximal if plan.copies else 0.0,
            nested=",".join(tier.name for tier in plan.nested),
            distil=bool(plan.nested) and job.slicing.distil,
            mask_loss=job.train.masked_loss,
            mask_rows=job.round.masked_rows,
            density=rounded(plan.coding.density),
            bits=plan.coding.bits,
            codec="top-k" if task.table else plan.coding.codec,
            feedback=rounded(retained(job, round_density(job, stage, self.version))),
            curved=",".join(map(str, curved)),
        )
