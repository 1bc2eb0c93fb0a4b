"""The core is one plain round, to which a stage or a method can be added from outside."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

import tierfed_broker
from support.projects import fleet
from support.virtual import Rig
from tierfed.errors import ProtocolError
from tierfed_agent.task_table import TASK_KINDS
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import TaskKind
from tierfed_broker import control, read_status
from tierfed_broker.coordinator.machine import Coordinator
from tierfed_broker.orders import Backup, Exclude, Rollback, Switch
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.rounds.uploads import UploadReader
from tierfed_broker.stages import plan

THREE = fleet("board='pi4',count=3")
METHOD_KEYS = r"job\.(privacy|personal|is_personal|groups|group_of|split|sites)\b|server\.mode|record\.parent"


class TotalReader(UploadReader):
    def sizes(self, task):
        return {"total": 4}

    def read(self, task, sections):
        if len(sections.get("total", b"")) != 4:
            raise ProtocolError("the upload has no total")
        decoded = super().read(task, sections)
        decoded.extras["total"] = int.from_bytes(sections["total"], "little")
        return decoded


def test_a_new_kind_of_stage_needs_only_its_two_halves_and_a_line_to_register_each(toy, tmp_path, monkeypatch):
    totals = {}

    @dataclass(frozen=True, eq=False, kw_only=True)
    class Total(Stage):
        task_kind = "total"
        reader = TotalReader

        def commit(self, round, registry):
            totals[self.tier.name] = sum(upload.extras["total"] for upload in round.sums.uploads.values())

    def total(context, procedure):
        return Outcome({"total": struct.pack("<I", len(context.rows))})

    monkeypatch.setattr(plan, "CLOSING_STAGES", [*plan.CLOSING_STAGES, Total])
    monkeypatch.setitem(TASK_KINDS, "total", TaskKind(run=total))
    status = Rig(toy, tmp_path, THREE).finish()
    assert (status.phase, status.refused) == ("done", 0)
    assert totals == {"large": len(toy.train), "small": len(toy.train)}


@pytest.mark.parametrize("folder", ["coordinator", "stages", "rounds", "selection"])
def test_the_core_reads_no_methods_job_keys(folder):
    files = list(Path(tierfed_broker.__file__).with_name(folder).rglob("*.py"))
    assert files and [file.name for file in files if re.search(METHOD_KEYS, file.read_text())] == []


def test_an_order_to_a_stopped_gateway_builds_no_coordinator(toy, tmp_path, monkeypatch):
    state = tmp_path / "state"
    rig = Rig(toy, state, THREE, "forever=true", "rounds=2")
    rig.run_until(lambda: len(rig.status.versions) == 2)
    rig.gateway.close()
    monkeypatch.delattr(Coordinator, "__init__")
    for order in (Exclude("pi4-0"), Backup(str(tmp_path / "backup")), Rollback(), Switch(settings=("rounds=3",))):
        control(state, order)
    status = read_status(state)
    assert (status.devices["pi4-0"].excluded, status.tiers["large"].promoted, status.rounds_planned) == (True, 2, 6)


def test_the_public_status_has_none_of_the_gateways_bookkeeping(toy, tmp_path):
    status = msgspec.to_builtins(Rig(toy, tmp_path, THREE).finish())
    assert status["rounds"] == 3 and not status.keys() & {"starts", "launched", "closing", "lengths", "surveys"}
    assert not status["devices"]["pi4-0"].keys() & {"last_used", "waited", "bytes_that_day", "doubt"}
