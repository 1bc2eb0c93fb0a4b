"""Giving a microcontroller its image, settings and samples."""

import ipaddress
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tierfed.errors import UsageError
from tierfed.util.names import suggest
from tierfed_flash import building, samples, settings
from tierfed_flash.bare_metal import STOCK_IMAGES
from tierfed_flash.chips import Chip, Region, find_chip
from tierfed_flash.loaders import drive, esptool, gdb, openocd, pico_images, pyocd, uf2
from tierfed_flash.loaders.esp_images import PROCESSORS, esp_image
from tierfed_flash.loaders.images import Part, arm_image
from tierfed_flash.loaders.programs import Load, NotInstalled
from tierfed_flash.order import Order, Step

LOADERS: dict[str, Callable[[Chip, str | None], Load]] = {
    "pyocd": pyocd.prepare,
    "openocd": openocd.prepare,
    "gdb": gdb.prepare,
    "uf2": drive.prepare,
    "esptool": esptool.prepare,
}
SUITED = {
    "stm32f4": ("openocd", "pyocd", "gdb"),
    "nrf51": ("pyocd", "openocd", "gdb"),
    "rp2040": ("uf2", "pyocd", "openocd", "gdb"),
    "pico-w": ("uf2", "pyocd", "openocd", "gdb"),
    "pico-2-w": ("uf2", "pyocd", "gdb"),
    "esp32": ("esptool",),
    "esp32-s3": ("esptool",),
    "esp32-c3": ("esptool",),
}
"""The loaders that can load each chip, in the order in which they are tried."""


def steps(order: Order, board: str, via: str | None, port: str | None, image: Path | None) -> list[Step]:
    """Check all that can be checked, and return the steps that load a microcontroller.

    `port` is a serial port, a gdb server's address, a UF2 drive's folder or a probe's serial number. With no `image`, a
    board that has a stock image gets that, compiled into the cache, and any other keeps its own.
    """
    chip = find_chip(board)
    if board not in STOCK_IMAGES:
        _check_network(order, board)
    parts = [_part(chip, "settings", f"{order.id}'s settings", settings.encode(order))]
    recording = samples.from_order(order, chip) if order.data else b""
    if recording:
        parts.append(_part(chip, "samples", _name_samples(chip, len(recording)), recording))
    return _loading(chip, parts, via, port, image, len(recording))


def image_steps(board: str, via: str | None, port: str | None, image: Path | None) -> list[Step]:
    """As `steps`, but load only the image. The board keeps its settings, samples, models and state."""
    return _loading(find_chip(board), [], via, port, image, samples_size=0)


def _loading(
    chip: Chip, records: list[Part], via: str | None, port: str | None, image: Path | None, samples_size: int
) -> list[Step]:
    via, load = _loader(chip, via, port)
    if image is None and chip.name in STOCK_IMAGES:
        image = building.image_beside_samples(chip.name, samples_size)
    image_parts = [] if image is None else _image_parts(chip, image, samples_size)
    parts = sorted([*records, *image_parts], key=lambda part: part.address)
    way = f"{via} at {port}" if port else via
    says = f"Load the {chip.name} by {way} with {', '.join(map(repr, parts))}, and restart it"
    # One step, because a UF2 drive goes away after one file, and a board should not start half loaded.
    return [Step(says, partial(load, parts))]


def _part(chip: Chip, region: str, name: str, contents: bytes) -> Part:
    chip.check_fit(region, contents)
    return Part(name, chip.regions[region].address, contents)


def _name_samples(chip: Chip, size: int) -> str:
    """Name the samples for the step's description, which says if they take the place of what the board keeps."""
    written = Region(chip.samples.address, size)
    if chip.samples_reach_annex(size):
        return "the samples, in place of the fast kernels"
    kept = {"its sample log": chip.log, "its sleep state": chip.state}
    displaced = [name for name, region in kept.items() if region and region.overlaps(written)]
    return f"the samples, in place of {' and '.join(displaced)}" if displaced else "the samples"


def _image_parts(chip: Chip, path: Path, samples_size: int) -> list[Part]:
    if chip.processor in PROCESSORS:
        return esp_image(chip, path)
    image, *annex = arm_image(chip, path)
    if annex and chip.samples_reach_annex(samples_size):
        raise UsageError(
            f"{path} has code at {annex[0].address:#x}, where these samples would lie; give fewer samples, "
            "or build it with the switches TF_FAST and TF_ACCUMULATE off"
        )
    if chip.processor in uf2.FAMILIES:
        pico_images.check_file_system(chip, image.contents, samples_size)
    return [image, *annex]


def _check_network(order: Order, board: str) -> None:
    """Check the network settings of a board that makes its own connection.

    The others leave that to `tierfed bridge`.
    """
    if not order.wifi:
        raise UsageError(f"the {board} joins over Wi-Fi; name the network with --wifi")
    if order.wifi_password and len(order.wifi_password.encode(errors="surrogateescape")) < 8:
        raise UsageError("the Wi-Fi password is too short; WPA takes at least 8 characters")
    if order.server.credentials and not order.server.password:
        raise UsageError(f"the {board} holds no certificate; enroll it again, with --replace --sign-in password")
    if order.server.tls and not settings.authority(order):
        raise UsageError(f"the {board} trusts no authority by itself; name the one for {order.server} with --ca")
    try:
        address = ipaddress.ip_address(order.server.host)
        local = address.is_loopback or address.is_unspecified
    except ValueError:
        local = order.server.host.lower() == "localhost"
    if local:
        raise UsageError(f"to the {board}, {order.server.host} is itself; give the gateway's address on its network")


def _loader(chip: Chip, via: str | None, port: str | None) -> tuple[str, Load]:
    """Prepare the loader that `via` names, or else the first suitable one that is installed. Return its name too."""
    if chip.name not in SUITED:
        raise UsageError(f'the {chip.name} board exists only in QEMU; give a [[fleet]] entry client = "qemu" to run it')
    if via is not None and via not in LOADERS:
        raise UsageError(f"there is no loader {via!r}; {suggest(via, LOADERS)}")
    if via is not None and via not in SUITED[chip.name]:
        raise UsageError(f"{via} cannot load the {chip.name}; use {' or '.join(SUITED[chip.name])}")
    missing = []
    names = [via] if via else _candidates(chip, port)
    for name in names:
        try:
            return name, LOADERS[name](chip, port)
        except NotInstalled as error:
            missing.append(str(error))
    if via is None and "uf2" in SUITED[chip.name]:
        missing.append("With no probe, hold BOOTSEL as you plug the board in, and give its drive's folder with --port")
    raise UsageError("\n".join(missing))


def _candidates(chip: Chip, port: str | None) -> list[str]:
    """List the loaders to try. The form of the port says what it leads to."""
    suited = SUITED[chip.name]
    if port and "gdb" in suited and gdb.ADDRESS.fullmatch(port):
        return ["gdb"]
    if port and "uf2" in suited and (Path(port).name != port or Path(port).is_dir()):
        return ["uf2"]
    return [name for name in suited if name not in ("gdb", "uf2")]
