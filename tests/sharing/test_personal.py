"""Personal models: what is shared, FedSAK, FedGH, groups, per-tier heads, and each device's own file."""

from contextlib import closing

import numpy as np
import pytest
import torch

import tierfed
from support.projects import TRAINED_ONLY, fleet
from support.releases import run_litert, run_onnx
from support.sockets import Embedded, Site
from support.toys import Toy
from support.virtual import Rig, run
from tierfed import UsageError
from tierfed.compression.codec import Sparse
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed_agent import Predictor
from tierfed_agent.storage.database import AgentStore
from tierfed_broker.aggregation import Update
from tierfed_broker.methods.personal.fedgh import FedGH
from tierfed_broker.methods.personal.fedsak import trace_norm_step
from tierfed_broker.state.database import read_state
from tierfed_emulator import emulate
from tierfed_emulator.runs import checkpoint
from tierfed_export import export
from tierfed_release import release

FOUR = (fleet("board='pi4',tier='large',count=2", "board='pi5',tier='large',count=2"), "round.devices=4")
EXACT = "compress={density=1,bits=32}"
OTHER_MODEL = "groups.watch={devices='pi5-*',model={build='model.py:conv'}}"
OTHER_TASK = "groups.watch={devices='pi5-*',model={classes=2},data={train='train-odd.npz'}}"


def own_weights(folder, name):
    import onnx

    (file,) = (folder / "devices" / name / "models").glob("*.onnx")
    return next(
        onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer if tensor.name == "weights"
    )


@pytest.mark.parametrize("shape", [(3, 5, 4), (4, 6, 2, 3), (9, 2, 2)])
def test_the_step_is_the_gradient_of_the_trace_norm(shape):
    stack = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    sum(torch.linalg.matrix_norm(stack.movedim(axis, 0).flatten(1), "nuc") for axis in range(len(shape))).backward()
    np.testing.assert_allclose(
        trace_norm_step(stack.detach().numpy(), [0.002] * len(shape)), 0.002 * stack.grad, atol=1e-9
    )


def test_fedghs_step_matches_torch(toy):
    first = toy.exported.weights["main"]
    tier = toy.model.tiers[0]
    means = np.random.default_rng(0).normal(size=(2, 16))
    merger = FedGH(toy.model, first, first, 0.3)
    merger.add(
        Update("a", Submodel("large"), Sparse(0, slice(None), first[:0]), 1, None, means=(np.array([1, 3]), means))
    )
    head = torch.tensor(
        first[shared := slices.shared(toy.model, tier, "head")], dtype=torch.float64, requires_grad=True
    )
    torch.nn.functional.cross_entropy(
        torch.tensor(means) @ head[:64].view(4, 16).T + head[64:], torch.tensor([1, 3])
    ).backward()
    np.testing.assert_allclose(merger.merge()[shared], (head - 0.3 * head.grad).detach(), atol=1e-6)


@pytest.mark.parametrize("share", ["extractor", "head", "none"])
def test_only_the_shared_layers_leave_a_device(toy, tmp_path, share):
    status = run(toy, tmp_path, *FOUR, EXACT, f"personal.share={share}", "rounds=6")
    shared = slices.shared(toy.model, toy.model.tiers[0], share)
    first = toy.exported.weights["main"]
    a, b = (own_weights(tmp_path, name) for name in ("pi4-0", "pi5-1"))
    np.testing.assert_array_equal(a[shared], b[shared])
    assert (a[~shared] != b[~shared]).mean() > 0.99
    np.testing.assert_array_equal(read_state(tmp_path).weights[~shared], first[~shared])
    assert status.traffic.updates == pytest.approx(24 * 4 * shared.sum(), abs=24 * 30)
    assert status.accuracy["large"] > 0.8 and all(device.own.accuracy > 0.6 for device in status.devices.values())


def test_fedsak_with_no_coupling_is_local_training_and_coupling_draws_devices_together(toy, tmp_path):
    def spread(name, *keys):
        run(toy, tmp_path / name, *FOUR, EXACT, "rounds=4", *keys)
        return np.stack([own_weights(tmp_path / name, f"pi{kind}-{at}") for kind in (4, 5) for at in (0, 1)])

    local = spread("local", "personal.share=none")
    apart = spread("apart", "personal={merge='fedsak',coupling=0}")
    np.testing.assert_allclose(apart, local, atol=1e-5)
    assert spread("near", "personal={merge='fedsak',coupling=0.1}").std(axis=0).mean() < 0.8 * local.std(axis=0).mean()


def test_fedsak_moves_only_the_rounds_devices(toy, tmp_path):
    devices = fleet("board='pi4',tier='large',count=3", "board='pi5',tier='small',count=3")
    gentle = "personal={merge='fedsak',coupling=0.1}"
    rig = Rig(toy, tmp_path, devices, "round.devices=3", "rounds=9", gentle, test=False)
    rig.run_until(lambda: rig.status.rounds == 8)
    before = dict(rig.state.personal)
    status = rig.finish()
    moved = {key.removeprefix("device/") for key, array in rig.state.personal.items() if array is not before.get(key)}
    assert moved == set(status.history[-1].devices) and len(before) > 5
    assert min(status.accuracy.values()) > 0.75


@pytest.mark.parametrize(
    "keys",
    [
        (OTHER_MODEL, "personal={share='head',merge='fedsak'}"),
        (OTHER_MODEL, "personal.merge=fedgh"),
        (OTHER_TASK, "personal={share='extractor',merge='fedsak'}"),
    ],
)
def test_groups_differ_in_model_or_task_and_each_device_releases_its_own(tmp_path, keys):
    project = Toy(tmp_path / "project", *FOUR, "rounds=8", *keys)
    status = run(project, tmp_path / "run")
    assert [device.group for _, device in sorted(status.devices.items())] == [None, None, "watch", "watch"]
    x = project.test.x
    y = project.test.y
    for name, wanted in (("pi4-0", y), ("pi5-0", y % 2 if OTHER_TASK in keys else y)):
        release(tmp_path / "run", tmp_path / name, formats=["onnx"], device=name)
        found = run_onnx(tmp_path / name / "large.onnx", x)
        assert found.shape[1] == wanted.max() + 1 and (found.argmax(1) == wanted).mean() > 0.8
        assert [
            int(prediction.label) for prediction in Predictor(tmp_path / "run/devices" / name).predict(x)
        ] == found.argmax(1).tolist()
    if "personal.merge=fedgh" in keys:
        release(tmp_path / "run", tmp_path / "lite", formats=["tflite"], device="pi5-0")
        np.testing.assert_allclose(run_litert(tmp_path / "lite/large.tflite", x[:5]), found[:5], atol=1e-4)
        with pytest.raises(UsageError, match="pass --device"):
            release(tmp_path / "run", tmp_path / "none")


def test_groups_whose_shared_layers_differ_are_refused(toy):
    with pytest.raises(UsageError, match=r"group 'watch' has \[2, 16\] where \[model\] has \[4, 16\]"):
        export(tierfed.load_job(toy.job_file, [OTHER_TASK, "personal.share=head"]))
    with pytest.raises(UsageError, match="did you mean 'classes'"):
        tierfed.load_job(toy.job_file, ["groups.watch={devices='a',model={clases=2}}"])


def test_real_agents_keep_their_layers_over_a_restart(toy, tmp_path):
    kept = []
    with closing(Embedded()) as server:
        for rounds in (3, 4):
            with Site(toy, tmp_path) as site:
                broker = site.broker(server.url, 2, "personal={share='head',merge='fedsak'}", f"rounds={rounds}")
                for device in [site.device(server.url, index) for index in range(2)]:
                    device.running.result(60)
                assert broker.result(60).devices["d0"].updates == rounds
            with closing(AgentStore(tmp_path / "d0")) as store:
                kept.append(store.load().own.values)
    first = toy.exported.weights["main"][: len(kept[0])]
    assert 0 < np.linalg.norm(kept[1] - kept[0]) < 0.6 * np.linalg.norm(kept[0] - first)
    assert Predictor(tmp_path / "d0").model.round == 4
    assert release(tmp_path / "state", tmp_path / "out", formats=["onnx"], device=tmp_path / "d0").files[0].round == 4


def test_an_interrupted_emulation_keeps_the_devices_layers(toy, tmp_path, monkeypatch):
    def stop(status):
        if status.rounds == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "SAVE_EVERY", 0)
    bundle = toy.bundle(*FOUR, EXACT, "personal.share=extractor")
    with pytest.raises(KeyboardInterrupt):
        emulate(bundle.job, tmp_path / "a", bundle=bundle, workers=1, report=False, progress=stop)
    for name in "ab":
        emulate(bundle.job, tmp_path / name, bundle=bundle, workers=1, report=name == "a")
    np.testing.assert_allclose(own_weights(tmp_path / "a", "pi4-1"), own_weights(tmp_path / "b", "pi4-1"), atol=1e-5)


@pytest.mark.parametrize("guard", ["privacy.secure_aggregation=true", "privacy={epsilon=900,noise=0.3,clip=0.1}"])
def test_personal_heads_combine_with_privacy(toy, tmp_path, guard):
    run(toy, tmp_path, *FOUR, "personal.share=extractor", "rounds=6", guard)
    found = Predictor(tmp_path / "devices/pi4-0").predict(toy.test.x)
    assert np.mean([int(prediction.label) for prediction in found] == toy.test.y) > 0.8


def test_a_tiers_head_is_trained_only_by_its_own_devices(toy, tmp_path):
    devices = fleet("board='pi4',tier='large',count=2", "board='pi5',tier='small',count=2")
    keys = (devices, "rounds=1", "round.devices=4", EXACT, "slicing.finish=0", *TRAINED_ONLY)
    run(toy, tmp_path / "heads", *keys, "slicing.heads=per-tier")
    run(toy, tmp_path / "all", *keys)
    run(toy, tmp_path / "small", *keys, "round.exclude=['pi4-0','pi4-1']")
    heads, common, alone = (read_state(tmp_path / name).usable["small"].weights for name in ("heads", "all", "small"))
    head = slices.shared(toy.model, toy.model.tiers[-1], "head")
    np.testing.assert_allclose(heads, np.where(head, alone, common), atol=1e-6)
    assert np.abs(alone - common)[head].max() > 1e-3
