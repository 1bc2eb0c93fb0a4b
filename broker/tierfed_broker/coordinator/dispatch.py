"""Giving each member of a cohort its task, and noting what the gateway then expects of it."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from tierfed.compression import codec
from tierfed.digests import describe
from tierfed.protocol.exchange import Conversation
from tierfed.protocol.messages import Message
from tierfed.protocol.transfer import chunk_for
from tierfed.workload import download_bytes
from tierfed_broker.aggregation.broadcast import DeltaCache
from tierfed_broker.coordinator.commit import Ledger
from tierfed_broker.coordinator.savings import count_task
from tierfed_broker.methods.assembly import Rounds
from tierfed_broker.methods.screening import Checks
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.round import Round
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.stages.training import Tasks


class Dispatch:
    def __init__(
        self, ledger: Ledger, rounds: Rounds, downlink: DeltaCache, chunk: int, send: Callable[[str, Message], None]
    ) -> None:
        self._ledger = ledger
        self._rounds = rounds
        self._downlink = downlink
        self._chunk = chunk
        self._send = send
        self._agenda = ledger.agenda
        self._status = ledger.state.status
        self._job = ledger.agenda.job
        self._tasks = 0

    def assign(self, into: Round, cohort: list[Candidate], now: float) -> None:
        job = self._job
        status = self._status
        stage = into.stage
        card = self._ledger.card
        norm = self._norm_for(into)
        seconds = self._agenda.seconds(now)
        checks = Checks(status, job, stage, cohort, into.suspects)
        tasks = Tasks(self._agenda, stage, self._agenda.position(status), cohort, into.traces, card, checks, into.terms)
        for member, (name, measure) in zip(cohort, tasks.duties().items(), strict=True):
            self._tasks += 1
            start = self._rounds.start(into, name, member.model, tasks.cut(member))
            parcel = self._downlink.parcel(name, member.plan.tier.name, start, member.report.runs_tables)
            task = tasks.make(f"{status.starts}.{self._tasks}", member, parcel, measure, member.known.last_used)
            task = replace(task, norm=norm, version=into.version, seconds=seconds)
            if member.report.relays and stage.kind == "evaluate" and stage.tier and task.samples:
                task = replace(task, withheld=self._ledger.promotion.foreseen_objection(stage.tier))
            estimate = member.known.estimate
            load = member.load
            saved = download_bytes(member.plan.tier, job) - parcel.expected_bytes
            asked = load._replace(norm_operations=load.norm_operations * bool(measure), bytes=load.bytes - saved)
            assignment = Assignment(
                task=task,
                model=card.models[member.model],
                schema=card.schema(member.model),
                base=into.sent,
                blobs=parcel.blobs,
                started=now,
                ends=now + seconds,
                chunk=chunk_for(estimate.link, self._chunk),
                samples=member.report.samples,
                steps=load.steps,
                work=member.plan.work,
                joules=member.power.joules(asked) if estimate.battery_wh else None,
                score=max(member.score, job.score.floor),
                site=job.sites.weights[name] if member.report.relays else None,
                counted=checks.counted_samples(member),
                guessing_tier=task.tier if member.report.runs_tables or task.slice != "prefix" else task.guess,
            )
            if task.has_exchanges:
                pushes = not member.report.runs_tables  # The C client takes only what it has pulled.
                assignment.conversation = Conversation(task.id, assignment.chunk, partial(self._send, name), pushes)
            if member.plan.tier.cut:
                assignment.back = self._rounds.back(into, name, task, member.report.samples)
            if stage.kind == "train":
                member.known.density = task.density
                member.known.bits = task.bits
                count_task(status.savings, member, assignment.joules, stage, self._agenda)
            estimate.graphs += (task.tier,) * (stage.kind == "train" and task.tier not in estimate.graphs)
            if estimate.battery_wh and stage.shared:
                estimate.joules_per_step = load.step_operations * estimate.joules_per_operation
            into.adopt(name, assignment)
            self._send(name, task)

    def _norm_for(self, into: Round) -> str | None:
        stage = into.stage
        if stage.kind != "evaluate" or not stage.tier:
            return None
        if (moments := self._ledger.model_to_score(stage).norm) is None:
            return None
        contents = codec.encode(moments.ravel())
        name = describe(contents).digest
        into.blobs[name] = contents
        return name
