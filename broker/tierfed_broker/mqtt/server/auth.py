"""Authenticating clients, and granting each the topics that it may read and write."""

import secrets
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from tierfed.protocol.topics import Topics
from tierfed.site import passwords
from tierfed.site.accounts import Account, Accounts, LiveAccounts, Rights
from tierfed.site.sign_ins import SignIns
from tierfed_broker.mqtt.server.packets import ConnackCode, Connect
from tierfed_broker.mqtt.server.subscriptions import covers


class Grant(NamedTuple):
    """What an authenticated client may do."""

    session_key: Hashable
    """Identifies the session. A new connection displaces the account that has the same key."""
    name: str
    rights: Rights | None = None
    """The topics that the client may read and write, or None for any topic."""
    holds: Callable[[], bool] = lambda: True
    """Says whether the credentials are still valid. It is asked again and again while the client is connected."""
    is_gateway: bool = False

    def may_read(self, wanted: str) -> bool:
        return self.rights is None or any(covers(allowed, wanted) for allowed in self.rights.read)

    def may_write(self, topic: str) -> bool:
        return self.rights is None or any(covers(allowed, topic) for allowed in self.rights.write)


class Denial(NamedTuple):
    """A refusal of a client: the code that it is sent, and the reason for the log."""

    code: ConnackCode
    why: str


class Authenticator(Protocol):
    """Decides who may connect through a listener."""

    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Grant | Denial:
        """Grant or deny a client's CONNECT. TLS has already verified any `certificate`."""


class OpenAuthenticator:
    """Lets anyone in, to any topic. A client with no id gets a session key of its own."""

    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Grant:
        return Grant(("anyone", connect.client or object()), connect.client)


class GatewayAuthenticator:
    """Lets in only the gateway in this process, which alone knows the password."""

    def __init__(self) -> None:
        self.password = passwords.new_password()

    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Grant | Denial:
        if secrets.compare_digest(connect.password or b"", self.password.encode()):
            return Grant(("gateway", connect.client), connect.client, is_gateway=True)
        return Denial(ConnackCode.BAD_PASSWORD, "that port is the gateway's own")


class SiteAuthenticator:
    """Lets in a site's accounts, by certificate or password.

    Sessions go by user, and not by the id that a client picks for itself.
    """

    def __init__(self, live: LiveAccounts) -> None:
        self._live = live
        self._enrolled: Accounts | None = None
        self._accounts: dict[str, Account] = {}
        self._valid_accounts = Counter[str]()
        self._sign_ins = SignIns(live.state)

    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Grant | Denial:
        user = _common_name(certificate) if certificate else connect.user
        if not user:
            return Denial(ConnackCode.NOT_AUTHORIZED, "it has no credentials")
        account = self._account(user, fresh=True)
        if certificate:
            if not account or f"{int(certificate['serialNumber'], 16):x}" not in account.serials:
                return Denial(ConnackCode.NOT_AUTHORIZED, f"the certificate of {user} is not on the site's list")
        elif not account:
            return Denial(ConnackCode.BAD_PASSWORD, f"there is no user {user}")
        elif not (account.password_hash and passwords.matches(connect.password or b"", account.password_hash)):
            return Denial(ConnackCode.BAD_PASSWORD, f"the password of {user} is wrong")
        if not account.valid:
            return Denial(ConnackCode.NOT_AUTHORIZED, f"these credentials of {account.id} were revoked")
        if user == account.user and self._valid_accounts[account.id] > 1:
            self._sign_ins.note(account)
        rights = account.rights(Topics(self._live.current().settings.site))[user]
        return Grant(("user", user), account.id, rights, lambda: self._is_valid(user))

    def _is_valid(self, user: str) -> bool:
        account = self._account(user)
        return account is not None and account.valid

    def _account(self, user: str, fresh: bool = False) -> Account | None:
        """Find a user's account. The index by user is built again whenever the site's accounts have changed."""
        enrolled = self._live.current(fresh)
        if enrolled is not self._enrolled:
            self._enrolled = enrolled
            self._accounts = {
                name: account for account in enrolled.accounts for name in (account.user, account.spare_user)
            }
            self._valid_accounts = Counter(account.id for account in enrolled.accounts if account.valid)
        return self._accounts.get(user)


def _common_name(certificate: dict[str, Any]) -> str | None:
    subject: dict[str, str] = dict(part[0] for part in certificate["subject"])
    return subject.get("commonName")
