"""A round under secure aggregation. Each phase ends when every device that is left has answered, or its time is up.

If a band falls below its threshold, the round aborts: nobody is asked for the shares that would unmask anything.
"""

from enum import IntEnum

import numpy as np
from msgspec.structs import replace

from tierfed.compression import codec
from tierfed.errors import ProtocolError
from tierfed.privacy.bands import FEWEST_SURVIVORS, Band
from tierfed.privacy.contributors import contributors, would_expose
from tierfed.privacy.pass_sums import PassSums
from tierfed.privacy.words import Layout
from tierfed.protocol import upload
from tierfed.protocol.messages import PASS_KINDS, Result
from tierfed.scoring import Tally
from tierfed.submodels.extraction import Submodel
from tierfed_broker.aggregation import Partial
from tierfed_broker.methods.secure_aggregation.unmasking import Unmasking, keys_size
from tierfed_broker.rounds.round import Round

SHORT_PHASE = 0.25
"""The share of `round.deadline` for a phase that moves only keys. Training and the vectors each get all of it."""


class Phase(IntEnum):
    """The phases of the protocol, numbered as the `step` of their notes."""

    KEYS = 1
    SHARES = 2
    VECTORS = 3
    REVEAL = 4


class SecureRound(Round):
    """A round whose devices move in step through the protocol of Bonawitz et al. (2017)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._phase = Phase.KEYS
        self._keys: dict[str, bytes] = {}
        self._members: dict[str, int] = {}
        """Each device's number in the roster."""
        self._unmasking = Unmasking([])
        self._layouts: dict[Band, Layout] = {}
        self._survivors: list[str] = []
        """The devices whose masked vectors have arrived."""
        self._revealed: list[str] = []

    def advance(self, now: float) -> None:
        if self._phase == Phase.REVEAL or not all(assignment.waiting for assignment in self.open.values()):
            return
        if self._phase == Phase.KEYS:
            self._draw_up_roster()
        left = self._survivors if self._phase == Phase.VECTORS else list(self.open)
        if reason := self._shortage(left, self.quorum) or self._exposure(left):
            for name in list(self.open):
                self.fail(name, reason)
            return
        share_of_deadline = 1 if self._phase == Phase.SHARES else SHORT_PHASE
        for name, assignment in self.open.items():
            assert assignment.conversation
            assignment.conversation.answer(self._answer(self._members[name]))
            assignment.waiting = False
            assignment.ends = now + self.context.job.round.deadline * share_of_deadline
            self.alarms.watch(name)
        self._phase = Phase(self._phase + 1)

    def announce(self, device: str, result: Result, now: float) -> None:
        if result.size and self._phase == Phase.REVEAL:
            super().announce(device, result, now)
        else:
            self.fail(device, "restarted, and lost its keys")

    def close(self) -> None:
        """Unmask the sums. A survivor's update is in them, whether or not it stayed to reveal its shares."""
        self.suspects.review(self.assignments, {})
        failure = self._shortage(self._revealed, 0) if self._phase == Phase.REVEAL else "the round was aborted"
        if not failure:
            try:
                self._add_sums()
            except ProtocolError as error:
                failure = str(error)
        for name in self._survivors:
            assignment = self.assignments[name]
            assignment.accepted = not failure
            assignment.failure = (assignment.failure or failure) if failure else None
            if not failure:
                self.accepted[name] = assignment
        self._count_key_bytes()

    def contributed(self, device: str) -> bool:
        """Say whether a member's feature sums were wanted in any band, and not zeros in their place."""
        return any(self._members[device] in members for members in contributors(self._unmasking.bands).values())

    def _draw_up_roster(self) -> None:
        names = sorted(self.open)
        self._members = {name: number for number, name in enumerate(names)}
        self._unmasking = Unmasking([self._keys[name] for name in names])
        for band in self._unmasking.bands:
            holder = self.open[names[band.holders[0]]]
            self._layouts[band] = Layout(self.context.model, band, holder.task, holder.reader.schema.outputs)

    def _answer(self, member: int) -> bytes:
        if self._phase == Phase.KEYS:
            return self._unmasking.roster(member)
        if self._phase == Phase.SHARES:
            return self._unmasking.inbox(member, [self._members[name] for name in self.open])
        return self._unmasking.survivors()

    def _shortage(self, left: list[str], quorum: int) -> str | None:
        """Say why these devices are too few to go on with."""
        needed = max(FEWEST_SURVIVORS, quorum)
        if len(left) < needed:
            return f"secure aggregation was aborted, with {len(left)} of the {needed} devices that it needs"
        if band := self._unmasking.short_band([self._members[name] for name in left]):
            tier = self._layouts[band].tier.name
            return f"secure aggregation was aborted: fewer than {band.threshold} holders of {tier} were left"
        return None

    def _exposure(self, left: list[str]) -> str | None:
        """Say why the bands' sums over these devices would give away the classes of one or two, if they would."""
        sums_by_class = any(self.assignments[name].task.features for name in left)
        if sums_by_class and would_expose(self._unmasking.bands, [self._members[name] for name in left]):
            return "secure aggregation was aborted: two tiers' sums would differ by fewer than three devices"
        return None

    def _vector_lengths(self, device: str) -> list[int]:
        return [self._layouts[band].length for band in self._unmasking.bands_held(self._members[device])]

    def _section_sizes(self, device: str) -> dict[str, int]:
        return {upload.SHARES: self._unmasking.revealed_size(self._members[device])}

    def _largest_note(self, device: str, step: int) -> int:
        if step != self._phase or step == Phase.REVEAL:
            return 0
        if step == Phase.KEYS:
            model = self.context.model
            return keys_size(model.tiers[::-1].index(model.tier(self.assignments[device].task.tier)))
        if step == Phase.SHARES:
            return self._unmasking.shares_size(self._members[device])
        return 4 * sum(self._vector_lengths(device))

    def _hear(self, device: str, note: bytes, now: float) -> None:
        assignment = self.assignments[device]
        if len(note) != self._largest_note(device, self._phase):
            raise ProtocolError(f"its {self._phase.name.lower()} have the wrong size")
        assignment.waiting = True
        if self._phase == Phase.KEYS:
            self._keys[device] = note
            assignment.seconds = now - assignment.started
        elif self._phase == Phase.SHARES:
            self._unmasking.take_shares(self._members[device], note)
        else:
            self._unmasking.take_masked_vectors(self._members[device], note, self._vector_lengths(device))
            self._survivors.append(device)
            if self.stage.trains:
                traffic = self.context.record.traffic
                traffic.updates += len(note)
                traffic.values += len(note) // 4
                traffic.updates_float32 += 4 * self.context.model.tier(assignment.task.tier).parameters
            elif self.stage.task_kind in PASS_KINDS:
                self.context.record.traffic.sums += len(note)

    def _accept(self, device: str, blob: bytes) -> None:
        self._unmasking.take_revealed(self._members[device], upload.unpack(blob).get(upload.SHARES, b""))
        self._revealed.append(device)
        assignment = self.open.pop(device)
        assignment.accepted = True
        assignment.download = None

    def _add_sums(self) -> None:
        sums = {band: layout.decode(self._unmasking.unmasked(band)) for band, layout in self._layouts.items()}
        total, divisors = np.zeros((2, len(self.weights)), np.float32)
        for band, layout in self._layouts.items():
            holders = (name for name in self._survivors if self._members[name] in band.holders)
            total[layout.coordinates] = sums[band].values
            divisors[layout.held] = sum(self.assignments[name].task.masked for name in holders)
            self.sums.norms |= {(self.version, tier): (norm, self.sent) for tier, norm in sums[band].norms.items()}
            self._add_passes(sums[band].passes)
            if classes := sums[band].classes:
                self.sums.masked_tally = Tally.of_counts(classes, self.context.card.data)
        widest = Submodel(list(self._layouts.values())[-1].tier.name)
        held = widest.coordinates(self.context.model)
        mean = codec.Sparse(len(held), slice(None), total[held] / divisors[held])
        votes = sum(band_sums.within for band_sums in sums.values())
        self.aggregator.add_partial(Partial(widest, "", mean, divisors[held], votes), 1.0, 1.0)

    def _add_passes(self, found: PassSums) -> None:
        """Keep what one band has of a census, moments, feature sums, a fit or a gradient's loss."""
        kept = self.sums.masked_passes
        kept.census = kept.census or found.census
        kept.features |= found.features
        kept.fit = kept.fit or found.fit
        self.sums.norms |= {(self.version, tier): (norm, self.sent) for tier, norm in found.norms.items()}
        for assignment in self.assignments.values():
            if assignment.result and found.loss is not None:  # The cohort's loss stands in for each device's.
                assignment.result = replace(assignment.result, loss=found.loss)

    def _count_key_bytes(self) -> None:
        record = self.context.record
        for name, assignment in self.assignments.items():
            exchanged = assignment.conversation.bytes if assignment.conversation else 0
            vectors = 4 * sum(self._vector_lengths(name)) if name in self._survivors else 0
            revealed = assignment.result.size if assignment.result else 0
            record.devices[name].key_bytes = exchanged - vectors + revealed
            record.traffic.keys += exchanged - vectors + revealed
