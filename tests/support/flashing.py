"""`tierfed` in the test's own process, and boot partitions like those that Raspberry Pi Imager leaves."""

import io
import os
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

from tierfed.cli import main

CMDLINE = "console=tty1 root=PARTUUID=0a1b2c3d-02 rootfstype=ext4 rootwait"
FIRSTBOOT = "init=/usr/lib/raspberrypi-sys-mods/firstboot"
RUN = "systemd.run=/boot/firstrun.sh systemd.run_success_action=reboot systemd.unit=kernel-command-line.target"
FIRSTRUN = "#!/bin/bash\n\nset +e\necho shed >/etc/hostname\nrm -f /boot/firstrun.sh\nexit 0\n"
USER_DATA = """\
#cloud-config
hostname: shed  # by the door
users:
- name: ada
  passwd: "$5$salt$hash"
runcmd:
  - [ rfkill, unblock, wifi ]
"""
_CLOUD = {"user-data": "#cloud-config\n\n# Nothing is set.\n", "meta-data": "instance-id: one\n", "network-config": ""}
CARDS = {
    "bookworm": ("2025-05-13", f"{CMDLINE} {FIRSTBOOT}", {}),
    "bookworm by imager": ("2024-11-19", f"{CMDLINE} {FIRSTBOOT} {RUN}", {"firstrun.sh": FIRSTRUN}),
    "legacy bookworm": ("2026-04-13", f"{CMDLINE} {FIRSTBOOT}", {}),
    "first trixie": ("2025-10-01", f"{CMDLINE} resize", {}),
    "trixie": ("2025-12-04", f"{CMDLINE} resize", _CLOUD),
    "trixie by imager": (
        "2026-06-18",
        f"{CMDLINE} resize ds=nocloud;i=one cfg80211.ieee80211_regdom=NL",
        {**_CLOUD, "user-data": USER_DATA},
    ),
}


def flash(*arguments, **environment):
    return command("flash", *arguments, **environment)


def command(*arguments, **environment):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TIERFED_")} | environment
    argv = ["tierfed", *map(str, arguments)]
    code = 0
    with (
        patch.object(sys, "argv", argv),
        patch.dict(os.environ, environment, clear=True),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code
    return CompletedProcess(argv, code, out.getvalue(), err.getvalue())


def card(folder, kind, changes=None):
    """`changes` replaces files, and removes those that it maps to None."""
    date, cmdline, own = CARDS[kind]
    files = {"issue.txt": f"Raspberry Pi reference {date}\n", "cmdline.txt": f"{cmdline}\n", **own}
    files |= dict.fromkeys(("config.txt", "kernel8.img", "initramfs8"), "") | (changes or {})
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if text is not None:
            (folder / name).write_bytes(text.encode())
    return folder


def unpacked(boot, to):
    with tarfile.open(boot / "tierfed-kit.tar") as kit:
        kit.extractall(to, filter="data")
    return to


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
