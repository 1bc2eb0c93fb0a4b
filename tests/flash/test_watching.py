"""How `tierfed flash` knows that the gateway has seen a device, and what it says when it has not."""

import subprocess
import threading
import time
from contextlib import closing, contextmanager

import pytest
from paho.mqtt.publish import multiple

from support.flashing import flash
from support.sockets import Mosquitto, free_port
from tierfed.link.client import Server
from tierfed_flash.provisioning.watching import Watch


@pytest.fixture
def server(tmp_path):
    with closing(Mosquitto(tmp_path)) as running:
        yield running


def send(server, **reports):
    messages = [(f"farm/tierfed/v1/up/{name}/report", report, 1, False) for name, report in reports.items()]
    multiple(messages, hostname="127.0.0.1", port=server.port)


@contextmanager
def reporting(server, **reports):
    def repeat():
        while not done.wait(0.05):
            send(server, **reports)

    done = threading.Event()
    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_fleet_is_awaited_at_once_and_each_absence_explained(server, tmp_path):
    (tmp_path / "fleet.csv").write_text("id,site\n" + "".join(f"{name},farm\n" for name in "abcde"))
    reports = {"a": '{"run":"r","samples":7}', "b": "{}", "c": '{"run":"r","problem":"no labels"}', "d": "[broken"}
    with reporting(server, **reports):
        options = ("--inventory", tmp_path / "fleet.csv", "--wait-only", "--wait=1")
        run = flash(*options, "--mqtt=mqtt://gateway.invalid", "--watch", server.url)
    causes = ("with 7 samples", "broker` runs there, with --site farm", "cannot train: no labels", *["no report"] * 2)
    assert [cause in line for cause, line in zip(causes, run.stdout.splitlines(), strict=True)] == [True] * 5, run
    assert (run.returncode, run.stderr.endswith("4 of 5 devices failed\n")) == (1, True)


def test_the_client_that_is_being_replaced_does_not_count(server):
    with closing(Watch(Server.from_url(server.url), "farm", None)) as watch:
        watch.open()
        started = time.monotonic()
        send(server, old='{"run":"r"}', new="{}")
        send(server, new='{"run":"r"}')
        assert watch.wait_for("new", started, started + 30).run == "r"
        assert watch.wait_for("old", started, time.monotonic()) is None


def test_a_server_that_is_absent_or_refuses_is_named_before_anything_is_done(tmp_path):
    (users := tmp_path / "users").touch()
    with closing(Mosquitto(tmp_path, f"password_file {users}")) as server:
        for port, cause in ((server.port, "refused us"), (free_port(), "cannot reach")):
            run = flash("--wait-only", "--id=a", "--dry-run", f"--mqtt=mqtt://a:hunter22@127.0.0.1:{port}")
            assert (run.returncode, cause in run.stderr, "hunter22" in run.stderr) == (2, True, False)


def test_a_server_with_its_own_authority_is_watched_over_tls(tmp_path):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "ca.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=gateway -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with closing(Mosquitto(tmp_path, "allow_anonymous true", f"certfile {certificate}", f"keyfile {key}")) as server:
        options = ("--wait-only", "--id=a", "--dry-run", f"--mqtt=mqtts://127.0.0.1:{server.port}")
        assert flash(*options, "--ca", certificate).returncode == 0
        assert "certificate verify failed" in flash(*options).stderr
        assert f"{key} holds no certificate" in flash(*options, "--ca", key).stderr
