"""Who may come in by a listener, and what they may then do."""

import secrets
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from tierfed.protocol.topics import Topics
from tierfed.site import passwords
from tierfed.site.accounts import Account, Accounts, LiveRoll, Rights
from tierfed.site.sign_ins import SignIns
from tierfed_broker.mqtt.server.packets import Answer, Connect
from tierfed_broker.mqtt.server.subscriptions import covers


class Permit(NamedTuple):
    seat: Hashable
    """A new connection displaces the one that has its seat."""
    name: str
    rights: Rights | None = None
    """None for any topic."""
    holds: Callable[[], bool] = lambda: True
    is_gateway: bool = False

    def may_read(self, wanted: str) -> bool:
        return self.rights is None or any(covers(allowed, wanted) for allowed in self.rights.read)

    def may_write(self, topic: str) -> bool:
        return self.rights is None or any(covers(allowed, topic) for allowed in self.rights.write)


class Denial(NamedTuple):
    answer: Answer
    why: str


class Gate(Protocol):
    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Permit | Denial:
        """TLS has verified any `certificate`."""


class OpenGate:
    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Permit:
        return Permit(("anyone", connect.client or object()), connect.client)


class GatewayGate:
    """For the gateway in this process, which alone knows the password."""

    def __init__(self) -> None:
        self.password = passwords.new_password()

    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Permit | Denial:
        if secrets.compare_digest(connect.password or b"", self.password.encode()):
            return Permit(("gateway", connect.client), connect.client, is_gateway=True)
        return Denial(Answer.BAD_PASSWORD, "that port is the gateway's own")


class SiteGate:
    """A seat goes by user, and not by the id that a client picks for itself."""

    def __init__(self, roll: LiveRoll) -> None:
        self._live = roll
        self._roll: Accounts | None = None
        self._accounts: dict[str, Account] = {}
        self._valid_accounts = Counter[str]()
        self._sign_ins = SignIns(roll.state)

    def admit(self, connect: Connect, certificate: dict[str, Any] | None) -> Permit | Denial:
        user = dict(part[0] for part in certificate["subject"]).get("commonName") if certificate else connect.user
        if not user:
            return Denial(Answer.NOT_AUTHORIZED, "it has no credentials")
        account = self._account(user, fresh=True)
        if certificate:
            if not account or f"{int(certificate['serialNumber'], 16):x}" not in account.serials:
                return Denial(Answer.NOT_AUTHORIZED, f"the certificate of {user} is not on the site's list")
        elif not account:
            return Denial(Answer.BAD_PASSWORD, f"there is no user {user}")
        elif not (account.password_hash and passwords.matches(connect.password or b"", account.password_hash)):
            return Denial(Answer.BAD_PASSWORD, f"the password of {user} is wrong")
        if not account.valid:
            return Denial(Answer.NOT_AUTHORIZED, f"these credentials of {account.id} were revoked")
        if user == account.user and self._valid_accounts[account.id] > 1:
            self._sign_ins.note(account)
        rights = account.rights(Topics(self._live.current().settings.site))[user]
        return Permit(("user", user), account.id, rights, lambda: bool((now := self._account(user)) and now.valid))

    def _account(self, user: str, fresh: bool = False) -> Account | None:
        if (roll := self._live.current(fresh)) is not self._roll:
            self._roll = roll
            self._accounts = {name: one for one in roll.accounts for name in (one.user, one.spare_user)}
            self._valid_accounts = Counter(account.id for account in roll.accounts if account.valid)
        return self._accounts.get(user)
