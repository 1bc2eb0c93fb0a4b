"""An SD card or an image of one: the kit goes on its boot partition, and the first boot installs it."""

import io
from functools import partial
from pathlib import Path

from tierfed.errors import UsageError
from tierfed_flash.order import Order, Step
from tierfed_flash.pi import hooks, wifi
from tierfed_flash.pi.boot import Boot, open_boot
from tierfed_flash.pi.kit import SCRIPTS, Kit
from tierfed_flash.pi.layouts import Layout, recognise
from tierfed_flash.provisioning.request import Request

KIT = "tierfed-kit.tar"
LOG = "tierfed-setup.log"
_SPARE = 1 << 20


def steps(path: Path, order: Order, request: Request) -> list[Step]:
    """Check the card, and return the steps that write to it.

    The first boot is hooked last, so a card that is pulled out early still starts as it would have.
    """
    boot = open_boot(path)
    layout = recognise(boot, path)
    kit = Kit(order, request, layout.system)
    kit.files |= {name: SCRIPTS / name for name in ("setup.sh", "tierfed-setup.service")}
    network = ""
    if order.wifi:
        kit.files["wifi"] = wifi.connection(order.wifi, order.wifi_password)
        kit.files["wifi-country"] = wifi.country(request.wifi_country, _text(boot, "cmdline.txt")).encode()
        network = f" on the {'' if order.wifi_password else 'open '}network {order.wifi!r}"
    _check_room(boot, path, kit)

    def write_kit() -> None:
        _check_room(boot, path, kit)
        packed = io.BytesIO()
        kit.pack(packed)
        boot.write(KIT, packed.getvalue())
        boot.write(hooks.SCRIPT, (SCRIPTS / "first-boot.sh").read_bytes())

    says = f"To {path} ({layout.name}), write {kit.contents}; point it at {order.server}{network}"
    edits = [
        Step(f"Have {name} start the installation", partial(boot.write, name, text.encode(errors="surrogateescape")))
        for name, text in _hooked(boot, layout).items()
    ]
    return [*kit.preparations(), Step(says, write_kit), *edits]


def _hooked(boot: Boot, layout: Layout) -> dict[str, str]:
    """Give the new text of each file that must change, in the order in which it is safe to write them."""
    old = {name: _text(boot, name) for name in boot.names() & {"user-data", "firstrun.sh", "cmdline.txt"}}
    if layout.cloud_init:
        new = {"user-data": hooks.in_user_data(old["user-data"])}
    else:
        new = {
            "firstrun.sh": hooks.in_firstrun(old.get("firstrun.sh")),
            "cmdline.txt": hooks.in_cmdline(old["cmdline.txt"]),
        }
    return {name: text for name, text in new.items() if text != old.get(name)}


def _text(boot: Boot, name: str) -> str:
    return boot.read(name).decode(errors="surrogateescape")


def _check_room(boot: Boot, path: Path, kit: Kit) -> None:
    needed = kit.size() + _SPARE
    free = boot.free()
    if needed > free:
        raise UsageError(
            f"{path} has {free / 1e6:,.1f} MB free, and needs {needed / 1e6:,.1f}; "
            "leave out --data or --wheels, and bring them later with --ssh"
        )
