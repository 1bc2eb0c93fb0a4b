"""A Pi made of a folder: real `sshd`, shell, Python, pip and compiler, with stand-ins for what needs the board."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support.sockets import free_port, wait_for

LIFETIME = "120"
"""Seconds after which whatever a test forgot ends by itself."""
_FOLDERS = (
    *("bin", "boot/firmware", "etc/NetworkManager/system-connections", "etc/systemd/system"),
    *("run/systemd/system", "var/lib", "var/tmp"),
)
_JOURNALCTL = """\
cat "$TIERFED_ROOT/journal"
case "$*" in *--unit*) for try in 1 2 3 4 5 6; do echo "tierfed.service: Scheduled restart job $try"; done ;; esac"""
"""Like the real one, it adds systemd's own lines if it is asked for a unit."""


class Pi(ExitStack):
    def __init__(self, root, bits=64):
        super().__init__()
        self.root = root
        self.boot = root / "boot/firmware"
        self.home = root / "opt/tierfed"
        self.units = root / "etc/systemd/system"
        self.environment = {"TIERFED_ROOT": str(root), "PATH": f"{root}/bin:/usr/bin:/bin", "HOME": str(root)}
        for folder in _FOLDERS:
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "bin/python3").symlink_to(Path(sys.executable).resolve())
        systemctl = Path(__file__).with_name("systemctl.py")
        self.program("systemctl", f'exec {shlex.join([sys.executable, "-IS", str(systemctl), LIFETIME])} "$@"')
        self.program("journalctl", _JOURNALCTL)
        self.program("sudo", 'shift; exec "$@"')
        self.program("getconf", f"echo {bits}")
        self.program("getent", f"echo pi:x:{os.getuid()}:{os.getgid()}::/home/pi:/bin/bash")
        self.program("sync", "true")
        for name in ("raspi-config", "nmcli"):
            self.program(name, f'echo {name} "$@" >>"$TIERFED_ROOT/calls"')
        self.callback(self.run, "systemctl stop tierfed.service")

    def program(self, name, script):
        (self.root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.root / "bin" / name).chmod(0o755)

    def run(self, script):
        return subprocess.run(["/bin/sh", "-c", script], env=self.environment, capture_output=True, text=True)

    def calls(self):
        return (self.root / "calls").read_text().splitlines() if (self.root / "calls").exists() else []

    def listen(self):
        """Start `sshd` on loopback. Returns the options with which `tierfed flash` reaches it."""
        keys = self.root / "ssh"
        port = free_port()
        keys.mkdir()
        for name in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
        (keys / "known").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
        client = ("IdentitiesOnly yes", "IdentityAgent none", "KexAlgorithms curve25519-sha256")
        self.ssh_config = _settings(
            keys / "config", f"IdentityFile {keys}/user", f"UserKnownHostsFile {keys}/known", *client
        )
        variables = shlex.join(f"{name}={value}" for name, value in self.environment.items())
        server = _settings(
            keys / "sshd_config",
            *(f"ListenAddress 127.0.0.1:{port}", f"HostKey {keys}/host", f"AuthorizedKeysFile {keys}/user.pub"),
            *("PidFile none", "StrictModes no", "PasswordAuthentication no", "KbdInteractiveAuthentication no"),
            f"SetEnv HOME={self.root}",
            f'ForceCommand printf %s "$SSH_ORIGINAL_COMMAND" >>{keys}/commands; '
            f'exec env -i {variables} sh -c "$SSH_ORIGINAL_COMMAND"',
        )
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "install Debian's openssh-server, or run `make test`"
        sshd = self.enter_context(
            subprocess.Popen(["timeout", LIFETIME, program, "-D", "-E", keys / "log", "-f", server])
        )
        self.callback(sshd.terminate)
        wait_for(lambda: _listening(port), 10)
        self.address = f"{getpass.getuser()}@127.0.0.1:{port}"
        return ["--ssh", self.address, "--ssh-config", self.ssh_config]

    def verify(self, unit):
        """Have systemd itself check a unit. Returns how it understood it."""
        command = ["systemd-analyze", "verify", "--man=no", self.units / unit]
        checked = subprocess.run(command, capture_output=True, text=True)
        assert (checked.returncode, unit in checked.stderr) == (0, False), checked.stderr
        return subprocess.run(
            command, env={**os.environ, "SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True
        ).stdout


def _settings(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def _listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
