"""Flashing devices side by side: check, run the steps, and wait for the gateway. A device that fails goes back."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial

from tierfed.errors import RunError, TierfedError
from tierfed.util.names import printable
from tierfed_flash.order import Order, Step
from tierfed_flash.provisioning.enrolling import plan_with_enrolment
from tierfed_flash.provisioning.inventory import BadRow
from tierfed_flash.provisioning.plans import Plan, plan, plan_going_back, plan_removal
from tierfed_flash.provisioning.request import Manner, Request
from tierfed_flash.provisioning.results import Result
from tierfed_flash.provisioning.watching import Watch, Watches


def flash_all(requests: Sequence[Request | BadRow], manner: Manner) -> list[Result]:
    """No device's wait holds up the flashing of another."""
    with closing(Watches(manner.watch, manner.watch_credentials)) as watches:
        probe = threading.Lock()
        devices = [_Flashing(request, manner, watches, probe) for request in requests]
        try:
            if len(devices) == 1:
                devices[0].flash()  # On this thread, Ctrl-C ends it at once.
            else:
                with ThreadPoolExecutor(manner.jobs) as pool:
                    list(pool.map(_Flashing.flash, devices))
            for device in devices:
                device.wait(manner.wait)
        except KeyboardInterrupt:
            for device in devices:
                device.interrupt()
            raise
    return [device.result for device in devices]


class _Flashing:
    def __init__(self, request: Request | BadRow, manner: Manner, watches: Watches, probe: threading.Lock) -> None:
        self.result = Result(printable(request.id or "the Pi"))
        self._request = request
        self._manner = manner
        self._watches = watches
        self._probe = probe
        self._wait: Callable[[int], None] | None = None
        self._unsettled: Plan | None = None
        """The plan whose steps have begun, until the device either keeps what they did or goes back."""
        self._last_step_began = 0.0

    def flash(self) -> None:
        self._attempt(self._flash)

    def wait(self, seconds: int) -> None:
        if self._wait:
            self._attempt(partial(self._wait, seconds))

    def interrupt(self) -> None:
        """After Ctrl-C, a device that has joined keeps its new client, and any other goes back."""
        if not self._unsettled:
            return
        if self._wait:
            self.wait(0)
        else:
            self._attempt(self._stop)
        self._say(self.result.detail)

    def _stop(self) -> None:
        raise RunError("the flashing was interrupted")

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (TierfedError, OSError) as error:
            self.result.fail(error)
            self._go_back()

    def _go_back(self) -> None:
        planned = self._unsettled
        self._unsettled = None
        if not planned:
            return
        try:
            self.result.add(planned.go_back().says)
        except (TierfedError, OSError) as error:
            self.result.add(f"Its new credentials could not be revoked: {error}")

    def _flash(self) -> None:
        request = self._request
        manner = self._manner
        result = self.result
        if isinstance(request, BadRow):
            raise request.error
        if manner.action == "uninstall":
            if self._run(plan_removal(request, manner)):
                result.outcome = "uninstalled"
                result.detail = "its samples and models are still in /var/lib/tierfed"
            return
        if manner.action == "go back":
            if self._run(plan_going_back(request, manner)):
                result.outcome = "restored"
                result.detail = "it runs its earlier client again"
            return
        if request.enroll:
            order, planned = plan_with_enrolment(request, request.enroll, manner)
        else:
            planned = plan(request, order := request.order(), manner)
        result.id = order.id
        boots_later = bool(request.card) and manner.action == "flash"
        watch = self._watches.open(order, request.enroll) if manner.wait and not boots_later else None
        then = []
        if watch:
            then.append(f"Wait up to {manner.wait} s for the gateway at {watch.server} to see it")
            then += [step.says for step in planned.once_joined]
        with self._probe if request.board else nullcontext():  # Loaders would fight over a debug probe.
            if not self._run(planned, then):
                return
        if watch:
            self._wait = partial(self._see, watch, order, planned, time.monotonic())
            return
        self._unsettled = None
        if boots_later:
            options = f"--id {order.id}" + f" --site {order.site}" * bool(order.site)
            way = "--enroll" if request.enroll else "--credentials" if request.credentials else "--mqtt"
            result.outcome = "written"
            result.detail = f"boot the Pi from it, then run `tierfed flash --wait-only {options}` with the same {way}"
        else:
            result.outcome = "flashed"
            result.detail = "`tierfed status` on the gateway will show whether it joins"
        result.add(planned.left_to_do())

    def _run(self, planned: Plan, then: Sequence[str] = ()) -> bool:
        self.result.steps = [*(step.says for step in planned.steps), *then]
        if self._manner.dry_run:
            self.result.detail = "the checks passed, and nothing was changed"
            return False
        if self._manner.action == "flash":
            self._unsettled = planned
        self._take(planned.steps)
        return True

    def _take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._say(step.says)
            self._last_step_began = time.monotonic()
            step.run()

    def _see(self, watch: Watch, order: Order, planned: Plan, finished: float, seconds: int) -> None:
        self._say(self.result.steps[len(planned.steps)])
        started = self._last_step_began if planned.steps else None
        report = watch.wait_for(order.id, started, finished + seconds)
        waited = min(self._manner.wait, round(time.monotonic() - finished))
        if report is None:
            raise RunError(
                f"in {waited} s, no report from {order.id} reached {watch.server} (if that account may not "
                f"read reports, give one that may with --watch). {planned.clue()}"
            )
        if report.run is None:
            raise RunError(
                f"{order.id} reached {watch.server}, but joined no job in {waited} s. "
                f"Check that `tierfed broker` runs there, with {f'--site {order.site}' if order.site else 'no --site'}"
            )
        if report.problem:
            raise RunError(f"the gateway has seen {order.id}, but it cannot train: {report.problem}")
        self._unsettled = None
        self._take(planned.once_joined)
        self.result.outcome = "joined"
        self.result.detail = f"the gateway has seen it, with {report.samples:,} samples"
        self.result.add(planned.left_to_do())

    def _say(self, text: str) -> None:
        sys.stderr.write(f"{self.result.id}: {text}\n")
