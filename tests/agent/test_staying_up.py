"""An agent outlasts a gateway that is not there yet, a bundle that its data does not fit, and a bad row."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from support.projects import fleet
from support.sockets import Embedded, Site, wait_for
from support.virtual import Rig
from tierfed import UsageError
from tierfed.link.client import Link
from tierfed.protocol.events import Tick
from tierfed_agent import Device, Predictor, SampleStore
from tierfed_agent.data.local import LocalData
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import AgentState
from tierfed_broker import Broker
from tierfed_broker.orders import Rollback, Switch

QUICK = ("round.report_every=0.2", "round.devices=1", "slicing.finish=0", "rounds=2")


def start(site, service):
    """Run a broker or a device until the test ends, and not only until the job does."""
    running = site.enter_context(ThreadPoolExecutor(1)).submit(service.run)
    site.callback(service.stop)
    return running


def test_an_agent_that_starts_before_its_server_says_so_once_and_joins(toy, tmp_path, caplog, monkeypatch):
    attempts = []
    note_failure = Link._on_connect_fail
    monkeypatch.setattr(Link, "_on_connect_fail", lambda *given: attempts.append(note_failure(*given)))
    with closing(Embedded()) as server, Site(toy, tmp_path) as site:
        server.close()
        site.device(server.url, 0)
        stopped = site.device(server.url, 1)
        wait_for(lambda: len(attempts) >= 2)
        stopped.stop()
        assert stopped.running.result(30) is None
        server.start()
        assert site.broker(server.url, 1, *QUICK).result(60).devices["d0"].updates == 2
    assert caplog.text.count(f"cannot reach an MQTT server at {server.url}") == 2


def test_a_gateway_that_resumes_waits_for_its_server(toy, tmp_path, caplog):
    with closing(Embedded()) as server, ThreadPoolExecutor(1) as threads:
        Broker(toy.exported, tmp_path, mqtt=server.url).close()
        server.close()
        resuming = threads.submit(Broker, None, tmp_path, mqtt=server.url)
        wait_for(lambda: "cannot reach" in caplog.text)
        server.start()
        with resuming.result(60) as broker:
            assert broker.gateway.status.name == "toy"


def test_a_bundle_that_the_data_does_not_fit_costs_a_device_nothing(toy, project, tmp_path, caplog):
    project.bundle(*QUICK).save(tmp_path / "wrong")
    toy.bundle(*QUICK).save(tmp_path / "right")
    with Site(toy, tmp_path) as site:
        broker = site.enter_context(Broker(tmp_path / "right", site.state, listen="127.0.0.1:0"))
        start(site, broker)
        url = broker.endpoints["mqtt"]
        running = start(site, Device(url, "d0", tmp_path / "d0", toy.shard(tmp_path, 0, 400)))
        wait_for(lambda: (tmp_path / "d0/models/models.json").exists())
        held = {path.name: path.read_bytes() for path in (tmp_path / "d0/models").iterdir()}

        broker.handle.order(Switch(bundle=str(tmp_path / "wrong")))
        wait_for(lambda: "data-0.npz" in (broker.handle.status().devices["d0"].reason or ""))
        start(site, Device(url, "d1", tmp_path / "d1", project.shard(tmp_path, 1, 400)))
        wait_for(lambda: broker.handle.status().devices.get("d1") and broker.handle.status().devices["d1"].model, 30)
        assert {path.name: path.read_bytes() for path in (tmp_path / "d0/models").iterdir()} == held

        broker.handle.order(Switch(bundle=str(tmp_path / "right"), settings=["rounds=4"]))
        wait_for(lambda: broker.handle.status().devices["d0"].updates == 4)
        assert Predictor(tmp_path / "d0").model.round >= 2
        assert not running.done()
    assert caplog.text.count("d0 cannot train") == 1


def test_a_rollback_after_a_bad_row_is_outlasted_and_the_mended_data_is_noticed(toy, tmp_path):
    rig = Rig(toy, tmp_path, fleet("board='pi4'"), "forever=true", "round.devices=1", patience=np.inf)
    device = rig.devices["pi4-0"]
    faults = []

    def data(schema):
        if faults:
            raise UsageError(faults[0])
        return device.data

    device.worker = replace(device.worker, data=data)
    device.reboot()
    rig.run_until(lambda: len(rig.status.versions) == 2)
    faults.append("log.csv, line 7: 'oops' is not a number")
    rig.order(Rollback(rig.status.versions[0].round))
    rig._feed_gateway(Tick())
    status = rig.record
    rig.run_until(lambda: status.devices["pi4-0"].reason == faults[0])
    rounds = status.rounds
    faults.clear()
    rig.run_until(lambda: status.rounds > rounds)
    assert status.devices["pi4-0"].report.problem is None


def test_the_earlier_run_comes_back_whole_after_two_wrong_switches_and_a_restart(tmp_path):
    owed = Residual.of(np.array([1]), np.float32([2]))
    own = Residual.of(np.array([3]), np.float32([4]))
    with closing(AgentStore(tmp_path)) as store:
        store.save(AgentState("right", owed, last="1.9", own=own).in_run("wrong").in_run("worse"))
        away = store.load()
    assert (away.run, away.last, len(away.residual.values), len(away.own.values)) == ("worse", None, 0, 0)
    back = away.in_run("right")
    assert (back.last, back.residual.values.tolist(), back.own.values.tolist()) == ("1.9", [2], [4])
    assert back.earlier is None
    rolled_back = away.in_run("right.era")
    assert (rolled_back.residual.values.tolist(), rolled_back.own.values.tolist()) == ([], [4])


def test_recording_goes_on_under_a_bundle_that_the_samples_do_not_fit(toy, project, tmp_path):
    store = SampleStore(tmp_path)
    data = LocalData(None, store)
    data(toy.schema)
    store.record(toy.train.x[0], 1)
    with pytest.raises(UsageError, match="none of its 1 recorded samples fits"):
        data(project.schema)
    store.record(toy.train.x[1], 2)
    with pytest.raises(UsageError, match="shape"):
        store.record([1, 2, 3], 1)
    assert data(toy.schema).y.tolist() == [1, 2]
    with pytest.raises(UsageError, match="shape"):
        store.record(project.train.x[0], 1)
