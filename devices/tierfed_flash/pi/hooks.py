"""Adding one command to a card's first boot, and keeping every other line of what Raspberry Pi Imager wrote."""

import re
from contextlib import suppress
from typing import Any

import yaml

from tierfed.errors import UsageError

SCRIPT = "tierfed-first-boot.sh"
_CALL = f"sh /boot/firmware/{SCRIPT}"
_RUNCMD = f"{_CALL} now"
_RUN_FIRSTRUN = (
    "systemd.run=/boot/firmware/firstrun.sh systemd.run_success_action=reboot systemd.unit=kernel-command-line.target"
)
_OWN_FIRSTRUN = r"""#!/bin/sh
sed -i -E 's/ systemd\.(run|run_success_action|unit)=[^ ]*//g' /boot/firmware/cmdline.txt
rm /boot/firmware/firstrun.sh
exit 0
"""


def in_firstrun(script: str | None) -> str:
    """Add the command to `firstrun.sh`, or make one.

    It goes right at the top: on its way in, Bookworm cuts off the end of Imager's script.
    """
    first, _, rest = (script or _OWN_FIRSTRUN).partition("\n")
    if not re.fullmatch(r"#!\S*(/env )?/?\S*\b(ba|da)?sh( -\w+)?", first):
        raise UsageError("the card's firstrun.sh is not a shell script with Unix line ends; write the card again")
    return f"{first}\n{rest}" if _CALL in rest.splitlines() else f"{first}\n{_CALL}\n{rest}"


def in_cmdline(line: str) -> str:
    """Have `cmdline.txt` start `firstrun.sh`. The kernel reads only the first line."""
    if len(line.strip().splitlines()) != 1:
        raise UsageError("the card's cmdline.txt must be a single line")
    runs = [word for word in line.split() if word.startswith(("systemd.run=", "systemd.unit="))]
    if any(re.fullmatch(r"systemd\.run=/boot(/firmware)?/firstrun\.sh", word) for word in runs):
        return line
    if runs:
        raise UsageError(f"the card's cmdline.txt already has {runs[0]}; boot it, and use --ssh")
    return f"{line.strip()} {_RUN_FIRSTRUN}\n"


def in_user_data(text: str) -> str:
    """Add the command at the head of `runcmd` in cloud-init's `user-data`.

    The text is edited, and not written anew, so that its comments stay.
    """
    config = _load(text)
    commands = config.get("runcmd") or []
    if _RUNCMD in commands:
        return text
    merged = _with_command(text)
    with suppress(yaml.YAMLError):
        if yaml.safe_load(merged) == {**config, "runcmd": [_RUNCMD, *commands]}:
            return merged
    raise UsageError(f"cannot add to the card's user-data; add `{_RUNCMD}` to its runcmd yourself, and flash again")


def _load(text: str) -> dict[str, Any]:
    if text.split(maxsplit=1)[:1] != ["#cloud-config"]:
        raise UsageError("the card's user-data does not start with #cloud-config; boot it, and use --ssh")
    try:
        config = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError) as error:  # Its own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}" if mark else ""
        raise UsageError(f"the card's user-data is not YAML{where}") from None
    if not isinstance(config, dict) or not isinstance(config.get("runcmd") or [], list):
        raise UsageError("the card's user-data must hold keys, and its runcmd a list")
    return config


def _with_command(text: str) -> str:
    """Insert the command into the text, whether `runcmd` is missing, empty, a flow list or a block list."""
    document = yaml.compose(text, yaml.SafeLoader)
    pairs = document.value if isinstance(document, yaml.MappingNode) else []
    found = next((value for key, value in pairs if key.value == "runcmd"), None)
    if found is None:
        return text.removesuffix("\n") + f"\nruncmd:\n- {_RUNCMD}\n"
    start = found.start_mark
    end = found.end_mark
    if not (isinstance(found, yaml.SequenceNode) and found.value):
        return f"{text[: start.index].rstrip(' ')} [{_RUNCMD}]{text[end.index :]}"
    if found.flow_style:
        return f"{text[: start.index]}[{_RUNCMD}, {text[start.index + 1 :]}"
    return f"{text[: start.index]}- {_RUNCMD}\n{' ' * start.column}{text[start.index :]}"
