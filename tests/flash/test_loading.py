import errno
import json
import os
import pty
import socket
import struct
import subprocess
import sys
import tempfile
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from support.flashing import flash as tierfed_flash
from support.pico_images import rp2350_program
from support.reports import overhearing
from support.sockets import Mosquitto, Site, wait_for
from tierfed.errors import RunError, UsageError
from tierfed.link.client import Server
from tierfed_flash import building, qemu, samples, settings
from tierfed_flash.arduino import LIBRARY
from tierfed_flash.chips import CHIPS
from tierfed_flash.loaders import programs
from tierfed_flash.microcontroller import steps
from tierfed_flash.order import Order

SECRETS = ("mqtt-secret", "wifi-secret")
ORDER = Order(
    "pump-7", Server("gateway.test", 1883, False, "pump-7", SECRETS[0]), wifi="shed", wifi_password=SECRETS[1]
)
ODD = "a b; [exit] $x {\"@0x10' \n-é"
PYTHON = os.path.realpath(sys.executable)
PATH = os.environ["PATH"]
PICO = CHIPS["pico-w"]
ESP32 = CHIPS["esp32"]

STAND_IN = """#!{python} -IS
import json, os, sys
name, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
files = {{file: open(file, "rb").read().hex() for file in os.listdir()}}
call = dict(command=[name, *arguments], files=files, mode=os.stat(".").st_mode & 0o777)
print(json.dumps(call), file=open({log!r}, "a"), flush=True)
print({says!r})
sys.exit({fails_on!r} in arguments)
"""


class Programs:
    """Stand-ins, alone on the PATH, that note how they were run."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.log.touch()

    def add(self, name, says="", fails_on=None):
        path = self.folder / name
        path.write_text(STAND_IN.format(python=PYTHON, log=str(self.log), says=says, fails_on=fails_on))
        path.chmod(0o755)

    @property
    def calls(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    (folder / "python").symlink_to(PYTHON)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield (found := Programs(folder))
    assert not list(temporary.iterdir())
    for call in found.calls:
        assert call["mode"] == 0o700
        assert not any(secret in word for secret in SECRETS for word in call["command"])


@pytest.fixture
def serial_port():
    ends = pty.openpty()
    yield os.ttyname(ends[1])
    for end in ends:
        os.close(end)


@pytest.fixture
def drive(tmp_path):
    """What is copied to it stays in `copied`, a second name for the file."""
    (folder := tmp_path / ODD).mkdir()
    (folder / "INFO_UF2.TXT").write_text("UF2 Bootloader v3.0\nModel: Raspberry Pi RP2\nBoard-ID: RPI-RP2\n")
    (tmp_path / "copied").touch()
    (folder / "tierfed.uf2").hardlink_to(tmp_path / "copied")
    return folder


def load(order, board, via=None, port=None, image=None):
    (step,) = steps(order, board, via, None if port is None else str(port), image)
    assert not any(secret in repr(step) for secret in SECRETS)
    step.run()
    return step.says


def written(path, contents):
    path.write_bytes(contents)
    return path


def raw_image(board):
    """An odd number of bytes that the chip would start from, across a 64 KB boundary where there is room."""
    if board == "pico-2-w":
        return rp2350_program()
    start = struct.pack("<II", 0x2000_1000, CHIPS[board].image.address + 0x101).ljust(252, b"\7")
    mirrored = bytes(int(f"{byte:08b}"[::-1], 2) for byte in start)
    checksum = int(f"{zlib.crc32(mirrored) ^ 0xFFFFFFFF:032b}"[::-1], 2)
    return start + struct.pack("<I", checksum) + bytes(range(251)) * (301 if board == "pico-w" else 3)


def binutils(program, *arguments, cwd):
    subprocess.run([f"arm-none-eabi-{program}", *arguments], cwd=cwd, check=True, env={"PATH": PATH})


def pico_elf(folder, address=PICO.image.address):
    """With data that runs from RAM and is stored after the code, and some that is not stored."""
    written(folder / "code", raw_image("pico-w"))
    written(folder / "a.s", b'.text\n.incbin "code"\n.data\n.ascii "initial"\n.bss\n.space 64\n')
    sections = f".text {address} : {{ *(.text) }} .data 0x20000000 : AT({address + 0x13000}) {{ *(.data) }}"
    written(folder / "a.ld", f"SECTIONS {{ {sections} .bss : {{ *(.bss) }} }}".encode())
    binutils("gcc", "-nostdlib", "-Wl,--nmagic", "-Ta.ld", "a.s", "-o", "a.elf", cwd=folder)
    return (folder / "a.elf").rename(folder / f"{ODD}.elf"), raw_image("pico-w").ljust(0x13000, b"\xff") + b"initial"


def through_boot_rom(file):
    """A flash full of zeros after the RP2040's ROM has taken a UF2 file. It erases once for each 16 block numbers."""
    flash = bytearray(2 << 20)
    erased = set()
    for at in range(0, len(file), 512):
        words = [int.from_bytes(file[at + 4 * index :][:4], "little") for index in (*range(8), 127)]
        address = words[3] - 0x1000_0000
        number = words[5]
        assert words[:3] == [0x0A324655, 0x9E5D5157, 0x2000]
        assert words[4:] == [256, at // 512, len(file) // 512, 0xE48BFF56, 0x0AB16F30]
        if number // 16 not in erased:
            erased.add(number // 16)
            flash[address & ~4095 : (address & ~4095) + 4096] = b"\xff" * 4096
        assert flash[address : address + 256] == b"\xff" * 256
        flash[address : address + 256] = file[at + 32 : at + 288]
    return flash


def holds(flash, chip, region, contents):
    at = chip.regions[region].address - chip.image.address
    return flash[at : at + len(contents)] == contents


def esp_build(folder, prefix="", table=None, model=0):
    table = table or (LIBRARY / "examples/esp32/partitions.csv").read_text()
    rows = [[cell.strip() for cell in line.split(",")] for line in table.splitlines() if line[0] != "#"]
    entries = [
        struct.pack("<HBBII16sI", 0x50AA, kind == "data", sub != "ota", int(at, 0), int(size, 0), name.encode(), 0)
        for name, kind, sub, at, size in rows
    ]
    header = b"\xe9".ljust(12, b"\0") + struct.pack("<H10x", model)
    written(folder / f"{prefix}partitions.bin", (b"".join(entries) + b"\xeb\xeb").ljust(0xC00, b"\xff"))
    written(folder / f"{prefix}bootloader.bin", header + b"bootloader")
    return written(folder / f"{prefix or 'firmware.'}bin", header + b"application")


@pytest.mark.parametrize("board", ["stm32f4", "nrf51"])
def test_a_blank_board_loaded_through_gdb_joins_and_takes_a_new_identity(board, project, tmp_path):
    server = Mosquitto(tmp_path)
    gateway = Server.from_url(server.url)
    order = Order(
        "pump-7", gateway, "plant", "small", data=project.shard(tmp_path, 0, 9), bundle=project.folder / "bundle"
    )
    try:
        with overhearing(server.url, "plant") as heard, qemu.Board(board, None, gateway, gdb=True) as emulated:
            address = f"127.0.0.1:{emulated.gdb_port}"
            assert f"by gdb at {address} with the image {board}.elf" in load(order, board, port=address)
            assert heard("pump-7", samples=9)["tier"] == "small"

            image = written(tmp_path / f"{ODD}.elf", building.image_beside_samples(board, 1).read_bytes())
            load(replace(order, id="pump-8", tier=None, data=None), board, "gdb", address, image)
            assert "tier" not in heard("pump-8", samples=9)
    finally:
        server.close()


def test_samples_that_reach_the_stm32s_annex_get_an_image_that_does_without_it(project, tmp_path):
    chip = CHIPS["stm32f4"]
    order = replace(ORDER, data=project.shard(tmp_path, 0, 9), bundle=project.folder / "bundle")
    assert "its annex" in steps(order, "stm32f4", "gdb", ":1", None)[0].says
    with patch.object(samples, "from_order", return_value=bytes(chip.annex.address - chip.samples.address + 1)):
        says = steps(order, "stm32f4", "gdb", ":1", None)[0].says
        assert "in place of the fast kernels" in says and "its annex" not in says
        with pytest.raises(UsageError, match="has code at 0x80e0000, where these samples would lie"):
            steps(order, "stm32f4", "gdb", ":1", building.image_beside_samples("stm32f4", 1))


def test_an_stm32_that_keeps_its_samples_gets_no_code_among_them():
    assert "its annex" not in steps(ORDER, "stm32f4", "gdb", ":1", None)[0].says


def test_the_command_ends_once_the_broker_has_seen_the_board(project, tmp_path):
    with closing(Mosquitto(tmp_path)) as server, Site(project, tmp_path) as site:
        site.broker(server.url, 2)
        with qemu.Board("stm32f4", None, Server.from_url(server.url), gdb=True) as emulated:
            target = ("--board=stm32f4", f"--port=127.0.0.1:{emulated.gdb_port}", "--id=pump-7", f"--mqtt={server.url}")
            data = ("--data", project.shard(tmp_path, 0, 9), "--bundle", project.folder / "bundle")
            done = tierfed_flash(*target, *data, "--wait=60")
    assert done.returncode == 0, done.stderr
    assert "pump-7" in done.stdout and "joined" in done.stdout


def test_gdb_reports_an_absent_server_and_a_chip_of_another_kind(tmp_path):
    image = written(tmp_path / "image.bin", raw_image("stm32f4"))
    with socket.socket() as silent, pytest.raises(RunError, match=r"(?s)gdb server runs at 127.*Connection refused"):
        silent.bind(("127.0.0.1", 0))
        load(ORDER, "stm32f4", "gdb", f"127.0.0.1:{silent.getsockname()[1]}", image)
    with qemu.Board("nrf51", None, gdb=True) as other, pytest.raises(RunError, match="did not take the load"):
        load(ORDER, "stm32f4", "gdb", f"127.0.0.1:{other.gdb_port}", image)


def test_the_boot_rom_writes_every_part_of_a_uf2_file_and_spares_the_models(drive, project, tmp_path):
    order = replace(ORDER, data=project.shard(tmp_path, 0, 9), bundle=project.folder / "bundle")
    elf, image = pico_elf(tmp_path)
    steps(order, "pico-w", None, str(drive), elf)
    assert not (tmp_path / "copied").read_bytes()

    load(order, "pico-w", None, drive, elf)
    flash = through_boot_rom((tmp_path / "copied").read_bytes())
    assert holds(flash, PICO, "image", image)
    assert holds(flash, PICO, "settings", settings.encode(order))
    assert holds(flash, PICO, "samples", samples.from_order(order))
    assert holds(flash, PICO, "slot0", bytes(2 * PICO.slots[0].size))
    assert [path.name for path in drive.iterdir()] == ["INFO_UF2.TXT"]


def test_a_uf2_image_is_merged_with_the_settings(drive, tmp_path):
    image = raw_image("pico-w")
    pages = [(PICO.image.address + at, image[at : at + 256]) for at in range(0, len(image), 256)]
    blocks = [
        struct.pack("<8I476sI", 0x0A324655, 0x9E5D5157, 0x2000, at, 256, n, len(pages), 0xE48BFF56, page, 0x0AB16F30)
        for n, (at, page) in enumerate(pages)
    ]
    load(ORDER, "pico-w", "uf2", drive, written(tmp_path / "firmware.uf2", b"".join(reversed(blocks))))
    flash = through_boot_rom((tmp_path / "copied").read_bytes())
    assert holds(flash, PICO, "image", image) and holds(flash, PICO, "settings", settings.encode(ORDER))

    other_family = blocks[0].replace(struct.pack("<I", 0xE48BFF56), struct.pack("<I", 0xE48BFF59))
    for broken, message in [
        (blocks[:-1], "cut short"),
        ([*blocks, b"UF2\n"], "cut short"),
        ([*blocks[:-1], bytes(512)], "damaged UF2 block"),
        ([other_family, *blocks[1:]], "family 0xe48bff59"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(ORDER, "pico-w", "uf2", drive, written(tmp_path / "firmware.uf2", b"".join(broken)))


def test_settings_alone_touch_one_sector_even_if_the_drive_then_vanishes(drive, tmp_path, monkeypatch):
    def failing(number):
        def fsync(_):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(os, "fsync", fsync)

    failing(errno.EIO)
    load(ORDER, "pico-w", None, drive)
    flash = through_boot_rom((tmp_path / "copied").read_bytes())
    assert flash.strip(b"\0") == settings.encode(ORDER).ljust(4096, b"\xff")
    assert holds(flash, PICO, "settings", b"TFST")
    failing(errno.ENOSPC)
    with pytest.raises(RunError, match="No space left"):
        load(ORDER, "pico-w", None, drive)
    assert not (drive / "tierfed.uf2").exists()


def test_only_a_picos_drive_is_written_to(drive, tmp_path):
    (step,) = steps(ORDER, "pico-w", "uf2", str(drive), None)
    (drive / "INFO_UF2.TXT").write_text("Board-ID: RP2350\r\n")
    with pytest.raises(UsageError, match="of the kind 'RP2350'"):
        step.run()
    (drive / "INFO_UF2.TXT").unlink()
    with pytest.raises(UsageError, match="is not a UF2 drive"):
        steps(ORDER, "pico-w", None, str(drive), None)
    assert not (tmp_path / "copied").read_bytes()


def openocd(interface, target, *probe):
    return [
        *("openocd", "-f", f"interface/{interface}.cfg", *probe, "-c", "adapter speed 2000"),
        *("-f", f"target/{target}.cfg", "-c", "gdb_port disabled; tcl_port disabled; telnet_port disabled"),
        *("-c", "program flash.hex verify reset exit"),
    ]


def pyocd(target, *probe):
    return ["pyocd", "load", "--no-wait", f"--target={target}", *probe, "--erase=sector", "flash.hex"]


@pytest.mark.parametrize(
    ("board", "via", "port", "command"),
    [
        ("stm32f4", None, None, openocd("stlink", "stm32f4x")),
        ("stm32f4", "pyocd", "066DFF", pyocd("stm32f407vgtx", "--uid=066DFF")),
        ("nrf51", None, None, pyocd("nrf51")),
        ("nrf51", "openocd", "9900", openocd("cmsis-dap", "nrf51", "-c", "adapter serial 9900")),
        ("pico-w", None, "E661", pyocd("rp2040", "--uid=E661")),
        ("pico-w", "openocd", None, openocd("cmsis-dap", "rp2040")),
        ("pico-2-w", None, None, pyocd("rp2350")),
    ],
)
def test_a_probe_is_given_one_hex_file(board, via, port, command, tools, tmp_path):
    tools.add("openocd")
    tools.add("pyocd", says="  Name  Vendor\n  stm32f407vgtx   STMicroelectronics  pack")
    load(ORDER, board, via, port, written(tmp_path / ODD, raw_image(board)))
    assert tools.calls[-1]["command"] == command
    written(tmp_path / "flash.hex", bytes.fromhex(tools.calls[-1]["files"]["flash.hex"]))
    binutils("objcopy", "-I", "ihex", "-O", "binary", "flash.hex", "flash.bin", cwd=tmp_path)
    flash = (tmp_path / "flash.bin").read_bytes()
    assert holds(flash, CHIPS[board], "image", raw_image(board))
    assert holds(flash, CHIPS[board], "settings", settings.encode(ORDER))


def test_a_missing_loader_is_passed_over_or_named(tools, tmp_path):
    image = written(tmp_path / "image.bin", raw_image("stm32f4"))
    with pytest.raises(UsageError, match=r"install openocd\n.*pip install pyocd"):
        steps(ORDER, "stm32f4", None, None, image)
    with pytest.raises(UsageError, match="hold BOOTSEL"):
        steps(ORDER, "pico-w", None, None, None)
    tools.add("pyocd")
    with pytest.raises(UsageError, match="pyocd pack install stm32f407vg"):
        steps(ORDER, "stm32f4", None, None, image)
    tools.add("pyocd", says="stm32f407vg STMicroelectronics")
    assert "by pyocd" in steps(ORDER, "stm32f4", None, None, image)[0].says
    assert {call["command"][1] for call in tools.calls} == {"list"}


def test_a_failure_quotes_the_loader_but_not_the_flash(tools, monkeypatch):
    said = "diff 0 address 0x100ff020. Was 0xff instead of 0x6d\n** Verify Failed **\x1b[2J"
    tools.add("openocd", says=said, fails_on="-c")
    with pytest.raises(RunError, match=r"(?s)openocd failed; check the cables.*Verify Failed") as caught:
        load(ORDER, "pico-w")
    assert "0x6d" not in str(caught.value) and "\x1b" not in str(caught.value)
    monkeypatch.setattr(programs, "TIMEOUT", 0.0001)
    with pytest.raises(RunError, match="did not finish"):
        load(ORDER, "pico-w")


def test_no_password_is_left_behind_when_tierfed_is_killed(tmp_path):
    loader = [PYTHON, "-IS", "-c", "import os; os.kill(os.getppid(), 9)"]
    script = f"from tierfed_flash.loaders import programs; programs.run({loader}, {{'flash.hex': b'secret'}}, '')"
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == -9
    wait_for(lambda: not list(tmp_path.iterdir()), 10)


@pytest.mark.parametrize("prefix", ["", f"{ODD}.ino."], ids=["PlatformIO", "Arduino IDE"])
def test_esptool_writes_all_that_a_blank_board_needs(prefix, tools, serial_port, tmp_path):
    tools.add("esptool", says="esptool v5.4.0\n5.4.0")
    load(ORDER, "esp32", None, serial_port, image := esp_build(tmp_path, prefix))
    expected = {
        "0x1000": (tmp_path / f"{prefix}bootloader.bin").read_bytes(),
        "0x8000": (tmp_path / f"{prefix}partitions.bin").read_bytes(),
        "0xe000": b"\xff" * 0x2000,
        "0x10000": image.read_bytes(),
        "0x2b0000": settings.encode(ORDER),
    }
    command = tools.calls[-1]["command"]
    files = tools.calls[-1]["files"]
    assert command[:8] == ["esptool", "--chip", "esp32", "--port", serial_port, "--baud", "460800", "write-flash"]
    assert {at: bytes.fromhex(files[name]) for at, name in zip(command[8::2], command[9::2], strict=True)} == expected


def test_an_older_esptool_on_a_poor_cable_is_tried_again_slowly(tools, serial_port):
    tools.add("esptool.py", says="esptool.py v4.8.1", fails_on="460800")
    load(ORDER, "esp32", None, serial_port)
    assert [call["command"][6:] for call in tools.calls[1:]] == [
        [baud, "write_flash", "0x2b0000", "0x2b0000.bin"] for baud in ("460800", "115200")
    ]


def test_an_esp32_build_that_would_not_run_is_refused(tools, serial_port, tmp_path):
    def refused(image, message):
        with pytest.raises(UsageError, match=message):
            steps(ORDER, "esp32", None, serial_port, image)

    tools.add("esptool")
    refused(esp_build(tmp_path, model=9), "another Espressif chip")
    refused(esp_build(tmp_path, table="app0, app, ota_0, 0x20000, 0x140000"), "no partition for image")
    refused(esp_build(tmp_path, table="app0, app, ota_0, 0x10000, 0x280000"), "no partition for settings")
    refused(written(tmp_path / "firmware.elf", b"\x7fELF" * 9), "give the firmware.bin")
    refused(tmp_path / "bootloader.bin", "is not the application")
    image = esp_build(tmp_path)
    refused(written(tmp_path / "big.bin", image.read_bytes() + bytes(ESP32.image.size)), "bytes of flash for image")
    written(tmp_path / "bootloader.bin", image.read_bytes() + bytes(0x7000))
    refused(image, "the bootloader beside")
    (tmp_path / "bootloader.bin").unlink()
    refused(image, "there is no bootloader.bin")


def test_an_image_that_would_not_run_is_refused(tools, tmp_path):
    def refused(board, image, message):
        with pytest.raises(UsageError, match=message):
            steps(ORDER, board, None, None, image if isinstance(image, Path) else written(tmp_path / "image", image))

    tools.add("openocd")
    elf = pico_elf(tmp_path, PICO.settings.address - 0x100)[0].read_bytes()
    refused("pico-w", elf, "must lie between 0x10000000 and 0x100ff000")
    refused("pico-w", elf[:200], "cut short")
    refused("pico-w", elf[:30], "cut short")
    refused("pico-w", elf[:18] + b"\x5e" + elf[19:], "not built for a 32-bit Arm")
    refused("pico-w", b"\1" + raw_image("pico-w")[1:], "would not start")
    refused("stm32f4", raw_image("nrf51"), "would not start")
    refused("stm32f4", raw_image("stm32f4") + bytes(CHIPS["stm32f4"].image.size), "must lie between")
    refused("nrf51", b"", "would not start")
    refused("nrf51", tmp_path, "not a firmware file")
    refused("nrf51", tmp_path / "absent", "cannot read")
    assert not tools.calls


@pytest.mark.parametrize(
    ("board", "via", "port", "changes", "message"),
    [
        ("picow", None, None, {}, "did you mean 'pico-w'"),
        ("nrf51", "pyocb", None, {}, "did you mean 'pyocd'"),
        ("stm32f4", "uf2", None, {}, "use openocd or pyocd or gdb"),
        ("stm32f4", "gdb", None, {}, "HOST:PORT"),
        ("stm32f4", "gdb", "| cat", {}, "HOST:PORT"),
        ("stm32f4", "gdb", "127.0.0.1:1\nquit", {}, "HOST:PORT"),
        ("stm32f4", None, "127.0.0.1:70000", {}, "HOST:PORT"),
        ("stm32f4", "openocd", "1; [exit]", {}, "not a debug probe's serial number"),
        ("stm32f4", None, "/dev/ttyACM0", {}, "not a debug probe's serial number"),
        ("pico-w", "uf2", None, {}, "no drive is named"),
        ("esp32", None, None, {}, "name the board's serial port"),
        ("esp32", None, "absent", {}, "cable carries data"),
        ("esp32", None, __file__, {}, "is not a serial port"),
        ("esp32", None, None, {"wifi": None}, "--wifi"),
        ("esp32", None, None, {"wifi_password": "short"}, "at least 8"),
        ("esp32", None, None, {"server": Server("gateway.test", 8883, tls=True)}, "--ca"),
        ("pico-w", None, None, {"server": Server("127.0.0.1", 1883)}, "is itself"),
        ("pico-w", None, None, {"server": Server("localhost", 1883)}, "is itself"),
    ],
)
def test_mistakes_are_named_before_anything_runs(board, via, port, changes, message, tools):
    with pytest.raises(UsageError, match=message):
        steps(replace(ORDER, **changes), board, via, port, None)


def test_samples_must_fit_their_region(project, tmp_path):
    order = replace(ORDER, data=project.shard(tmp_path, 0, 500), bundle=project.folder / "bundle")
    with pytest.raises(UsageError, match="163,840 bytes of flash for samples"):
        steps(order, "nrf51", None, None, None)


def test_the_manual_gives_each_chips_regions():
    def cell(regions):
        return f"{regions[0].size // 1024} KB at {', '.join(hex(region.address) for region in regions)}"

    manual = (Path(__file__).parents[2] / "docs/loading.md").read_text()
    for name, chip in CHIPS.items():
        groups = ([chip.image], [chip.settings], chip.slots, [chip.samples])
        assert f"| `{name}` | {' | '.join(map(cell, groups))} |" in manual
        if chip.log and chip.state:
            assert f"| `{name}` | {cell([chip.log])} | {cell([chip.state])} |" in manual
