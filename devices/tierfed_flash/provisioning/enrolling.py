"""Enrolling a device as it is flashed, on a machine that has the gateway's site.

The key goes to the device alone. Its earlier credentials stay valid until it has joined with the new ones.
"""

import shlex
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from tierfed.errors import UsageError
from tierfed.link.credentials import SIGN_INS, SignIn
from tierfed.site.accounts import Account
from tierfed.site.sign_ins import SignIns
from tierfed.site.site import Site
from tierfed.util.names import suggest
from tierfed_flash.order import Order, Retreat, Step
from tierfed_flash.provisioning.plans import Plan, plan
from tierfed_flash.provisioning.request import FlashOptions, Request
from tierfed_flash.provisioning.watching import CONNECT_TIMEOUT


def plan_with_enrolment(request: Request, state: Path, options: FlashOptions) -> tuple[Order, Plan]:
    """Issue credentials for a device, and plan its flashing with the steps that admit them and revoke its old ones."""
    if request.credentials:
        raise UsageError("--enroll makes new credentials; give either that or --credentials")
    site = Site(state)
    if options.action == "wait":
        return _plan_waiting(request, site, options)
    if not request.id:
        raise UsageError("name the device with --id")
    usual = "password" if request.board else "certificate"
    sign_in = request.sign_in or usual
    if sign_in not in SIGN_INS:
        raise UsageError(f"a device cannot sign in by {sign_in!r}; {suggest(sign_in, SIGN_INS)}")
    if sign_in == "certificate" and request.board:
        raise UsageError("a microcontroller holds no certificate; use --sign-in password")
    account, issued = site.issue(request.id, cast(SignIn, sign_in))
    order = request.order(issued)
    earlier = site.read_accounts().valid_accounts(account.id)
    if earlier and request.board and order.wifi and request.mqtt and options.wait and not options.watch:
        _check_address(order)
    planned = plan(request, order, options)
    enrol = Step(f"Enroll it in {site.folder}, to sign in by {sign_in}", partial(site.admit, account))
    planned = replace(planned, steps=[enrol, *planned.steps])
    if not earlier:
        return order, planned
    revoke = Step("Revoke its earlier credentials", partial(site.withdraw, earlier))
    return order, replace(
        planned,
        once_joined=[*planned.once_joined, revoke],
        go_back=partial(_go_back, planned, site, account),
        left_to_do=partial(_credentials_left, site, account.id),
    )


def _plan_waiting(request: Request, site: Site, options: FlashOptions) -> tuple[Order, Plan]:
    """Plan for `--wait-only`: watch with the gateway's credentials, and then revoke the device's outdated ones."""
    gateway = site.gateway()
    order = replace(request, mqtt=str(gateway)).order(gateway.credentials)
    planned = plan(request, order, options)
    if len(site.read_accounts().valid_accounts(order.id)) < 2:
        return order, planned
    revoke = Step("Revoke any credentials from before those that it uses", partial(_revoke_outdated, site, order.id))
    return order, replace(planned, once_joined=[revoke], left_to_do=partial(_credentials_left, site, order.id))


def _revoke_outdated(site: Site, device: str) -> None:
    """Revoke the credentials from before those with which the device last signed in.

    A report does not say which credentials sent it, and the device may still be running on its old card.
    """
    accounts = site.read_accounts().valid_accounts(device)
    users = [account.user for account in accounts]
    in_use = SignIns(site.folder.parent).last_user(device)
    if in_use in users[1:]:
        site.withdraw(accounts[: users.index(in_use)])


def _go_back(planned: Plan, site: Site, account: Account) -> Retreat:
    """Roll the device back.

    The new credentials are revoked only if it is certain that the device does not depend on them.
    """
    retreat = planned.go_back()
    if retreat.is_complete:
        site.withdraw([account])
    return retreat._replace(says=f"{retreat.says} Its earlier credentials are still valid.".strip())


def _credentials_left(site: Site, device: str) -> str:
    """Tell the user how to revoke the device's earlier credentials, if any are still valid."""
    if len(site.read_accounts().valid_accounts(device)) < 2:
        return ""
    command = shlex.join(["tierfed", "revoke", device, "--earlier", "--state", str(site.folder.parent)])
    return (
        "Its earlier credentials are valid until `tierfed flash --wait-only` sees it use the new ones. "
        f"To revoke them now, run `{command}`"
    )


def _check_address(order: Order) -> None:
    """Refuse an MQTT broker that this machine cannot reach.

    A board has room for one set of settings, so it cannot go back from an address that is mistyped.
    """
    try:
        socket.create_connection((order.server.host, order.server.port), CONNECT_TIMEOUT).close()
    except OSError as error:
        raise UsageError(
            f"cannot reach {order.server} ({error.strerror or error}), so the board keeps its settings. "
            "Correct --mqtt; if only the board can reach that address, pass --watch URL or --wait 0"
        ) from error
