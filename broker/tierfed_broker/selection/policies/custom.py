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
    name: str
    """As `file.py:name` or `package.module:name`, with no folder."""
    function: Callable[[Pool], object]
    file: str
    line: int

    def rank(
        self, candidates: Sequence[Candidate], places: int, round: int, clock: float, rng: np.random.Generator
    ) -> list[Candidate]:
        """Those that it wants, best first."""
        devices = tuple(map(_shown, candidates))
        pool = Pool(devices=devices, places=places, round=round, hour=clock % DAY / 3600, rng=rng)
        try:
            with redirect_stdout(sys.stderr):
                answer = self.function(pool)
                ordered = isinstance(answer, Iterable) and not isinstance(answer, str | bytes | Set | Mapping)
                ranked = list(islice(answer, len(devices) + 1)) if isinstance(answer, Iterable) and ordered else None
        except (Exception, SystemExit) as error:
            raise self._error(f"raised {summary(error)} in round {round}", last_line(error, self.file)) from error
        if ranked is None:
            raise self._error(f"returned {reprlib.repr(answer)}; return a list of pool.devices, best first")
        known = {one.device: one for one in candidates}
        wanted = dict[str, Candidate]()
        for one in ranked:
            if not (isinstance(one, EligibleDevice) and one.id in known):
                what = f"the device {one.id!r}" if isinstance(one, EligibleDevice) else reprlib.repr(one)
                raise self._error(f"ranked {what}, which is not one of pool.devices")
            if one.id in wanted:
                raise self._error(f"ranked {one.id} twice")
            wanted[one.id] = known[one.id]
        return list(wanted.values())

    def _error(self, what: str, line: int | None = None) -> PolicyError:
        return PolicyError(f"{self.file}, line {line or self.line}: the policy {self.name} {what}")


def summary(error: BaseException) -> str:
    message = (error.msg if isinstance(error, SyntaxError) else str(error)).strip().partition("\n")[0][:200]
    return type(error).__name__ + f" ({message})" * bool(message)


def last_line(error: BaseException, file: str) -> int | None:
    """The last line of that file that the error passed."""
    if isinstance(error, SyntaxError) and error.filename == file:
        return error.lineno
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return lines[-1] if lines else None


def _shown(one: Candidate) -> EligibleDevice:
    return EligibleDevice(
        id=one.device,
        tier=one.plan.tier.name,
        samples=one.report.samples,
        seconds=one.seconds if one.believed.speed else None,
        joules=one.joules if one.known.estimate.battery_wh else None,
        battery=one.report.battery,
        free_energy=one.power.free,
        temperature=one.report.temperature,
        loss=one.known.loss,
        chosen=one.known.chosen,
        last_chosen=one.known.last_chosen,
    )
