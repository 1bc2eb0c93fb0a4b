import json
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from support.sockets import free_port, tierfed, wait_for
from tierfed_broker import read_status

ROOT = Path(__file__).parents[2]


def test_a_new_users_first_minutes(tmp_path):
    assert tierfed("init", cwd=tmp_path).returncode == 0
    run = tierfed("emulate", "job.toml", "--out", "run", "--json", "--set", "rounds=3", cwd=tmp_path)
    found = json.loads(run.stdout)
    assert found == json.loads(tierfed("status", "run", "--json", cwd=tmp_path).stdout)
    assert {"rounds", "accuracy", "bytes_up", "bytes_down", "seconds", "joules"} < set(found)
    assert {"tier", "updates", "battery_min", "reason"} < set(found["devices"]["pi4-0"])
    assert {"round", "seconds", "bytes_up", "joules", "accuracy", "devices"} < set(found["history"][2])
    assert "round 3/3" in run.stderr
    assert "battery at 15%, and the reserve is 20%" in tierfed("status", "run", cwd=tmp_path).stdout


def test_help_loads_no_runtime():
    script = "import sys; from tierfed.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    run = tierfed("--help", command=(sys.executable, "-c", script))
    assert "emulate" in run.stdout
    assert not {"numpy", "pydantic", "torch", "onnxruntime"} & set(run.stderr.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("init {project}", "job.toml already exists"),
        ("emulate {job} --out r --set round.devises=3", "'round.devises'; did you mean 'devices'?"),
        ("emulate {job} --out r --set fleet.0.board=pi-4", "did you mean 'pi4'?"),
        ("emulate {job} --out r --set data.train=gone.npz", "gone.npz, which does not exist"),
        ("emulate {job} --out r --set model.input=[3,32]", "train.npz"),
        ("emulate {job} --out {job}", "job.toml"),
        ("doctor --id a --mqtt mqtt://127.0.0.1:{closed}", "cannot reach an MQTT server at mqtt://127.0.0.1:"),
        ("agent --id a --state s --mqtt mqtt://127.0.0.1:{closed} --require masks", "'masks' is no protection"),
        ("agent --id a/# --state s --mqtt mqtt://127.0.0.1:{closed}", "cannot be part of a topic"),
        ("agent --id a --state s --mqtt mqtt://127.0.0.1:{closed} --provider Nope", "has no provider 'Nope'"),
        ("broker {bundle} --state s --mqtt mqtt://127.0.0.1:{closed}", "cannot reach"),
        ("broker {bundle} --state s --listen 127.0.0.1:{taken}", "already in use"),
        ("broker {bundle} --state s --listen 0.0.0.0:0", "--insecure"),
        ("broker {bundle} --state s --listen 127.0.0.1:0 --set model.classes=9", "export it again"),
        ("broker {job} --state s --listen 127.0.0.1:0", "is not a bundle"),
        ("status nowhere", "holds no run"),
    ],
)
def test_a_mistake_gets_one_message(project, tmp_path, command, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        places = {"project": project.folder, "job": project.job_file, "bundle": project.folder / "bundle"}
        places |= {"closed": free_port(), "taken": taken.getsockname()[1]}
        run = tierfed(*(word.format(**places) for word in command.split()), cwd=tmp_path)
    assert run.returncode == 2, run.stderr
    assert message in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


def test_a_fleet_that_cannot_train_ends_with_the_reason(project, tmp_path):
    run = tierfed(
        "emulate", project.job_file, "--out", tmp_path, "--json", "--set", "fleet=[{board='pi4',battery=0.1}]"
    )
    assert (run.returncode, json.loads(run.stdout)["rounds"]) == (1, 0)
    assert "battery at 10%" in run.stderr.splitlines()[-1]


def test_a_real_gateway_shows_who_waits_and_why(site, project):
    options = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--test", project.folder / "test.npz")
    settings = ("--set=rounds=2", "--set=round.devices=1", "--set=round.report_every=0.2")
    broker, endpoints = site.broker_process(*options, *settings)
    np.savez(site.folder / "[bold]wrong.npz", x=np.zeros((5, 7)), y=np.zeros(5))
    misfit = site.agent_process(endpoints["mqtt"], 1, data=site.folder / "[bold]wrong.npz")
    wait_for(lambda: (device := read_status(site.state).devices.get("d1")) and device.error)
    (site.folder / "battery").write_text("10\n")
    agent = site.agent_process(endpoints["mqtt"], 0, "--battery-file", site.folder / "battery", "--threads", 2)
    wait_for(lambda: (device := read_status(site.state).devices.get("d0")) and device.reason)
    with build_opener(ProxyHandler({})).open(endpoints["http"] + "/api/status") as reply:
        assert json.load(reply)["devices"]["d0"]["reason"] == "battery at 10%, and the reserve is 20%"
    assert "[bold]wrong.npz" in tierfed("status", site.state).stdout
    (site.folder / "battery").write_text("90\n")
    assert (broker.wait(60), agent.wait(60), misfit.wait(60)) == (0, 0, 0)
    status = read_status(site.state)
    report = status.devices["d0"].report
    assert (status.devices["d0"].updates, status.devices["d0"].battery_min, status.joules) == (2, 0.1, None)
    assert None not in (*status.accuracy.values(), report.speed, report.link, report.memory, report.load)


def test_the_demo_trains_three_tiers_over_mqtt(tmp_path):
    for name in ("job.toml", "model.py", "prepare.py"):
        (tmp_path / name).write_bytes((ROOT / "examples/digits" / name).read_bytes())
    subprocess.run([sys.executable, tmp_path / "prepare.py"], check=True)
    found = json.loads(tierfed("emulate", "job.toml", "--out=run", "--transport=mqtt", "--json", cwd=tmp_path).stdout)
    assert {device["tier"] for device in found["devices"].values() if device["updates"]} == set(found["accuracy"])
    assert min(found["accuracy"].values()) > 0.85
