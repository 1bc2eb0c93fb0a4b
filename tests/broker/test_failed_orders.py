"""An order that fails leaves the run as it is on disk."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sockets import wait_for
from tierfed.errors import RunError, UsageError
from tierfed_broker import Broker
from tierfed_broker.gateway import run_folder
from tierfed_broker.orders import Exclude, Pause, Switch
from tierfed_broker.state.database import read_state
from tierfed_broker.state.privacy_ledger_file import LedgerFile


@pytest.fixture
def running(toy, tmp_path):
    toy.bundle().save(tmp_path / "bundle")
    with Broker(tmp_path / "bundle", tmp_path / "state", listen="127.0.0.1:0") as broker, ThreadPoolExecutor(1) as pool:
        run = pool.submit(broker.run)
        wait_for(lambda: broker.gateway.handled_at)
        yield broker, run
        broker.stop()


def disk_is_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("order", "owner", "write"),
    [(Pause(), LedgerFile, "write"), (Switch(settings=("train.lr=0.001",)), run_folder, "stage_bundle")],
)
def test_an_order_that_cannot_be_saved_stops_the_gateway_and_never_takes_effect(
    running, tmp_path, monkeypatch, order, owner, write
):
    broker, run = running
    monkeypatch.setattr(owner, write, disk_is_full)
    with pytest.raises(RunError, match="No space left"):
        broker.handle.order(order)
    monkeypatch.undo()
    with pytest.raises(RunError, match="No space left"):
        run.result(30)
    with pytest.raises(RunError, match="did not carry out"):
        broker.handle.order(Pause())
    saved = read_state(tmp_path / "state").record
    assert not saved.paused and not saved.switched


def test_a_refused_order_leaves_the_gateway_running(running, tmp_path):
    broker, run = running
    with pytest.raises(UsageError, match="knows no device"):
        broker.handle.order(Exclude("nobody"))
    assert broker.handle.order(Pause()) == "Paused"
    assert read_state(tmp_path / "state").record.paused and not run.done()
