"""`tierfed flash --card`. Each image gets its own format, and an unknown one is refused (field failure 22)."""

import configparser
import io
import os
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from support.flashing import CARDS, CMDLINE, FIRSTBOOT, FIRSTRUN, RUN, USER_DATA, card, flash, snapshot
from support.pis import Pi
from tierfed import UsageError
from tierfed_flash import building
from tierfed_flash.pi import hooks, wifi

CLOUD_INIT = Path(sys.prefix, "cloud-init/usr/lib/python3/dist-packages")
SHED = ("--id=shed", "--mqtt=mqtt://shed:hunter22@127.0.0.1:9")
CALL = "sh /boot/firmware/tierfed-first-boot.sh"
ADDED = {"tierfed-kit.tar", "tierfed-first-boot.sh"}


def kit(packed):
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


@pytest.mark.parametrize("kind", CARDS)
def test_each_image_gets_its_own_format_and_keeps_what_imager_wrote(tmp_path, kind):
    before = snapshot(card(tmp_path, kind))
    assert flash("--card", tmp_path, *SHED, "--dry-run").returncode == 0
    assert snapshot(tmp_path) == before

    run = flash("--card", tmp_path, *SHED)
    assert (run.returncode, "`tierfed flash --wait-only --id shed`" in run.stdout) == (0, True)
    assert "hunter22" not in run.stdout + run.stderr
    after = snapshot(tmp_path)
    changed = {name for name in after if after[name] != before.get(name)} - ADDED
    if kind.startswith("trixie"):
        assert changed == {"user-data"}
        assert yaml.safe_load(after["user-data"])["runcmd"][0] == f"{CALL} now"
        assert set(before["user-data"].splitlines()) < set(after["user-data"].splitlines())
    elif "imager" in kind:
        assert changed == {"firstrun.sh"}
        assert after["firstrun.sh"].decode() == FIRSTRUN.replace("\n", f"\n{CALL}\n", 1)
    else:
        assert changed == {"firstrun.sh", "cmdline.txt"}
        assert after["cmdline.txt"].decode() == f"{CARDS[kind][1]} {RUN.replace('/boot', '/boot/firmware')}\n"
    assert kit(after["tierfed-kit.tar"])["etc/environment"] == b"TIERFED_MQTT=mqtt://shed:hunter22@127.0.0.1:9\n"

    assert flash("--card", tmp_path, *SHED).returncode == 0
    assert snapshot(tmp_path) == after


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("bookworm", {"issue.txt": None}, "not a boot partition"),
        ("bookworm", {"issue.txt": "Raspberry Pi reference 2023-05-03\n"}, "not a fresh Bookworm or Trixie"),
        ("bookworm", {"initramfs8": None}, "not a fresh Bookworm or Trixie"),
        ("trixie", {"user-data": None, "meta-data": None}, "settings might be ignored"),
        ("trixie", {"rpi-preseed.toml": ""}, "settings might be ignored"),
        ("trixie", {"cmdline.txt": CMDLINE}, "not a fresh"),
        ("trixie", {"firstrun.sh": FIRSTRUN}, "Imager 2"),
        ("trixie", {"user-data": "#!/bin/sh\n"}, "#cloud-config"),
        ("trixie", {"user-data": "#cloud-config\na: 1\npassword: hunter22: x\n"}, "not YAML, at line 3"),
        ("trixie", {"user-data": "#cloud-config\nruncmd: reboot\n"}, "runcmd a list"),
        ("trixie", {"user-data": "#cloud-config\na: &all [x]\nruncmd: *all\n"}, "to its runcmd yourself"),
        ("bookworm", {"cmdline.txt": f"{CMDLINE}\n{FIRSTBOOT}\n"}, "single line"),
        ("bookworm", {"cmdline.txt": f"{CMDLINE} systemd.run=/boot/mine.sh"}, "already has systemd.run=/boot/mine.sh"),
        ("bookworm by imager", {"firstrun.sh": FIRSTRUN.replace("\n", "\r\n")}, "Unix line ends"),
        ("bookworm by imager", {"firstrun.sh": "#!/usr/bin/python3\n"}, "not a shell script"),
        ("bookworm", {"kernel7.img": ""}, "has no samples"),
    ],
)
def test_an_unknown_layout_is_refused_untouched(tmp_path, kind, changes, cause):
    before = snapshot(card(tmp_path, kind, changes))
    run = flash("--card", tmp_path, *SHED)
    assert (run.returncode, cause in run.stderr, "hunter22" in run.stderr) == (2, True, False), run.stderr
    assert snapshot(tmp_path) == before


def test_merged_user_data_passes_the_schema_check_of_cloud_init(tmp_path):
    head = "#cloud-config\nhostname: shed"
    texts = [USER_DATA, USER_DATA.replace("\n", "\r\n"), "#cloud-config", head]
    texts += [f"{head}\nruncmd:{value}\ntimezone: UTC\n" for value in ("", " []", " [a, b]", "\n# c\n- a\n- [b, c]")]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}").write_bytes(hooks.in_user_data(text).encode())
        before = yaml.safe_load(text) or {}
        merged = yaml.safe_load((tmp_path / f"{index}").read_bytes())
        assert merged == {**before, "runcmd": [f"{CALL} now", *(before.get("runcmd") or [])]}
    (tmp_path / "wrong").write_text("#cloud-config\nruncmd: 1\n")
    check = (
        "import sys; from cloudinit.config import schema as s\n"
        "for file in sys.argv[1:]: s.validate_cloudconfig_file(file, s.get_schema()); print('valid')"
    )
    assert CLOUD_INIT.is_dir(), "run `make tools`"
    command = [sys.executable, "-c", check, *sorted(tmp_path.iterdir())]
    run = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(CLOUD_INIT)}, capture_output=True, text=True)
    assert (run.stdout.split().count("valid"), "SchemaValidationError" in run.stderr) == (len(texts), True), run.stderr


@pytest.mark.parametrize("kind", ["bookworm", "trixie by imager"])
def test_the_first_boot_installs_the_kit_and_takes_it_off_the_card(tmp_path, project, monkeypatch, kind):
    monkeypatch.setattr(building, "posix_sources", lambda: [tmp_path / "main.c"])
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    with Pi(tmp_path / "pi") as pi:
        before = snapshot(card(pi.boot, kind, {"kernel7.img": ""}))
        data = ("--data", project.shard(tmp_path, 0), "--bundle", project.folder / "bundle")
        network = ("--wifi=IEEE", *["--wifi-country=nl"] * (kind == "bookworm"))
        assert flash("--card", pi.boot, *SHED, *data, *network, TIERFED_WIFI_PASSWORD="password").returncode == 0
        if kind == "bookworm":
            hook = (pi.boot / "firstrun.sh").read_text()
        else:
            hook = yaml.safe_load((pi.boot / "user-data").read_text())["runcmd"][0]
        assert pi.run(hook.replace("/boot/firmware", str(pi.boot))).stderr == ""
        assert snapshot(pi.boot) | {"user-data": b""} == before | {"user-data": b""}
        assert ("systemctl start tierfed-setup.service" in pi.calls()) == (kind != "bookworm")
        setup = f"/bin/sh {pi.root}/var/lib/tierfed-setup/setup.sh"
        assert f"Command Line: {setup}" in pi.verify("tierfed-setup.service")

        pi.program("cc", "echo out of memory; exit 1")
        assert pi.run(setup).returncode == 1
        assert (pi.boot / "tierfed-setup.log").read_text() == "out of memory\n"
        (pi.root / "bin/cc").unlink()
        assert pi.run(setup).returncode == 0

        assert {"raspi-config nonint do_wifi_country NL", "systemctl restart tierfed.service"} < set(pi.calls())
        assert b"hunter22" in (pi.root / "etc/tierfed/settings").read_bytes()
        assert [path.name for path in (*pi.units.iterdir(), *pi.root.glob("var/lib/*"))] == [
            "tierfed.service",
            "tierfed",
        ]
        assert snapshot(pi.boot).keys() == before.keys()
        connection = configparser.ConfigParser()
        file = next(pi.root.rglob("tierfed.nmconnection"))
        connection.read(file)
        assert (connection["wifi"]["ssid"], file.stat().st_mode & 0o777) == ("73;69;69;69;", 0o600)
        assert connection["wifi-security"]["psk"].startswith("f42c6fc52df0ebef")  # IEEE 802.11's test vector


def image(path, folder, megabytes):
    start = 2048
    sectors = megabytes * 2048
    with path.open("wb") as file:
        file.write(struct.pack("<446x4xB3xII48x2s", 0x0C, start, sectors, b"\x55\xaa"))
        file.seek((start + sectors) * 512)
        file.write(b"the root partition")
    place = f"{path}@@{start * 512}"
    subprocess.run(["mformat", "-i", place, "-T", str(sectors), "-h64", "-s32", *["-F"] * (megabytes > 33)], check=True)
    subprocess.run(["mcopy", "-i", place, *folder.iterdir(), "::"], check=True)
    return place


@pytest.mark.parametrize("kind", ["bookworm", "trixie by imager"])
def test_an_image_file_gets_what_a_folder_gets(tmp_path, kind):
    file = tmp_path / "my os.img"
    folder = card(tmp_path / "boot", kind)
    place = image(file, folder, 40)
    before = file.read_bytes()
    for path in (file, file, folder):
        assert flash("--card", path, *SHED).returncode == 0
    (tmp_path / "copied").mkdir()
    subprocess.run(["mcopy", "-i", place, "::*", tmp_path / "copied"], check=True)
    assert snapshot(tmp_path / "copied") == snapshot(folder)
    after = file.read_bytes()
    assert (after[: 1 << 20], after[41 << 20 :]) == (before[: 1 << 20], b"the root partition")


def test_what_cannot_hold_a_kit_is_refused(tmp_path):
    image(tmp_path / "small.img", card(tmp_path / "boot", "trixie"), 1)
    (tmp_path / "cut.img").write_bytes((tmp_path / "small.img").read_bytes()[:9000])
    (tmp_path / "os.img.xz").write_bytes(b"\xfd7zXZ\0")
    os.mkfifo(tmp_path / "disk")
    before = snapshot(tmp_path)
    causes = {"small.img": "MB free", "cut.img": "ends inside", "os.img.xz": "unpack", "disk": "is a device"}
    for name, cause in (causes | {"absent": "does not exist", ".": "not a boot partition"}).items():
        run = flash("--card", tmp_path / name, *SHED)
        assert (run.returncode, cause in run.stderr) == (2, True), run.stderr
    assert snapshot(tmp_path) == before


def test_wifi_is_checked():
    assert b"wifi-security" not in wifi.connection("open", None)
    for mistake, cause in (
        (lambda: wifi.connection("é" * 17, None), "34 bytes"),
        (lambda: wifi.connection("home", "short"), "8 to 63"),
        (lambda: wifi.country(None, CMDLINE), "--wifi-country"),
    ):
        with pytest.raises(UsageError, match=cause):
            mistake()
