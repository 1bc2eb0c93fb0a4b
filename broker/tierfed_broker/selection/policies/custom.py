"""A user's own scheduling policy: showing it the candidates, and checking what it returns."""

import reprlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tierfed.errors import UsageError
from tierfed.util.time_of_day import DAY
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.policies.pool import EligibleDevice, Pool


class PolicyError(UsageError):
    """The policy raised, or returned nonsense. Nothing has changed."""


@dataclass(frozen=True)
class OwnPolicy:
    """A user's selection function, with the file and line that define it, for error messages."""

    name: str
    """The policy's name, as `file.py:name` or `package.module:name`, with no folder."""
    function: Callable[[Pool], object]
    file: str
    line: int

    def rank(
        self, candidates: Sequence[Candidate], places: int, round: int, clock: float, rng: np.random.Generator
    ) -> list[Candidate]:
        """Return the candidates that the policy wants, best first, or raise `PolicyError`."""
        devices = tuple(map(_as_eligible_device, candidates))
        pool = Pool(devices=devices, places=places, round=round, hour=clock % DAY / 3600, rng=rng)
        try:
            with redirect_stdout(sys.stderr):
                answer = self.function(pool)
                ranked = _read_ranking(answer, len(devices))
        except (Exception, SystemExit) as error:
            raise self._error(f"raised {summary(error)} in round {round}", last_line(error, self.file)) from error
        if ranked is None:
            raise self._error(f"returned {reprlib.repr(answer)}; return a list of pool.devices, best first")
        return self._candidates_of(ranked, candidates)

    def _candidates_of(self, ranked: list[object], candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidate for each entry of a ranking, which may hold only eligible devices, once each."""
        by_id = {candidate.device: candidate for candidate in candidates}
        wanted: dict[str, Candidate] = {}
        for entry in ranked:
            if not isinstance(entry, EligibleDevice):
                raise self._error(f"ranked {reprlib.repr(entry)}, which is not one of pool.devices")
            if entry.id not in by_id:
                raise self._error(f"ranked the device {entry.id!r}, which is not one of pool.devices")
            if entry.id in wanted:
                raise self._error(f"ranked {entry.id} twice")
            wanted[entry.id] = by_id[entry.id]
        return list(wanted.values())

    def _error(self, what: str, line: int | None = None) -> PolicyError:
        """Make an error that points to `line`, or else to the policy's definition."""
        if not line:
            line = self.line
        return PolicyError(f"{self.file}, line {line}: the policy {self.name} {what}")


def summary(error: BaseException) -> str:
    """Describe an error by its type and the start of its message, on one line."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    first_line = message.strip().partition("\n")[0][:200]
    kind = type(error).__name__
    return f"{kind} ({first_line})" if first_line else kind


def last_line(error: BaseException, file: str) -> int | None:
    """Return the number of the last line of `file` that the error passed through, if any."""
    if isinstance(error, SyntaxError) and error.filename == file:
        return error.lineno
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return lines[-1] if lines else None


def _read_ranking(answer: object, device_count: int) -> list[object] | None:
    """Return a policy's answer as a list, or None if it is not an ordered collection.

    An endless generator is cut off one entry past the number of devices, which is enough to show that it is wrong.
    """
    if not isinstance(answer, Iterable) or isinstance(answer, str | bytes | Set | Mapping):
        return None
    return list(islice(answer, device_count + 1))


def _as_eligible_device(candidate: Candidate) -> EligibleDevice:
    """Copy what a policy may see of a candidate."""
    return EligibleDevice(
        id=candidate.device,
        tier=candidate.plan.tier.name,
        samples=candidate.report.samples,
        seconds=candidate.seconds if candidate.believed.speed else None,
        joules=candidate.joules if candidate.known.estimate.battery_wh else None,
        battery=candidate.report.battery,
        free_energy=candidate.power.free,
        temperature=candidate.report.temperature,
        loss=candidate.known.loss,
        chosen=candidate.known.chosen,
        last_chosen=candidate.known.last_chosen,
    )
