"""A user's own scheduling policy."""

import re
from contextlib import closing
from math import inf

import pytest

from support import virtual
from support.projects import fleet
from tierfed import UsageError
from tierfed.boards import BOARDS
from tierfed.cli import main
from tierfed_broker import Broker, Options, control, read_status
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.orders import Pause, Switch
from tierfed_broker.selection.policies.custom_loader import load_policy
from tierfed_emulator.fleet import build_fleet
from tierfed_emulator.transports.virtual import VirtualNetwork

FLEET = fleet("board='pi4',count=3,tier='large'", "board='pi-zero2',count=3,tier='small',battery=0.7")


def write(folder, *lines):
    """The settings of a job with that policy, whose body starts on line 2."""
    (folder / "policy.py").write_text("def rank(pool):\n" + "".join(f"    {line}\n" for line in lines))
    return f"round.selection={folder / 'policy.py'}:rank", "round.devices=2", FLEET


def cohorts(status):
    return [sorted(entry.devices) for entry in status.history]


def test_the_top_of_the_ranking_trains_and_those_left_out_never_do(toy, tmp_path):
    body = "return sorted((d for d in pool.devices if d.id != 'pi4-0'), key=lambda d: (d.last_chosen, d.id))"
    status = virtual.run(toy, tmp_path / "run", *write(tmp_path, body))
    assert cohorts(status) == [["pi-zero2-0", "pi-zero2-1"], ["pi-zero2-2", "pi4-1"], ["pi-zero2-0", "pi4-2"]]
    assert (status.devices["pi4-0"].updates, status.devices["pi4-0"].reason) == (0, "left out by policy.py:rank")


def test_what_a_policy_is_told(toy, tmp_path, monkeypatch, capsys):
    (tmp_path / "spying.py").write_text(
        "POOLS = []\ndef rank(pool):\n print(1); POOLS.append(pool); return pool.devices"
    )
    monkeypatch.syspath_prepend(tmp_path)
    virtual.run(toy, tmp_path / "run", "round.selection=spying:rank", "round.devices=2", FLEET)
    first, second, *_ = __import__("spying").POOLS
    assert (first.round, second.round, first.places, first.hour) == (1, 2, 2, pytest.approx(9, abs=0.1))
    sensor = second.devices[0]
    kiosk = second.devices[-1]
    assert (sensor.id, sensor.tier, sensor.samples, sensor.chosen, sensor.last_chosen) == (
        "pi-zero2-0",
        "small",
        120,
        1,
        1,
    )
    assert (sensor.battery, sensor.free_energy) == (pytest.approx(0.7, abs=0.01), 0)
    assert min(sensor.loss, sensor.seconds, sensor.joules) > 0
    assert (kiosk.battery, kiosk.free_energy, kiosk.loss, kiosk.chosen) == (None, 1, None, 0)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("mode", ["sync", "buffered"])
def test_a_policy_that_declines_by_chance_is_asked_again_and_repeats(toy, tmp_path, mode):
    settings = *write(tmp_path, "return (d for d in pool.devices if pool.rng.random() < 0.1)"), f"server.mode={mode}"
    first, other = (virtual.run(toy, tmp_path / name, *settings) for name in "ab")
    assert (first.phase, first.rounds, cohorts(first)) == ("done", 3, cohorts(other))


def test_a_policy_that_wants_nobody_ends_an_emulation_with_that_reason(toy, tmp_path):
    status = virtual.run(toy, tmp_path / "run", *write(tmp_path, "return []"), "emulation.patience=0.1")
    assert status.phase == "failed" and "left out by policy.py:rank (6)" in status.note


@pytest.mark.parametrize(
    ("body", "line", "complaint"),
    [
        ("return sorted(pool.devices, key=lambda d: d.loss)", 2, "raised TypeError ('<' not supported"),
        ("yield 1 / 0", 2, "raised ZeroDivisionError (division by zero) in round 1"),
        ("raise SystemExit", 2, "raised SystemExit"),
        ("pool.devices[0].samples = 1", 2, "raised FrozenInstanceError"),
        ("pass", 1, "returned None; return a list"),
        ("return set(pool.devices)", 1, "returned {"),
        ("return [d.id for d in pool.devices]", 1, "ranked 'pi-zero2-0', which is not one of pool.devices"),
        ("return [__import__('dataclasses').replace(pool.devices[0], id='x')]", 1, "ranked the device 'x'"),
        ("return __import__('itertools').cycle(pool.devices)", 1, "ranked pi-zero2-0 twice"),
    ],
)
def test_a_faulty_policy_is_named_with_its_line(toy, tmp_path, body, line, complaint):
    message = f"{tmp_path / 'policy.py'}, line {line}: the policy policy.py:rank {complaint}"
    with pytest.raises(UsageError, match=re.escape(message)):
        virtual.run(toy, tmp_path / "run", *write(tmp_path, body))


def test_an_emulation_resumes_once_its_policy_is_mended(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("tierfed_emulator.runs.checkpoint.SAVE_EVERY", 0)
    settings = write(tmp_path, "assert pool.round < 3", "return pool.devices")
    with pytest.raises(UsageError, match="in round 3"):
        virtual.run(toy, tmp_path / "run", *settings)
    assert read_status(tmp_path / "run").rounds == 2
    write(tmp_path, "return pool.devices[::-1]")
    status = virtual.run(toy, tmp_path / "run", *settings)
    assert cohorts(status) == [["pi-zero2-0", "pi-zero2-1"]] * 2 + [["pi4-1", "pi4-2"]]


@pytest.mark.parametrize("mode", ["sync", "buffered"])
def test_a_real_gateway_shows_the_fault_and_tries_again(toy, tmp_path, caplog, mode):
    body = "assert pool.round < 2 or pool.hour > 0.05, 'too early'", "return pool.devices"
    bundle = toy.bundle(*write(tmp_path, *body), f"server.mode={mode}")
    options = Options(policy=load_policy(bundle.job.round.selection), timeout=inf, clock=float)
    with closing(Gateway(bundle, tmp_path / "run", options)) as gateway:
        network = VirtualNetwork(gateway, build_fleet(bundle.job, toy.train, BOARDS), ())
        while "too early" not in (gateway.status.note or ""):
            network.step()
        assert (gateway.status.phase, gateway.status.rounds) == ("waiting", 1)
        network.run()
    assert (gateway.status.phase, gateway.status.rounds, gateway.status.rounds_failed) == ("done", 3, 0)
    assert gateway.status.seconds > 180 and "policy.py, line 2" in caplog.text


@pytest.mark.parametrize(
    ("source", "named", "complaint"),
    [
        ("", "missing.py:rank", "there is no file missing.py"),
        ("", "policy.py", "names no function"),
        ("", "no_such_package.module:rank", "ModuleNotFoundError"),
        ("\ndef rank(:", "policy.py:rank", "policy.py, line 2: cannot load the policy policy.py:rank: SyntaxError"),
        ("\n\nimport nothing_such", "policy.py:rank", "policy.py, line 3: cannot load"),
        ("def rank(pool): ...", "policy.py:ranks", "did you mean 'rank'"),
        ("rank = 3", "policy.py:rank", "define rank(pool)"),
        ("def rank(devices, places): ...", "policy.py:rank", "line 1: a policy takes one argument"),
    ],
)
def test_a_policy_that_cannot_be_loaded_stops_the_broker(toy, tmp_path, monkeypatch, capsys, source, named, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.py").write_text(source)
    arguments = ["broker", str(toy.folder / "bundle"), "--state", "state", "--listen", "127.0.0.1:0"]
    monkeypatch.setattr("sys.argv", ["tierfed", *arguments, "--selection", named])
    with pytest.raises(SystemExit, match=r"^2$"):
        main()
    assert complaint in capsys.readouterr().err and not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("named", "complaint"), [("ort", "did you mean 'oort'"), ("policy.py", "policy.py:name"), ("a b:c", "your own")]
)
def test_a_job_refuses_what_is_no_selection(toy, named, complaint):
    with pytest.raises(UsageError, match=complaint):
        toy.bundle(f"round.selection={named}")


def test_no_bundle_or_order_makes_a_gateway_load_code(toy, tmp_path):
    own = write(tmp_path, "return pool.devices")[0]
    state = tmp_path / "state"
    trap = tmp_path / "trap"
    trap.mkdir()
    (trap / "policy.py").write_text(f"open({str(trap / 'ran')!r}, 'w')\ndef rank(pool): ...\ndef other(pool): ...")
    other = f"round.selection={trap / 'policy.py'}:other"
    toy.bundle(other).save(trap / "bundle")
    with pytest.raises(UsageError, match=r"start `tierfed broker` with --selection path/to/policy\.py:other"):
        Broker(trap / "bundle", state, listen="127.0.0.1:0")
    with Broker(toy.bundle(own), state, listen="127.0.0.1:0", selection=own.partition("=")[2]) as broker:
        for order in (Switch(settings=(other,)), Switch(str(trap / "bundle"))):
            with pytest.raises(UsageError, match=r"it was started with policy\.py:rank"):
                broker.handle.order(order)
        broker.handle.order(Switch(settings=("round.selection=random",)))
        broker.handle.order(Switch(settings=(f"round.selection={trap / 'policy.py'}:rank",)))  # The loaded one serves.
    assert control(state, Pause()) == "Paused"
    assert not (trap / "ran").exists()
