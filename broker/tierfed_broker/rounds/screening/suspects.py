"""Which devices look wrong, and why. The evidence is their surveys and guesses, or under masking their own word."""

import logging
from collections.abc import Mapping

from tierfed.card import MAIN, Card
from tierfed.job import Job
from tierfed.screening.findings import (
    FEWEST_PEERS,
    WRONG_DATA,
    Finding,
    Severity,
    examine,
    examine_each,
    is_odd,
    usual_of,
)
from tierfed.screening.guesses import Comparison, swap_cause
from tierfed.util.arrays import Array
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.uploads import DecodedUpload
from tierfed_broker.state.records import Doubt, RunRecord

MOST_SURVEYS = 32
"""The number of devices whose latest surveys are remembered."""
ROUNDS_TO_RECHECK = 10
"""The rounds after which a suspect device, or a distrusted card, is checked again."""
_DECLINED = f"declined: {WRONG_DATA}"
log = logging.getLogger(__name__)


class Suspects:
    """The judge of devices' data, which keeps `suspect` and `doubt` in each device's record up to date."""

    def __init__(self, record: RunRecord, job: Job, card: Card) -> None:
        self._record = record
        self._schema = card.data
        self._has_batch_norm = bool(card.models[MAIN].tiers[0].norm_channels)
        self._enabled = job.limits.screen
        self._card_distrusted_until = 0
        self._usual = card.data.usual
        self._learn_usual()
        if not self._enabled:
            for name in record.devices:
                self._note(name, None)

    @property
    def limit(self) -> float:
        """The magnitude beyond which a scaled input is a glitch, or 0 while nobody knows."""
        usual = self._schema.usual or self._usual
        return usual.limit if usual else 0.0

    @property
    def trusts_card(self) -> bool:
        """Whether devices should check themselves against the card. They should not if most of them differ from it."""
        return self._record.rounds >= self._card_distrusted_until

    def severity(self, name: str) -> int:
        """Return how grave the doubt about a device is, or 0 if there is none or the operator has overruled it."""
        device = self._record.devices[name]
        return device.doubt.severity if device.doubt and not device.trusted else 0

    def must_wait(self, name: str, upload: DecodedUpload, assignment: Assignment) -> bool:
        """Say whether an update must wait for the round's end, when all the evidence is in, before it is added."""
        if not assignment.task.asks_for_survey:
            return False
        if assignment.is_outsized or self.severity(name) == Severity.WRONG:
            return True
        if not upload.survey:
            return False
        return not self._usual or is_odd(examine(upload.survey, self._usual, self._schema))

    def review(self, assignments: Mapping[str, Assignment], uploads: Mapping[str, DecodedUpload]) -> None:
        """Weigh the evidence of a round that is closing."""
        for name, upload in uploads.items():
            has_figures = upload.norms or upload.tally.count
            if has_figures and not upload.survey and self.severity(name) == Severity.GLITCH:
                self._note(name, None)  # Pooling names it again, if its figures are still far out.
        self._hear_self_checks(assignments)
        self._compare_surveys(assignments, uploads)
        for tier in {assignment.guessing_tier for assignment in assignments.values()}:
            guesses = {
                name: upload.guesses
                for name, upload in uploads.items()
                if upload.guesses is not None and assignments[name].guessing_tier == tier
            }
            self._compare_guesses(guesses)

    def name(self, name: str, cause: str) -> None:
        """Name a device whose statistics or scores had to be left out, unless a cause is known already."""
        if not self._record.devices[name].doubt:
            self._note(name, Finding(Severity.GLITCH, cause))

    def _hear_self_checks(self, assignments: Mapping[str, Assignment]) -> None:
        """Note what devices found when they checked their own data. If most are odd, distrust the card instead."""
        findings: dict[str, Finding | None] = {}
        for name, assignment in assignments.items():
            result = assignment.result
            if assignment.task.screen != "device":
                continue
            if (assignment.failure or "").startswith(_DECLINED):
                findings[name] = Finding(Severity.WRONG, str(assignment.failure).removeprefix(_DECLINED))
            elif result and result.suspect:
                findings[name] = Finding(Severity.ODD if result.odd else Severity.GLITCH, result.suspect)
            elif result:
                findings[name] = None
        odd_devices = sum(map(is_odd, findings.values()))
        if 2 * odd_devices > len(assignments):
            self._card_distrusted_until = self._record.rounds + ROUNDS_TO_RECHECK
            findings = dict.fromkeys(findings)
        for name, finding in findings.items():
            self._note(name, finding)

    def _compare_surveys(self, assignments: Mapping[str, Assignment], uploads: Mapping[str, DecodedUpload]) -> None:
        """Judge the round's surveys against the card and the fleet's latest, and remember them."""
        record = self._record
        fresh = {name: upload.survey for name, upload in sorted(uploads.items()) if upload.survey}
        if not fresh:
            return
        surveys = {name: survey for name, survey in record.surveys.items() if name not in fresh} | fresh
        for name, finding in examine_each(surveys, self._schema.usual, self._schema).items():
            doubt = record.devices[name].doubt
            if doubt and doubt.swapped:
                continue
            # An old survey can clear a device, once the fleet has come to read as it does. It cannot accuse one.
            is_cleared = doubt and doubt.severity >= Severity.ODD and not is_odd(finding)
            if name in fresh or is_cleared:
                self._note(name, finding)
        record.surveys = dict(list(surveys.items())[-MOST_SURVEYS:])
        self._learn_usual()
        for name in fresh:
            doubt = record.devices[name].doubt
            had_limit = self._schema.usual or assignments[name].task.limit
            if doubt and self.limit and not had_limit:
                doubt.recheck = 0  # A few glitches may explain it, which the limit will now leave out.

    def _compare_guesses(self, guesses: Mapping[str, Array]) -> None:
        """Look for swapped labels, by comparing the confusion matrices of one tier's model on each device."""
        if not guesses:
            return
        comparison = Comparison(guesses, self._schema.outputs)
        for name in guesses:
            device = self._record.devices[name]
            doubt = device.doubt
            device.leads = comparison.leads(name, device.leads)
            cycle = comparison.swapped(name, device.leads)
            # Batch norm goes by a batch's own statistics, so another mix of classes gives other answers by itself.
            if cycle and (not self._has_batch_norm or comparison.has_usual_mix(name, cycle)):
                self._note(name, Finding(Severity.WRONG, swap_cause(cycle, self._schema)), cycle)
            elif doubt and doubt.swapped and comparison.is_mended(name, doubt.swapped):
                self._note(name, None)

    def _learn_usual(self) -> None:
        """Work out the fleet's usual inputs, once there are enough surveys."""
        if len(self._record.surveys) > FEWEST_PEERS:
            self._usual = usual_of(list(self._record.surveys.values()))

    def _note(self, name: str, finding: Finding | None, cycle: tuple[int, ...] = ()) -> None:
        """Record a finding about a device, or clear it if there is none. `cycle` has the labels that it swaps."""
        device = self._record.devices[name]
        facts = {"facts": {"device": name}}
        if finding is None:
            if device.doubt:
                log.info("%s is no longer suspect", name, extra=facts)
            device.suspect = None
            device.doubt = None
            return
        if not device.doubt or device.doubt.severity != finding.severity:
            log.warning("%s is suspect: %s", name, finding.cause, extra=facts)
        device.suspect = finding.cause
        device.doubt = Doubt(severity=finding.severity, recheck=self._record.rounds + ROUNDS_TO_RECHECK, swapped=cycle)
