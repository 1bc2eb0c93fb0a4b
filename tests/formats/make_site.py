"""Writes a site and its devices' credentials: `python tests/formats/make_site.py tests/formats/N/secured`.

It uses only what the guides show, so any release can run it. Its keys are made for the tests, and protect nothing.
"""

import sys
from pathlib import Path

from tierfed import Site


def make(out):
    """Enroll one account of each kind. Only `brief` expires; the other certificates last until 2100."""
    keys = out / "keys"
    site = Site.init(out / "state", hosts=["127.0.0.1"], bind="127.0.0.1", site="farm", plain_port=1883)
    site.enroll(["a", "gone"], keys)
    site.enroll(["password"], keys, sign_in="password")
    site.enroll(["plain"], keys, sign_in="plain")
    site.enroll(["watcher"], keys, watcher=True)
    site.enroll(["brief"], keys, days=1)
    site.revoke(["gone"])


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
