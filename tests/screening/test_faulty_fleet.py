"""Six devices under default settings, of which one has faulty data or is only different."""

import logging
from functools import cache

import numpy as np
import pytest

import tierfed
from support.projects import fleet
from support.toys import Toy, samples
from support.virtual import Rig
from tierfed.boards import BOARDS
from tierfed.data import Dataset, infer_schema
from tierfed.protocol import messages
from tierfed_broker.cli.status_table import print_status
from tierfed_broker.orders import Include
from tierfed_emulator import emulate
from tierfed_emulator.fleet import build_fleet

SIX = fleet("board='pi5',count=3,tier='large'", "board='pi4',count=3,tier='small'")
MASKED = ("privacy.secure_aggregation=true", fleet("board='pi5',count=6,tier='large'"), "round.devices=6")
NATIVE = (fleet("board='pi5',count=3,tier='large',client='native'", "board='pi4',count=3,tier='small'"),)
PATHS = {"plain": (), "masked": MASKED, "C client": NATIVE}


def put(value):
    def spoil(x, y):
        x[40, 1, 3] = value
        return x, y

    return spoil


FAULTS = {
    "a glitch": (put(65535), "channel 1 has readings as far out as 65535"),
    "a code": (put(-999), "channel 1 has readings as far out as -999"),
    "stuck": (lambda x, y: (np.stack([x[:, 0], 0 * x[:, 1] + 512], axis=1), y), "channel 1 is stuck at 512"),
    "other units": (lambda x, y: (x * np.float32([[1], [1000]]), y), "channel 1 reads about 1,000 times"),
    "swapped and outsized": (lambda x, y: (np.tile(x, (20, 1, 1)), np.tile(y ^ 1, 20)), "labels"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    toy = Toy(
        tmp_path_factory.mktemp("conv"),
        "model.build=model.py:conv",
        "rounds=8",
        "train.batch=32",
        "round.devices=4",
        SIX,
    )
    # With fewer samples, losing a sixth of them would itself cost two points.
    toy.train = Dataset(*samples(2400, 1))
    toy.test = Dataset(*samples(2000, 2))

    @cache
    def train(path, spoil=None, *settings):
        devices = build_fleet(toy.bundle(*PATHS[path], *settings).job, toy.train, BOARDS)
        if spoil:
            parts = [(device.data.x.copy(), device.data.y.copy()) for device in devices]
            parts[0] = spoil(*parts[0])
            owners = np.repeat(np.arange(6), [len(y) for _, y in parts])
            data = Dataset(*(np.concatenate(column) for column in zip(*parts, strict=True)), owners)
            devices = build_fleet(toy.bundle(*PATHS[path], *settings, "data.split=device").job, data, BOARDS)
        rig = Rig(toy, tmp_path_factory.mktemp("state"), *PATHS[path], *settings, devices=devices)
        rig.finish()
        return rig

    return train


def suspects(status):
    return {name: device.suspect for name, device in status.devices.items() if device.suspect}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("path", PATHS)
def test_one_faulty_device_is_named_and_does_not_spoil_the_model(trained, path, fault, caplog, capsys):
    spoil, cause = FAULTS[fault]
    clean = trained(path).status
    with caplog.at_level(logging.WARNING):
        rig = trained(path, spoil)
    assert not suspects(clean) and list(suspects(rig.status)) == ["pi5-0"]
    assert cause in rig.status.devices["pi5-0"].suspect
    for tier in ("large",) if path == "masked" else clean.tiers:
        assert rig.status.accuracy[tier] > clean.accuracy[tier] - 0.02, (rig.status.accuracy, clean.accuracy)
    print_status(rig.status, rig.gateway.folder)
    assert "pi5-0 is suspect: " in caplog.text and "pi5-0 is suspect: " in capsys.readouterr().out


def test_the_safeguards_leave_a_clean_run_as_it_is(trained):
    unguarded = trained("plain", None, "limits.screen=false", "limits.share=0").status
    assert trained("plain").status.accuracy == pytest.approx(unguarded.accuracy, abs=0.004)


def test_a_sound_device_with_far_more_samples_still_teaches_the_fleet(trained):
    def more(x, y):
        return samples(20 * len(x), 5)

    status = trained("plain", more).status
    unguarded = trained("plain", more, "limits.screen=false", "limits.share=0").status
    assert not suspects(status) and status.accuracy["large"] > unguarded.accuracy["large"] - 0.005


def test_a_masked_device_tells_the_gateway_nothing_about_its_inputs_or_classes(trained):
    rig = trained("masked", None, "data.holdout=0.3")
    tasks = rig.messages("task")
    assert not any(task.asks_for_survey for task in tasks) and all(task.masked for task in tasks if task.classes)
    assert any(task.classes for task in tasks) and rig.status.refused == 0


def test_an_agent_that_sends_no_survey_still_cannot_spoil_the_norm_statistics(trained, monkeypatch):
    clean = trained("plain").status
    decode = messages.Task.decode
    unscreened = classmethod(
        lambda _, payload: messages.msgspec.structs.replace(decode(payload), survey=False, guess=None)
    )
    monkeypatch.setattr(messages.Task, "decode", unscreened)
    status = trained("plain", put(65535)).status
    assert list(suspects(status)) == ["pi5-0"] and "activations" in status.devices["pi5-0"].suspect
    assert status.accuracy == pytest.approx(clean.accuracy, abs=0.02)


def test_a_device_returns_once_it_is_mended_or_an_order_says_that_it_is_only_different(toy, tmp_path):
    rig = Rig(toy, tmp_path, fleet("board='pi4',count=6"), "rounds=14")
    for name, channel in (("pi4-0", 0), ("pi4-1", 1)):
        rig.devices[name].data.x[:, channel] *= 1024
    rig.run_until(lambda: rig.status.rounds == 2)
    assert list(suspects(rig.status)) == ["pi4-0", "pi4-1"]
    faulty = rig.devices["pi4-0"].data
    object.__setattr__(
        rig.devices["pi4-0"].worker.data, "data", Dataset(faulty.x / np.float32([[1024], [1]]), faulty.y)
    )
    assert "counts in full" in rig.order(Include("pi4-1"))
    status = rig.finish()
    assert status.devices["pi4-0"].suspect is None
    assert [status.devices[name].updates for name in ("pi4-0", "pi4-1", "pi4-2")] == [4, 12, 14]


def write_job(folder, job, x, y, **more):
    np.savez(folder / "train.npz", x=x.astype(np.float32), y=y, device=np.arange(len(x)) % 6)
    for name, (x, y) in more.items():
        np.savez(folder / f"{name}.npz", x=x.astype(np.float32), y=y)
    (folder / "job.toml").write_text(job)
    return tierfed.load_job(folder / "job.toml")


def test_the_one_machine_that_has_the_fault_class_teaches_it_to_the_fleet(tmp_path):
    def machines(count, seed, faulty):
        x = np.random.default_rng(seed).normal(size=(count, 8))
        y = faulty(np.arange(count)).astype(int)
        return x + 25 * y[:, None], y

    job = """
    name = "rare"
    rounds = 10
    model = { build = "tierfed_export.zoo:mlp", input = [8], classes = 2 }
    tiers = { large = 1.0 }
    data = { train = "train.npz", test = "test.npz" }
    """
    train = machines(1200, 0, lambda row: row % 24 == 0)
    status = emulate(
        write_job(tmp_path, job, *train, test=machines(400, 1, lambda row: row % 10 == 0)), tmp_path / "run"
    )
    assert not suspects(status) and {device.updates for device in status.devices.values()} == {10}
    assert min(status.tiers["large"].score.recall) > 0.9


AUTOENCODER = """
name = "anomalies"
rounds = 10
model = { build = "tierfed_export.zoo:autoencoder", task = "autoencoder", input = [6], args = { code = 2 } }
tiers = { large = 1.0 }
data = { train = "train.npz" }
"""


def sensors(count=6000):
    rng = np.random.default_rng(0)
    return 20 + rng.normal(size=(count, 2)) @ rng.normal(size=(2, 6)) + 0.1 * rng.normal(size=(count, 6))


def test_one_devices_glitches_move_neither_the_scaling_nor_the_threshold(tmp_path):
    x = sensors()
    labels = np.zeros(len(x), int)
    clean = emulate(write_job(tmp_path, AUTOENCODER, x, labels), tmp_path / "clean", report=False)
    x[::30, 4] = 65535
    status = emulate(write_job(tmp_path, AUTOENCODER, x, labels), tmp_path / "faulty")
    assert 0.5 < status.tiers["large"].score.threshold / clean.tiers["large"].score.threshold < 2
    assert list(suspects(status)) == ["pi4-0"] and "200 of its 1,000 samples" in status.devices["pi4-0"].suspect
    assert "pi4-0 is suspect: channel 4" in (tmp_path / "faulty/report.html").read_text()


@pytest.mark.parametrize("spoil", [lambda x: 1000 * x, lambda x: x + 273, lambda x: 0 * x - 999])
def test_export_infers_its_scaling_from_the_sound_devices(tmp_path, spoil):
    x = sensors()
    x[::6, 2] = spoil(x[::6, 2])
    schema = infer_schema(write_job(tmp_path, AUTOENCODER, x, np.zeros(len(x), int)))
    sound = np.delete(x, np.s_[::6], axis=0)
    assert schema.mean == pytest.approx(sound.mean(axis=0), rel=1e-4)
    assert schema.std == pytest.approx(sound.std(axis=0), rel=1e-4)
