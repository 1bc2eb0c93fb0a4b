"""Errors, sorted by whose fault they are."""


class TierfedError(Exception):
    """An error whose message is written for the user, and needs no traceback."""

    exit_code = 1


class UsageError(TierfedError):
    """An error that is the user's mistake. Its message names the place and the fix."""

    exit_code = 2


class RunError(TierfedError):
    """An error that ends a run which was set up correctly."""


class ProtocolError(TierfedError):
    """A peer sent something unusable. The receiver refuses it and carries on."""
