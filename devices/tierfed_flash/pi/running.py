"""A running Pi: looking it over, and installing, upgrading or removing the client."""

import re
import tempfile
from functools import partial

from tierfed.errors import RunError, TierfedError, UsageError
from tierfed_flash.order import Order, Retreat, Step
from tierfed_flash.pi.excerpts import last_lines
from tierfed_flash.pi.kit import SCRIPTS, Kit
from tierfed_flash.pi.ssh import Ssh
from tierfed_flash.pi.system import System
from tierfed_flash.provisioning.request import Request

FORMAT = "1"
"""The version of the layout of `/opt/tierfed`, as `install.sh` makes it."""
VENV_BYTES = 400 * 10**6
_QUICK_TIMEOUT = 120
_INSTALL_TIMEOUT = 3600
_QUICK_JOBS = ("survey", "journal")


class RunningPi:
    """A Pi that is reached over SSH. It is surveyed at once, and changed only by the steps that are made here."""

    def __init__(self, request: Request, may_prompt: bool) -> None:
        self._request = request
        self._password = request.sudo_password or ""
        self._ssh = Ssh(request.ssh or "", request.ssh_config, may_prompt, [self._password])
        self._name = self._ssh.destination
        self._has_switched = False
        self._facts = dict(re.findall(r"^tierfed (\w+)=([\w.]*)$", self._run("survey"), re.MULTILINE | re.ASCII))
        self._need("systemd", f"{self._name} is not a Linux system with systemd")
        remedy = "correct TIERFED_SUDO_PASSWORD" if self._password else "put its password in TIERFED_SUDO_PASSWORD"
        self._need("root", f"{self._name} cannot use sudo; {remedy}, or log in as another user")
        found = self._facts.get("format") or FORMAT
        if found != FORMAT:
            raise UsageError(f"{self._name} has an installation of format {found}; flash it with a newer tierfed")

    def install(self, order: Order) -> list[Step]:
        """Check that the Pi has room, and return the steps that install or upgrade its client and start it."""
        self._ssh.passwords.append(order.server.password)
        installed = self._facts.get("release")
        system = self._system()
        kit = Kit(order, self._request, system, installed)
        needed = 2 * kit.size()
        if system.runs_agent and kit.release != installed:
            needed += VENV_BYTES
        free = int(self._facts.get("free") or 0) * 1024
        if free < needed:
            raise UsageError(f"{self._name} has {free // 10**6:,} MB free, and needs {needed // 10**6 + 1:,}")
        if not installed:
            verb = "install"
        elif installed == kit.release:
            verb = "keep"
        else:
            verb = "upgrade to"
        return [
            *kit.preparations(),
            Step(f"On {self._name}, {verb} {kit.contents}", partial(self._change, "receive", kit)),
            Step(f"Start it as the service `tierfed`, for {order.server}", self._start_next),
        ]

    def discard_previous(self) -> list[Step]:
        """Return the step that removes the earlier client, if there was one. It is for when the new one has joined."""
        if not self._facts.get("service"):
            return []
        return [Step("Remove the earlier client", partial(self._change, "switch keep"))]

    def go_back(self) -> Retreat:
        """Roll back to the earlier client at once, after a flash that has failed."""
        if not self._has_switched:
            return Retreat(is_complete=True)
        if not self._facts.get("service"):
            return Retreat(is_complete=False)
        try:
            self._change("switch go_back")
        except TierfedError as error:
            remedy = f"run `tierfed flash --ssh {self._name} --go-back`"
            return Retreat(False, f"It could not go back to its earlier client; {remedy}. The cause: {error}\n")
        return Retreat(True, "It has gone back to its earlier client, settings and data.")

    def restore_previous(self) -> list[Step]:
        """Return the step that rolls back to the earlier client, for `--go-back`."""
        self._need("previous", f"{self._name} has no earlier client; one is kept only until its successor has joined")
        says = f"On {self._name}, go back to the earlier client, settings and data"
        return [Step(says, partial(self._change, "switch go_back"))]

    def uninstall(self) -> list[Step]:
        says = f"On {self._name}, remove the service `tierfed`, /opt/tierfed and /etc/tierfed"
        return [Step(says, partial(self._change, "uninstall"))]

    def last_words(self) -> str:
        """Quote what the new client has logged. One that is restarted again and again says the same each time."""
        try:
            lines = dict.fromkeys(self._run("journal").splitlines())
        except TierfedError as error:
            return f"Its log is out of reach: {error}"
        said = last_lines("\n".join(lines), self._ssh.passwords)
        return f"Its log ends:\n{said}" if said else "Its client has logged nothing"

    def _start_next(self) -> None:
        self._has_switched = True
        self._change("switch start_next")

    def _system(self) -> System:
        """Tell the Pi's system from the survey, and check that it has what its client needs."""
        facts = self._facts
        if facts.get("bits") not in ("32", "64"):
            raise RunError(f"{self._name} did not say whether it is a 32-bit or a 64-bit system")
        system = System(facts["machine"], int(facts["bits"]), facts.get("python", ""))
        if system.runs_agent:
            self._need("python", f"{self._name} needs Python 3.11 or later, as in Raspberry Pi OS since Bookworm")
            self._need("venv", f"{self._name} cannot make a venv; there, run `sudo apt install python3-venv`")
        else:
            self._need("compiler", f"{self._name} has no C compiler; there, run `sudo apt install gcc libc6-dev`")
        return system

    def _need(self, fact: str, complaint: str) -> None:
        """Raise the complaint, unless the survey found that fact."""
        if not self._facts.get(fact):
            raise UsageError(complaint)

    def _change(self, job: str, kit: Kit | None = None) -> None:
        self._run(job, kit)

    def _run(self, job: str, kit: Kit | None = None) -> str:
        """Run one of the functions in `remote.sh` on the Pi, and return what it prints."""
        with tempfile.TemporaryFile() as given:
            given.write(self._password.encode(errors="surrogateescape") + b"\n")
            if kit:
                kit.pack(given)
            given.seek(0)
            seconds = _QUICK_TIMEOUT if job in _QUICK_JOBS else _INSTALL_TIMEOUT
            return self._ssh.run((SCRIPTS / "remote.sh").read_text() + job, given, seconds)
