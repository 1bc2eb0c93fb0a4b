"""The command `tierfed broker`, which runs a gateway."""

import logging
import os
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from tierfed.cli import Command, add_service_options, add_settings, run_as_service, whole_number
from tierfed.errors import UsageError
from tierfed.util import watchdog
from tierfed.util.allocator import tune_allocator
from tierfed.util.lazy import needs_extra
from tierfed_broker.cli import rotate, site
from tierfed_broker.cli.tracking_options import add_tracking_options

_FOR_ALL = ("bundle", "state", "site", "log")
"""The arguments that `tierfed broker` takes with a bundle, and with the word init or rotate."""
log = logging.getLogger(__name__)


def broker(parser: ArgumentParser) -> Command:
    """Run a gateway: pick who trains, and merge their updates."""
    add = parser.add_argument
    meaning = "the folder that `tierfed export` wrote, by default the one in --state; or the word init or rotate"
    add("bundle", nargs="?", metavar="BUNDLE", help=meaning)
    add("--state", type=Path, required=True, metavar="DIR", help="a folder for the run; an earlier one is resumed")
    add("--listen", metavar="HOST:PORT", help="the embedded server's address; by default the site's, or 127.0.0.1:1883")
    add("--mqtt", metavar="URL", help="use this MQTT server instead")
    add("--http", metavar="HOST:PORT", help="serve the dashboard, the API and metrics")
    add("--test", type=Path, metavar="FILE", help="data on which to score each tier")
    add("--wait-for", type=whole_number(1, 100_000), metavar="N", help="start once this many devices have joined")
    add("--selection", metavar="FILE.py:NAME", help="this machine's copy of the policy that round.selection names")
    add("--insecure", action="store_true", help="let in anyone, with no credentials, beyond loopback too")
    add_tracking_options(parser)
    add_settings(parser)
    add_service_options(parser)
    add = parser.add_argument_group("as the child of another gateway").add_argument
    add("--parent-credentials", type=Path, metavar="FILE", help="from the parent's `tierfed enroll`; it has the rest")
    add("--parent", metavar="URL", help="its MQTT server; by default $TIERFED_PARENT, which keeps a password hidden")
    add("--id", metavar="NAME", help="this gateway's name in its parent's fleet")
    add("--parent-site", default="", metavar="SITE", help="the parent's --site")
    site.add_init_options(parser)
    rotate.add_options(parser)
    return partial(_dispatch, parser)


def _dispatch(parser: ArgumentParser, given: Namespace) -> None:
    """Run `tierfed broker`, or its `init` or `rotate`, and refuse an option that belongs to another of them."""
    commands = {"init": site.init, "rotate": rotate.rotate}
    owners = dict.fromkeys(site.INIT_OPTIONS, "init") | dict.fromkeys(rotate.OPTIONS, "rotate")
    word = given.bundle if given.bundle in commands else None
    for name, value in vars(given).items():
        if name in _FOR_ALL or value == parser.get_default(name) or owners.get(name) == word:
            continue
        option = "--set" if name == "settings" else f"--{name.replace('_', '-')}"
        verb = "is not" if word else "is"
        raise UsageError(f"{option} {verb} for `tierfed broker {word or owners[name]}`; see `tierfed broker --help`")
    commands.get(given.bundle, _serve)(given)


def _serve(given: Namespace) -> None:
    """Run the gateway until it stops, and then print its status."""
    tune_allocator()
    watchdog.start()
    with needs_extra("broker"):
        from tierfed_broker.admin.client import read_status
        from tierfed_broker.broker import Broker
        from tierfed_broker.cli.progress import ProgressLines
        from tierfed_broker.cli.status_table import print_status
        from tierfed_broker.coordinator.options import Options
        from tierfed_broker.gateway.parent import Parent

    url = given.parent or os.environ.get("TIERFED_PARENT")
    parent = None
    if url or given.parent_credentials or given.id or given.parent_site:
        parent = Parent.at(url, given.id, site=given.parent_site, credentials=given.parent_credentials)
    with Broker(
        given.bundle,
        given.state,
        listen=given.listen,
        mqtt=given.mqtt,
        http=given.http,
        test=given.test,
        insecure=given.insecure,
        site=given.site,
        parent=parent,
        selection=given.selection,
        wait_for=given.wait_for,
        options=Options(settings=tuple(given.settings)),
        progress=ProgressLines(logged=given.log == "json"),
        tensorboard=given.tensorboard,
        mlflow=given.mlflow,
    ) as running:
        run_as_service("tierfed_broker", running.stop)
        log.info("Serving %s at %s", running.gateway.status.name, " and ".join(running.endpoints.values()))
        running.run(given.exit_when_done)
    print_status(read_status(given.state), given.state)
