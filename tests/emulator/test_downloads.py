"""Weights on a grid, patches, the device's cache, and transfers that are cut off."""

from dataclasses import replace

import numpy as np
import pytest

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed.compression.quantization import quantize
from tierfed.digests import describe
from tierfed.protocol.messages import Chunk
from tierfed.protocol.transfer import serve
from tierfed.submodels import slices
from tierfed.util.onnx_session import Session
from tierfed_agent.storage.cache import MOST_PARTS, FolderCache, KeptDownload
from tierfed_agent.storage.state import Keep
from tierfed_agent.tasks.train import sgd
from tierfed_broker.aggregation.broadcast import BroadcastWeights, DeltaCache

TIERS = fleet(*(f"board='pi4',count=2,tier='{tier}'" for tier in ("large", "medium", "small")))
QUICK = ("rounds=6", "train.steps=3", "slicing.finish=0", "round.evaluate_every=6")
ONE = (fleet("board='pi4',link='lte-m'"), "round.devices=1", *QUICK, *TRAINED_ONLY)


def pulled(rig, name):
    return [pull.blob for pull in rig.messages("pull", name)]


@pytest.mark.parametrize("units", ["prefix", "rolling"])
def test_a_device_trains_from_the_gateways_rounded_weights_whatever_it_held(project, tmp_path, units):
    rig = Rig(project, tmp_path, TIERS, *QUICK, f"slicing.units={units}")
    starts = []

    def trainer(context):
        whole = quantize(rig.state.weights, project.model, rig.bundle.job.compress.weight_bits)
        starts.append(context.weights.tobytes() == whole[context.task.submodel.coordinates(project.model)].tobytes())
        return sgd(context)

    for device in rig.devices.values():
        device.worker = replace(device.worker, trainer=trainer)
    rig.finish()
    patched = [task for task in rig.messages("task") if task.patch and task.kind == "train"]
    assert starts == [True] * 24
    assert len(patched) >= 5
    assert {task.patch for task in patched} <= set(pulled(rig, None))


def test_rounding_is_within_half_a_step_and_what_it_leaves_out_arrives_later(project):
    model = project.model
    first = project.exported.weights["main"]
    sent = quantize(first, model, 5)
    large = slice(16 * 3 * 5 + 3 * 16, 16 * 3 * 5 + 3 * 16 + 32 * 16 * 5)
    step = np.diff(np.unique(sent[large])).min()
    assert 0.7 < step / (8 * first[large].std() / 2**5 / (32768 / 2560) ** 0.5) < 1.42
    assert np.abs(sent - first)[large].max() <= step / 2
    assert (quantize(first + step / 20, model, 5) - sent)[large].mean() == pytest.approx(step / 20, 0.3)


def test_forgetting_past_weights_costs_bytes_and_nothing_else(project, tmp_path):
    rigs = [Rig(project, tmp_path / str(size), TIERS, *QUICK, f"compress.history={size}") for size in (64, 0)]
    remembering, forgetting = (rig.finish() for rig in rigs)
    np.testing.assert_allclose(rigs[0].state.weights, rigs[1].state.weights, atol=1e-6)
    assert remembering.traffic.weights < 0.8 * forgetting.traffic.weights
    assert not any(task.patch for task in rigs[1].messages("task"))


def test_density_1_with_32_bits_is_no_compression_in_either_direction(project, tmp_path):
    rig = Rig(project, tmp_path, *ONE, "compress.density=1", "compress.bits=32")
    rig.finish()
    assert {(task.size // 4 - project.model.parameters, task.check) for task in rig.messages("task")[:6]} == {(4, None)}
    assert np.array_equal(rig.state.usable["large"].weights, rig.state.weights)


@pytest.mark.parametrize("damage", [lambda held: b"", lambda held: held[:-4], lambda held: b"\0\0\x80\x3f" + held[4:]])
def test_a_device_whose_weights_are_not_what_the_gateway_believes_takes_the_whole_slice(project, tmp_path, damage):
    rig = Rig(project, tmp_path, *ONE)
    cache = rig.devices["pi4-0"].cache
    rig.run_until(lambda: rig.status.rounds == 2)
    cache.put("held.large", damage(cache.get("held.large")))
    status = rig.finish()
    assert [task.weights in pulled(rig, "pi4-0") for task in rig.messages("task")[:4]] == [True, False, True, False]
    assert (status.rounds_failed, rig.messages("decline")) == (0, [])


def test_the_gateways_memory_is_bounded_however_many_versions_the_fleet_holds():
    rng = np.random.default_rng(0)
    downlink = DeltaCache(True, 20_000)
    starts = []
    values = rng.integers(-20, 20, 2000).astype(np.float32)
    for version in range(200):
        values = values + (rng.random(2000) < 0.01)
        starts.append(BroadcastWeights(values, [2000]))
        downlink.payload_for(f"d{version}", "tier", starts[-1])
        assert downlink.size <= 20_000
    assert [bool(downlink.payload_for(name, "tier", starts[-1]).patch) for name in ("d0", "d195")] == [False, True]
    for version in range(200):
        downlink.payload_for(f"d{version}", "tier", starts[-1])
    assert downlink.size == starts[-1].whole[0].size


def test_the_card_and_graphs_come_once_and_outlast_a_restart(project, tmp_path):
    rig = Rig(project, tmp_path, *ONE, "fault=[{device='pi4-0',kind='crash',round=3,seconds=5}]")
    status = rig.finish()
    kept = [name.removeprefix("blob.") for name in rig.devices["pi4-0"].cache.names("blob.")]
    assert len(rig.messages("hello")) > 1
    assert [pulled(rig, "pi4-0").count(name) for name in kept] == [1] * len(kept)
    assert 0 < status.traffic.graphs < sum(map(len, project.exported.graphs.values())) / 3


@pytest.mark.parametrize("absence", ["cut", "off"])
@pytest.mark.parametrize("up", [False, True])
def test_a_transfer_that_is_cut_off_resumes(project, tmp_path, absence, up):
    rig = Rig(project, tmp_path, *ONE, "rounds=1", "compress.density=0.5", chunk=64)

    def chunks(direction):
        return [
            Chunk.decode(packet.payload)
            for packet, sent_up in rig.sent
            if packet.kind == "chunk" and sent_up == direction
        ]

    def name():
        found = rig.messages("result" if up else "task")
        return found and (found[0].upload if up else found[0].weights)

    rig.run_until(lambda: name() and any(chunk.blob == name() and chunk.offset >= 1024 for chunk in chunks(up)))
    rig.interrupt(rig.devices["pi4-0"], absence, 2)
    status = rig.finish()
    offsets = [pull.offset for pull in rig.messages("pull") if pull.blob == name()]
    assert offsets[0] == 0 < 1024 == offsets[1] == offsets[2]
    assert (status.rounds, status.rounds_failed) == (1, 0)


def finish(download, contents):
    """The bytes that it still took."""
    taken = 0
    while not download.complete:
        for chunk in serve(contents, download.pull(0), 64):
            download.receive(chunk, 0)
            taken += len(chunk.data)
    assert download.contents() == contents
    return taken


def test_a_download_on_disk_resumes_from_any_byte_and_starts_again_if_that_is_damaged(tmp_path):
    contents = np.random.default_rng(0).bytes(200)
    blob = describe(contents)
    for kept, taken in [*((contents[:cut], 200 - cut) for cut in range(200)), (bytes(70), 330), (bytes(300), 200)]:
        (tmp_path / f"part.{blob.digest}").write_bytes(kept)
        assert finish(KeptDownload(blob, 64, 0, FolderCache(tmp_path)), contents) == taken
        assert not list(tmp_path.iterdir())
    for length in range(190, 201):
        abandoned = describe(contents[:length])
        KeptDownload(abandoned, 64, 0, FolderCache(tmp_path)).receive(Chunk(abandoned.digest, 0, contents[:64]), 0)
    assert len(list(tmp_path.iterdir())) == MOST_PARTS + 1
    assert finish(KeptDownload(blob, 64, 0, FolderCache(tmp_path)), contents) == 136


@pytest.mark.parametrize("holding", [True, False])
def test_a_device_puts_its_finished_model_together_from_the_weights_that_it_holds(project, tmp_path, holding):
    rig = Rig(project, tmp_path, *ONE)
    kept = []
    device = rig.devices["pi4-0"]
    handle = device.handle

    def watched(event, now):
        if rig.status.phase == "done" and not holding:
            device.cache.drop("held.large")
        actions = handle(event, now)
        kept.extend(action for action in actions if isinstance(action, Keep))
        return actions

    device.handle = watched
    status = rig.finish()
    (contents,) = kept[0].contents.values()
    files = (contents, (tmp_path / "models/large.onnx").read_bytes())
    x = {"x": project.test.x}
    np.testing.assert_allclose(*(Session(file).run(x)[0] for file in files), atol=1e-5)
    assert (status.traffic.models < project.model.parameters) == holding
    assert status.traffic.models < len(contents) / 2
    whole = rig.state.weights[slices.prefix(project.model, project.model.tiers[0])]
    assert 0 < np.abs(rig.state.usable["large"].weights - whole).max() < 0.003


def test_density_and_bits_follow_the_link_and_the_data_cap(project, tmp_path):
    links = fleet(*(f"board='pi4',tier='large',rate={rate}" for rate in (1e6, 2150, 1850)))
    generous = ("compress.density=0.5", "compress.bits=8", "train.min_work=0.1", *QUICK, "rounds=1")
    rig = Rig(project, tmp_path / "links", links, *generous, "round.pace=3")
    fast, slow, slowest = (device for _, device in sorted(rig.finish().devices.items()))
    assert (fast.density, fast.bits, slow.density, slowest.bits) == (0.5, 8, 0.5, 2)
    assert slow.bits < 8
    assert slowest.density < 0.5
    for adapt, thinned in (("true", True), ("false", False)):
        settings = f"compress.adapt={adapt}", "energy.data_cap=0.036", "round.report_every=3000", "rounds=3"
        rig = Rig(project, tmp_path / adapt, *generous, fleet("board='pi4'"), *settings)
        rig.run_until(lambda rig=rig: rig.status.rounds == 3)
        rig.gateway.close()
        assert (rig.status.devices["pi4-0"].bits < 8) == thinned


@pytest.mark.parametrize("settings", [("codec=ternary",), ("codec=qsgd", "bits=6"), ("download_bits=3",)])
def test_each_codec_learns(project, tmp_path, settings):
    learning = fleet("board='pi4',count=2"), "rounds=10", "slicing.finish=0", "round.evaluate_every=10"
    status = Rig(project, tmp_path, *learning, *(f"compress.{setting}" for setting in settings)).finish()
    assert (status.refused, status.accuracy["large"] > 0.8) == (0, True)
    assert status.traffic.updates < status.traffic.updates_float32 / 8
