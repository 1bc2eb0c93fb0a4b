"""Telling from a boot partition which Raspberry Pi OS it starts, and how that one is set up at its first boot.

An image ignores the other format without a word, so whatever is not recognised is refused.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from tierfed.errors import UsageError
from tierfed_flash.pi.boot import Boot
from tierfed_flash.pi.system import BOOKWORM, TRIXIE, System

_FIRST_BOOKWORM = "2023-10-10"
_FIRST_TRIXIE = "2025-10-01"
_NEW_BOOKWORM = "init=/usr/lib/raspberrypi-sys-mods/firstboot"
_NEW_TRIXIE = "resize"
"""These two are words of a fresh card's `cmdline.txt`, which the first boot takes out."""


@dataclass(frozen=True)
class Layout:
    """A release of Raspberry Pi OS, and the way in which its first boot is set up."""

    name: str
    system: System
    cloud_init: bool
    """Whether cloud-init sets it up, and not `firstrun.sh`."""


def recognise(boot: Boot, path: Path) -> Layout:
    """Tell which Raspberry Pi OS a boot partition starts, and refuse any whose first boot is not known."""
    names = boot.names()
    issue = "issue.txt" in names and re.match(rb"Raspberry Pi reference (\d{4}-\d\d-\d\d)", boot.read("issue.txt"))
    if not issue or not {"cmdline.txt", "config.txt"} <= names:
        raise UsageError(
            f"{path} is not a boot partition of Raspberry Pi OS, with its cmdline.txt, config.txt and issue.txt. "
            "Name the card's `bootfs`; for another system, boot it and use --ssh"
        )
    date = issue[1].decode()
    words = boot.read("cmdline.txt").decode(errors="replace").split()
    layout = None if "rpi-preseed.toml" in names else _layout(date, names, words)
    if layout is None:
        raise UsageError(
            f"{path} holds Raspberry Pi OS of {date}, but not a fresh Bookworm or Trixie whose first boot tierfed "
            "knows, so settings might be ignored. Write the card again, or boot it and use --ssh"
        )
    if layout.cloud_init and "firstrun.sh" in names:
        raise UsageError(
            f"{path} is set up by cloud-init, but has a firstrun.sh, as Raspberry Pi Imager 1 writes: its user and "
            "Wi-Fi would be ignored. Write the card again with Imager 2"
        )
    if names & {"kernel.img", "kernel7.img", "kernel7l.img"}:
        return replace(layout, system=replace(layout.system, machine="arm", bits=32))
    return layout


def _layout(date: str, names: set[str], words: list[str]) -> Layout | None:
    """Tell the release, if it is one that is known.

    Older releases are still being built, so the date is not enough. Bullseye has no initramfs.
    """
    if date < _FIRST_BOOKWORM or not any(name.startswith("initramfs") for name in names):
        return None
    if date < _FIRST_TRIXIE or _NEW_BOOKWORM in words:
        return Layout("Bookworm", BOOKWORM, cloud_init=False)
    if _NEW_TRIXIE in words and date == _FIRST_TRIXIE:
        return Layout("Trixie", TRIXIE, cloud_init=False)
    if _NEW_TRIXIE in words and {"user-data", "meta-data"} <= names:
        return Layout("Trixie", TRIXIE, cloud_init=True)
    return None
