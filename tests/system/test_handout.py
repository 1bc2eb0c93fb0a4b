"""Finished and published models reach the devices."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from support.projects import fleet
from support.sockets import TIERFED, Site, wait_for
from support.virtual import Rig
from tierfed import UsageError
from tierfed.catalog import Catalog, Offered
from tierfed.digests import digest
from tierfed.util.onnx_session import Session
from tierfed_agent import Predictor
from tierfed_agent.storage.database import AgentStore
from tierfed_broker import publish, read_status

QUICK = ("rounds=1", "train={steps=25,lr=0.2}")


def release_with(state, out, change):
    """A release whose ONNX files have been changed."""
    shutil.copytree(state / "models", out)
    catalog = Catalog.load(out)
    files = []
    for file in catalog.files:
        model = onnx.load(out / file.file)
        change(model)
        (out / file.file).write_bytes(contents := model.SerializeToString())
        files.append(replace(file, digest=digest(contents), size=len(contents)))
    replace(catalog, files=tuple(files)).save(out)
    return out


def sign(model):
    model.doc_string = "published"


def test_a_device_predicts_with_its_finished_model_and_then_with_a_published_one(project, tmp_path):
    with Site(project, tmp_path) as site:
        settings = [f"--set={setting}" for setting in (*QUICK, "round.report_every=0.3")]
        options = ("--state", site.state, "--listen", "127.0.0.1:0", "--wait-for", 2)
        site.process("broker", project.folder / "bundle", *options, *settings)
        wait_for((site.state / "endpoints.json").exists)
        url = json.loads((site.state / "endpoints.json").read_text())["mqtt"]
        leaving = site.agent_process(url, 0, "--tier", "large")
        data = project.shard(tmp_path, 1)
        site.process("agent", "--mqtt", url, "--id", "d1", "--data", data, "--state", "d1", "--tier", "small")
        assert leaving.wait(60) == 0
        assert Predictor(tmp_path / "d0").model.tier == "large"
        predictor = Predictor(tmp_path / "d1")
        wait_for(lambda: predictor.model)
        (logits,) = Session((site.state / "models/small.onnx").read_bytes()).run({"x": project.test.x[:20]})
        assert [prediction.label for prediction in predictor.predict(project.test.x[:20])] == logits.argmax(1).tolist()

        release = release_with(site.state, tmp_path / "release", sign)
        done = subprocess.run([*TIERFED, "publish", release, "--state", site.state], capture_output=True, text=True)
        assert "Published small as onnx" in done.stdout, done.stderr
        wait_for(lambda: predictor.model.digest == digest((release / "small.onnx").read_bytes()))
        wait_for(lambda: len(list((tmp_path / "d1/models").glob("*.onnx"))) == 1)


def test_each_device_gets_its_own_tier_over_a_lossy_link_unless_its_battery_is_low(project, tmp_path):
    boards = fleet("board='pi4'", "board='pi4',tier='small'", "board='pi4',battery=0.1")
    # With no test data, the tiers are scored on different samples, so none is handed out in another's place.
    rig = Rig(project, tmp_path, boards, *QUICK, "round.report_every=1", chunk=1024, test=False)
    rng = np.random.default_rng(0)
    rig.copies = lambda packet, up: [packet] * (rng.choice(3, p=[0.15, 0.7, 0.15]) if packet.kind == "chunk" else 1)
    status = rig.finish()
    assert [device.model for _, device in sorted(status.devices.items())] == ["large", "small", None]
    offered = [
        Offered.decode(rig.gateway.coordinator.messaging.distributor.blobs[offer.catalog])
        for offer in rig.messages("offer")
    ]
    rests = {catalog.parts[file.digest].rest.digest: file.tier for catalog in offered for file in catalog.files}
    pulled = [{rests.get(pull.blob) for pull in rig.messages("pull", name)} - {None} for name in rig.devices]
    assert pulled == [{"large"}, {"small"}, set()]


@pytest.fixture
def finished(project, tmp_path):
    Rig(project, tmp_path / "state", fleet("board='pi4'"), *QUICK).finish()
    return tmp_path / "state"


def test_a_device_declines_a_model_that_is_more_than_arithmetic(project, finished, tmp_path):
    def customise(model):
        model.graph.node[0].domain = "com.example"

    publish(release_with(finished, tmp_path / "release", customise), finished)
    rig = Rig(project, finished, fleet("board='pi4'"), *QUICK)
    while not rig.status.devices["pi4-0"].error:
        rig.step()
    rig.gateway.close()
    assert "declined its model: the graph has a custom operator" in rig.status.devices["pi4-0"].error


def test_publishing_the_wrong_thing_names_the_cause_and_keeps_what_was_there(finished, tmp_path):
    release = release_with(finished, tmp_path / "release", sign)
    before = publish(release, finished)
    for cause, arguments in {
        "is not a release": (tmp_path, finished),
        "holds no run": (release, tmp_path),
        "no file in the format tflite": (release, finished, ["tflite"]),
        "did you mean 'tflite'": (release, finished, ["tflit"]),
    }.items():
        with pytest.raises(UsageError, match=cause):
            publish(*arguments)
    (release / "small.onnx").write_bytes(b"damaged")
    with pytest.raises(UsageError, match="checksum"):
        publish(release, finished)
    replace(Catalog.load(release), run="other").save(release)
    with pytest.raises(UsageError, match="another run"):
        publish(release, finished)
    assert Catalog.load(finished / "published") == before
    assert read_status(finished).phase == "done"


def test_a_damaged_model_on_a_device_is_fetched_again(finished, tmp_path):
    shutil.copytree(finished / "models", tmp_path / "device/models")
    store = AgentStore(tmp_path / "device")
    assert len(store.models_held()) == 3
    (tmp_path / "device/models/small.onnx").write_bytes(b"damaged")
    assert store.models_held() == []
    store.close()
