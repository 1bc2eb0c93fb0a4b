"""`tierfed doctor`, and the other tools that run beside an agent."""

import json
import socket
from contextlib import closing
from datetime import UTC, datetime
from unittest.mock import patch

import numpy as np
import pytest

from support.flashing import command
from support.guarded import Guarded
from support.sockets import Embedded, Mosquitto, Site, free_port, wait_for
from tierfed.boards import find_board
from tierfed_agent import Device, doctor, profile
from tierfed_broker import Options

STAGES = ["identity", "name", "port", "tls", "clock", "sign-in", "access", "gateway", "packets", "job"]


def failure(*arguments, **options):
    *passed, last = doctor(*arguments, wait=0.6, **options)
    assert all(finding.ok for finding in passed) and not last.ok, last
    return f"{last.stage}: {last.detail}"


@pytest.mark.parametrize("sign_in", ["certificate", "password"])
def test_a_round_trip_leaves_the_running_agent_alone(either, project, tmp_path, caplog, sign_in):
    broker = either.broker(project.exported, options=Options(wait_for=9))
    ada = either.enroll("ada", sign_in).credentials.path
    data = project.shard(tmp_path, 0)
    either.run(Device(None, None, tmp_path / "ada", data, credentials=ada))
    wait_for(lambda: "ada" in broker.handle.status().devices)
    run = command("doctor", "--data", data, "--state", tmp_path / "ada", "--json", TIERFED_CREDENTIALS=str(ada))
    found = json.loads(run.stdout)
    assert (run.returncode, found["ok"], [stage["stage"] for stage in found["stages"]]) == (0, True, STAGES)
    assert "100 samples" in found["stages"][-1]["detail"]
    measured = profile(project.folder / "bundle", find_board("pi4"), seconds=0.05, credentials=ada)
    assert measured.sources["link"].startswith("measured")
    assert list(doctor(credentials=either.enroll("bob").credentials.path))[-1].ok
    status = broker.handle.status()
    assert (list(status.devices), status.devices["ada"].online, status.refused) == (["ada"], True, 0)
    assert "Lost" not in caplog.text and "ignored" not in caplog.text


def test_each_stage_is_named(embedded, project, tmp_path):
    ada = embedded.enroll("ada").credentials.path
    assert failure(credentials=tmp_path / "gone.pem").startswith("identity: cannot read")
    with patch("socket.getaddrinfo", side_effect=socket.gaierror(-2, "Name or service not known")):
        assert failure(credentials=ada).startswith("name: ")
    assert failure(credentials=ada).startswith("port: ")
    with closing(Embedded()) as plain:
        assert failure(f"127.0.0.1:{plain.port}", credentials=ada).startswith("tls: ")
    embedded.broker(project.exported)
    np.savez(tmp_path / "wrong.npz", x=np.zeros((5, 7)), y=np.zeros(5))
    run = command("doctor", "--credentials", ada, "--data", tmp_path / "wrong.npz")
    assert (run.returncode, run.stdout.count("ok  "), run.stderr.startswith("error: job: ")) == (2, 9, True)
    assert "huge" in failure(credentials=ada, tier="huge")
    pump = embedded.enroll("pump", "plain")
    url = f"mqtt://pump:{pump.password}@127.0.0.1:{pump.port}"
    assert failure(url, "pump", site="barn").startswith("access: ")
    embedded.site.revoke(["ada"])
    assert failure(credentials=ada).startswith("sign-in: ")


@pytest.mark.parametrize(("bound", "year", "words"), [("START", 2090, "not valid yet"), ("END", 2001, "has expired")])
def test_a_clock_that_disagrees_with_a_certificate_is_named(tmp_path, bound, year, words):
    with patch(f"tierfed.site.authority.{bound}", datetime(year, 1, 1, tzinfo=UTC)):
        guarded = Guarded(tmp_path)
    with guarded:
        guarded.serve()
        said = failure(credentials=guarded.enroll("ada").credentials.path)
    assert said.startswith("clock: ") and words in said and f"clock says {datetime.now(UTC).year}" in said


def test_another_servers_silences_are_told_apart(project, tmp_path):
    (tmp_path / "acl").write_text("topic readwrite tierfed/#\ntopic readwrite barn/#\ntopic read shed/#\n")
    with (
        closing(Mosquitto(tmp_path, "allow_anonymous true", f"acl_file {tmp_path / 'acl'}")) as server,
        Site(project, tmp_path) as site,
    ):
        site.broker(server.url, 2)
        wait_for(lambda: list(doctor(server.url, "ada", wait=1))[-1].ok)
        said = failure(server.url, "ada", site="barn")
        assert said.startswith("gateway: ") and "--site barn" in said
        assert failure(server.url, "ada", site="shed").startswith("access: ")
        assert failure(f"127.0.0.1:{free_port()}", "ada").startswith("port: ")
        server._lines += ("max_packet_size 8000",)
        server.restart()
        said = wait_for(lambda: (found := failure(server.url, "ada")).startswith("packets: ") and found, 30)
        assert "16,384 bytes are lost, though 4,096 pass" in said
