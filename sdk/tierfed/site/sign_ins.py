"""Which credentials a device last signed in with, while it has both old and new ones.

The embedded MQTT broker notes that beside the site, since a gateway that runs as a service may not write to the site.
"""

import logging
from pathlib import Path

from tierfed.site.accounts import Account
from tierfed.util.atomic_write import write_atomically

FOLDER = "sign-ins"
log = logging.getLogger(__name__)


class SignIns:
    """A folder with a file for each device, which holds the user that it last signed in as."""

    def __init__(self, state: Path) -> None:
        self._folder = state / FOLDER

    def note(self, account: Account) -> None:
        """Record that a device signed in with this account.

        A full disk must keep no device out, so a failure is only logged.
        """
        try:
            if self.last_user(account.id) != account.user:
                (self._folder / account.id).unlink(missing_ok=True)  # No note is better than a wrong one.
                write_atomically(self._folder / account.id, account.user.encode())
        except OSError as error:
            log.warning("Cannot note which credentials %s uses: %s", account.id, error)

    def last_user(self, device: str) -> str | None:
        path = self._folder / device
        return path.read_text(errors="replace") if path.is_file() else None
