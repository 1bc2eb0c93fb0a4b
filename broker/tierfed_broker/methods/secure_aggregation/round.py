"""A round under secure aggregation. Each phase ends when every device that is left has answered, or its time is up.

If a band falls below its threshold, the round aborts: nobody is asked for the shares that would unmask anything.
"""

from enum import IntEnum

import numpy as np

from tierfed.compression import codec
from tierfed.errors import ProtocolError
from tierfed.privacy.bands import FEWEST_SURVIVORS, Band
from tierfed.privacy.words import Layout
from tierfed.protocol import upload
from tierfed.protocol.messages import Result
from tierfed.scoring import Tally
from tierfed.submodels.extraction import Submodel
from tierfed_broker.aggregation import Partial
from tierfed_broker.methods.secure_aggregation.unmasking import Unmasking, keys_size
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.uploads import check_result

SHORT_PHASE = 0.25
"""Of `round.deadline`, for a phase that moves only keys. Training and the masked words each get all of it."""


class Phase(IntEnum):
    """A note's step."""

    KEYS = 1
    SHARES = 2
    WORDS = 3
    REVEAL = 4


class SecureRound(Round):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._phase = Phase.KEYS
        self._keys: dict[str, bytes] = {}
        self._members: dict[str, int] = {}
        self._unmasking = Unmasking([])
        self._layouts: dict[Band, Layout] = {}
        self._survivors: list[str] = []
        self._revealed: list[str] = []

    def advance(self, now: float) -> None:
        if self._phase == Phase.REVEAL or not all(one.waiting for one in self.open.values()):
            return
        if self._phase == Phase.KEYS:
            self._members = {name: place for place, name in enumerate(sorted(self.open))}
            self._unmasking = Unmasking([self._keys[name] for name in self._members])
            for band in self._unmasking.bands:
                holder = self.open[sorted(self.open)[band.holders[0]]]
                self._layouts[band] = Layout(self.model, band, holder.task, holder.schema.outputs)
        left = self._survivors if self._phase == Phase.WORDS else list(self.open)
        if reason := self._shortage(left):
            for name in list(self.open):
                self.fail(name, reason)
            return
        for name, one in self.open.items():
            assert one.conversation
            one.conversation.answer(self._answer(self._members[name]))
            one.waiting = False
            one.ends = now + self.job.round.deadline * (1 if self._phase == Phase.SHARES else SHORT_PHASE)
            self.alarms.watch(name)
        self._phase = Phase(self._phase + 1)

    def announce(self, device: str, result: Result, now: float) -> None:
        if result.size and self._phase == Phase.REVEAL:
            super().announce(device, result, now)
        else:
            self.fail(device, "restarted, and lost its keys")

    def close(self) -> None:
        """A survivor's update is in the sum, whether or not it stayed to reveal its shares."""
        self.suspects.review(self.assignments, {})
        reason = self._shortage(self._revealed, 0) if self._phase == Phase.REVEAL else "the round was aborted"
        try:
            if not reason:
                self._add_sums()
        except ProtocolError as error:
            reason = str(error)
        for name in self._survivors:
            one = self.assignments[name]
            one.accepted = not reason
            one.failure = reason and (one.failure or reason)
            self.accepted |= {} if reason else {name: one}
        for name, one in self.assignments.items():
            words = 4 * sum(self._lengths(name)) if name in self._survivors else 0
            size = (one.conversation.bytes if one.conversation else 0) - words + (one.result.size if one.result else 0)
            self.status.devices[name].key_bytes = size
            self.status.traffic.keys = self.status.traffic.keys + size

    def _answer(self, member: int) -> bytes:
        if self._phase == Phase.SHARES:
            return self._unmasking.inbox(member, [self._members[name] for name in self.open])
        return self._unmasking.roster(member) if self._phase == Phase.KEYS else self._unmasking.survivors()

    def _shortage(self, left: list[str], quorum: int | None = None) -> str | None:
        if len(left) < (needed := max(FEWEST_SURVIVORS, self.quorum if quorum is None else quorum)):
            return f"secure aggregation was aborted, with {len(left)} of the {needed} devices that it needs"
        if band := self._unmasking.short_band([self._members[name] for name in left]):
            tier = self._layouts[band].tier.name
            return f"secure aggregation was aborted: fewer than {band.threshold} holders of {tier} were left"
        return None

    def _lengths(self, device: str) -> list[int]:
        return [self._layouts[band].length for band in self._unmasking.bands_held(self._members[device])]

    def _largest_note(self, device: str, assignment: Assignment, step: int) -> int:
        if step != self._phase or step == Phase.REVEAL:
            return 0
        if step == Phase.KEYS:
            return keys_size(self.model.tiers[::-1].index(self.model.tier(assignment.task.tier)))
        return (
            self._unmasking.shares_size(self._members[device])
            if step == Phase.SHARES
            else 4 * sum(self._lengths(device))
        )

    def _hear(self, device: str, assignment: Assignment, note: bytes, now: float) -> None:
        assert assignment.conversation
        if len(note) != self._largest_note(device, assignment, self._phase):
            raise ProtocolError(f"its {self._phase.name.lower()} have the wrong size")
        assignment.waiting = True
        if self._phase == Phase.KEYS:
            self._keys[device] = note
            assignment.seconds = now - assignment.started
        elif self._phase == Phase.SHARES:
            self._unmasking.take_shares(self._members[device], note)
        else:
            self._unmasking.take_words(self._members[device], note, self._lengths(device))
            self._survivors.append(device)
            traffic = self.status.traffic
            tier = self.model.tier(assignment.task.tier)
            if self.stage.kind == "train":
                traffic.updates = traffic.updates + len(note)
                traffic.values = traffic.values + len(note) // 4
                traffic.updates_float32 += 4 * tier.parameters

    def _check(self, device: str, result: Result) -> None:
        sizes = {upload.SHARES: self._unmasking.revealed_size(self._members[device])}
        check_result(result, self.assignments[device], self.job, sizes)

    def _accept(self, device: str, assignment: Assignment, blob: bytes) -> None:
        self._unmasking.take_revealed(self._members[device], upload.unpack(blob).get(upload.SHARES, b""))
        self._revealed.append(device)
        assignment.accepted = True
        assignment.download = None
        del self.open[device]

    def _add_sums(self) -> None:
        sums = {band: layout.decode(self._unmasking.unmasked(band)) for band, layout in self._layouts.items()}
        total, divisors = np.zeros((2, len(self.weights)), np.float32)
        for band, layout in self._layouts.items():
            holders = (name for name in self._survivors if self._members[name] in band.holders)
            total[layout.coordinates] = sums[band].values
            divisors[layout.held] = sum(self.assignments[name].task.masked for name in holders)
            self.norms |= {(self.version, tier): (norm, self.sent) for tier, norm in sums[band].norms.items()}
            if classes := sums[band].classes:
                confusion = classes.confusion
                self.tally = Tally(count=int(confusion.sum()), correct=int(confusion.trace()), classes=classes)
        own = (cut := Submodel(layout.tier.name)).coordinates(self.model)
        mean = codec.Sparse(len(own), slice(None), total[own] / divisors[own])
        within = sum(one.within for one in sums.values())
        self.aggregator.add_partial(Partial(cut, "", mean, divisors[own], within), 1.0, 1.0)
