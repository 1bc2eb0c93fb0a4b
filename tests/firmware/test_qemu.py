"""Firmware images and the hosted client beside agents, over a real MQTT server."""

import json
import runpy
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from support.projects import fleet
from support.sockets import Mosquitto, Site, tierfed
from support.virtual import Rig, run
from tierfed.errors import UsageError
from tierfed_broker import read_status
from tierfed_emulator import emulate
from tierfed_emulator.emulation import join
from tierfed_flash import building

BEARINGS = Path(__file__).parents[2] / "examples/bearings"


def test_the_core_takes_at_most_32_kb_of_flash_and_its_passes_4_more():
    core_size = runpy.run_path(Path(__file__).parents[2] / "benchmarks/firmware_sizes.py")["core_size"]
    bare = core_size("stm32f4", parts=())
    assert 20_000 < bare <= 32 * 1024
    assert bare < core_size("stm32f4", parts=["TF_PASSES"]) <= bare + 4 * 1024


def test_the_manuals_application_compiles(tmp_path):
    manual = (BEARINGS.parents[1] / "docs/microcontrollers.md").read_text()
    (tmp_path / "main.c").write_text(manual.split("```c\n")[1].split("```")[0])
    command = ["cc", *building.STRICT, f"-I{building.CORE}", "-fsyntax-only", tmp_path / "main.c"]
    assert subprocess.run(command).returncode == 0


def test_both_chips_and_the_hosted_client_train_beside_an_agent(project, tmp_path):
    clients = ("stm32f4", "qemu"), ("nrf51", "qemu"), ("esp32", "native"), ("pi4", "agent")
    entries = fleet(*(f"board='{board}',client='{client}'" for board, client in clients))
    data = f"data.train='{project.shard(tmp_path, 0, samples=200)}'"
    keys = (entries, data, "rounds=2", "train.steps=2", "train.norm_samples=8", "slicing.finish=0")
    with closing(Mosquitto(tmp_path)) as server, Site(project, tmp_path) as site:
        running = site.broker(server.url, 4, *keys)
        join(project.bundle(*keys).job, server.url)
        running.result(60)
    status = read_status(site.state)
    assert [entry.devices for entry in status.history] == [sorted(f"{board}-0" for board, _ in clients)] * 2
    assert (status.refused, [device.error for device in status.devices.values()]) == (0, [None] * 4)


@pytest.mark.data
def test_the_bearings_example_trains_firmware_and_agents_in_the_same_rounds(real_data, tmp_path):
    data = [f"--set=data.{part}='{real_data}/bearings/{part}.npz'" for part in ("train", "test")]
    done = tierfed("emulate", BEARINGS / "job.toml", "--out", tmp_path, "--json", "--set=rounds=6", *data)
    status = json.loads(done.stdout)
    assert all({name.split("-")[0] for name in entry["devices"]} == {"pi4", "stm32f4"} for entry in status["history"])
    assert status["devices"]["stm32f4-0"]["model"] == "small"
    assert min(status["accuracy"].values()) > 0.5


@pytest.mark.data
def test_firmware_helps_to_train_a_model_ten_times_its_ram(real_data, tmp_path):
    data = [f"--set=data.{part}='{real_data}/bearings/{part}.npz'" for part in ("train", "test")]
    quick = ("--set=rounds=1", "--set=train.steps=3", "--set=train.norm_samples=16", "--set=fleet.1.count=1")
    status = json.loads(tierfed("emulate", BEARINGS / "split.toml", "--out", tmp_path, "--json", *quick, *data).stdout)
    board = status["devices"]["stm32f4-0"]
    assert (board["split"], board["updates"], status["refused"]) == (True, 1, 0)
    assert 4 * status["tiers"]["whole"]["parameters"] > 10 * 128 * 1024


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("board='esp32',client='qemu'", "QEMU runs the boards"),
        ("board='stm32f4',client='qemu',battery=0.5", "has no battery"),
        ("board='stm32f4',client='qemu'", "runs in real time"),
    ],
)
def test_what_qemu_cannot_do_is_refused(project, tmp_path, entry, message):
    with pytest.raises(UsageError, match=message):
        run(project, tmp_path, fleet(entry), transport="virtual")


def test_a_model_with_no_table_is_named_by_the_emulator_and_the_gateway(project, tmp_path, monkeypatch):
    tiers = tuple(structs.replace(tier, table=None) for tier in project.model.tiers)
    model = structs.replace(project.model, tiers=tiers, no_table="layer 'x' uses gelu")
    card = structs.replace(project.exported.card, models={"main": model})
    monkeypatch.setattr(project, "exported", replace(project.exported, card=card))
    entry = fleet("board='esp32',client='native'")
    message = "the C client cannot run this model: layer 'x' uses gelu"
    with pytest.raises(UsageError, match=message):
        emulate(project.bundle(entry).job, tmp_path, bundle=project.bundle(entry))
    assert message in Rig(project, tmp_path, entry, patience=5).finish().note
