"""`tierfed flash --inventory`, and the command's own checks."""

import json
import tarfile
from unittest.mock import Mock

import pytest

from support.flashing import card, flash
from tierfed import UsageError
from tierfed_flash.loaders import uf2
from tierfed_flash.provisioning.inventory import read_inventory
from tierfed_flash.provisioning.request import Request

URL = "mqtt://127.0.0.1:9"


def read(folder, text, **defaults):
    (folder / "fleet.csv").write_bytes(text.encode())
    return read_inventory(folder / "fleet.csv", Request(**defaults))


@pytest.mark.parametrize(
    "text",
    [
        'id,card,wifi_password,tier\n007,a b,"x,""y"";z",\n',
        '\ufeffID;Card;Wi-Fi password;Tier;;\r\n007;a b;"x,""y"";z";;;\r\n;;;;;\r\n',
        'sep=\t\nOur fleet\n\nRoom\t Id \tcard\twifi-password\n2\t 007\u00a0\ta b \tx,"y";z\nAll\t\t\t\n',
    ],
)
def test_an_inventory_reads_the_same_however_it_was_saved(tmp_path, text):
    expected = Request(id="007", card=tmp_path / "a b", wifi_password='x,"y";z', tier="small")
    assert read(tmp_path, text, tier="small") == [expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,mqtt_password,ssh\na,hunter22\n", "line 2: the header has 3 columns, but this row has 2"),
        ("id,mqtt_password\na,hunter22,'\"\n", "line 2: the header has 2 columns, but this row has 3"),
        ("1,2,hunter22\n3,4,hunter22\n", "line 1: this row is data with no header"),
        ("a,pi@a,hunter22\n", "no column `id`"),
        ("id,ssh,teir\na,a,small\n", "meant to be 'tier'"),
        ("id,ssh,SSH\na,a,b\n", "two columns for ssh"),
        ("id,ssh\n", "lists no device"),
        ("id,ssh\na,a\nb,b\na,c\n", "lines 2 and 4 have the same id"),
        ("id,card\na,x\nb,./y/../x\n", "same card"),
        ("id,board\na,stm32f4\nb,STM32F4\n", "same board and port"),
    ],
)
def test_a_broken_inventory_is_refused_without_showing_passwords(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        read(tmp_path, text)
    assert "hunter22" not in str(caught.value)


def test_each_device_has_its_own_result(tmp_path):
    for name in "abcdefg":
        card(tmp_path / name, "trixie")
    (tmp_path / "fleet.csv").write_text(
        "id,card,mqtt_user,mqtt_password\n"
        "first,a,one,hunter22 $(x)\n"
        "lost,nowhere,,\n"
        "a b,b,,\n"
        ",c,,\n"
        "rounded,d,u,1.23457E+11\n"
        "padded,e,u,hunter22 \n"
        "nameless,f,,hunter22\n"
        "pasted,h,u,hunter22\u00a0x\n"
        "last,g,,\n"
    )
    run = flash("--inventory", tmp_path / "fleet.csv", "--json", TIERFED_MQTT=URL)
    results = json.loads(run.stdout)["devices"]
    assert [result["outcome"] for result in results] == ["written", *["failed"] * 7, "written"]
    causes = ("does not exist", "will not do", "line 5: the row has no id", "rounded", "a space", "user name", "retype")
    assert all(cause in result["detail"] for cause, result in zip(causes, results[1:], strict=False))
    assert (run.returncode, run.stderr.endswith("error: 7 of 9 devices failed\n")) == (2, True)
    assert "hunter22" not in run.stdout + run.stderr
    assert sorted(path.parent.name for path in tmp_path.glob("*/*.tar")) == ["a", "g"]
    with tarfile.open(tmp_path / "a/tierfed-kit.tar") as kit:
        assert b"//one:hunter22%20%24%28x%29@" in kit.extractfile("etc/environment").read()
    lines = flash("--inventory", tmp_path / "fleet.csv", TIERFED_MQTT=URL).stdout.splitlines()
    assert [line.split()[:2] for line in lines[:2]] == [["first", "written"], ["lost", "failed"]]


def test_a_board_is_handed_to_its_loader(tmp_path, monkeypatch):
    monkeypatch.setattr(uf2, "encode", encode := Mock(return_value=b""))
    (tmp_path / "INFO_UF2.TXT").write_text("UF2 Bootloader v3.0\nModel: Raspberry Pi RP2\nBoard-ID: RPI-RP2\n")
    options = ("--board=pico-w", "--port", tmp_path, "--id=shed", "--wifi=home", "--wait=0")
    run = flash(*options, TIERFED_MQTT="mqtt://gateway.invalid", TIERFED_WIFI_PASSWORD="hunter22")
    assert (run.returncode, run.stdout.split()[:2], "hunter22" in run.stderr) == (0, ["shed", "flashed"], False), run
    [(_, settings)] = encode.call_args.args[0]
    assert b"shed\0\0\0gateway.invalid\0\0\0home\0hunter22\0" in settings


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--id=a", "say what to flash"),
        ("--card=. --board=esp32", "either card or board"),
        ("--card=. --id=a --via=gdb", "--via is for --board, not for --card"),
        ("--card=.", "--id"),
        ("--card=. --id=a --mqtt=0.0.0.0", "where a server listens"),
        ("--card=. --id=a --ca=ca.pem", "write mqtts://"),
        ("--card=. --id=a --mqtt=mqtts://127.0.0.1 --ca=cmdline.txt", "holds no certificate"),
        ("--card=. --id=a --data=absent.npz", "does not exist"),
        ("--card=. --id=a --data=initramfs8", "is not data"),
        ("--card=. --id=a --battery-file=level", "start it with /"),
        ("--card=. --uninstall", "is for a running Pi"),
        ("--inventory=fleet.csv --id=a", "leave out --id"),
        ("--inventory=fleet.xlsx", "save it as CSV"),
        ("--inventory=fleet.csv", "cannot read fleet.csv"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(card(tmp_path, "trixie"))
    run = flash(*options.split(), TIERFED_MQTT=URL)
    assert (run.returncode, run.stdout, cause in run.stderr) == (2, "", True), run.stderr
