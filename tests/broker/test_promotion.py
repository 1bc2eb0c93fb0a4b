"""Which models reach the devices, and which end a job."""

from contextlib import closing

import numpy as np
import pytest
import torch

import tierfed
from support.projects import TRAINED_ONLY, fleet
from support.toys import MODELS, Toy
from support.virtual import Rig
from tierfed.card import MAIN
from tierfed.catalog import Catalog
from tierfed.data import Dataset
from tierfed.errors import UsageError
from tierfed.scoring import Score
from tierfed.util.onnx_session import Session
from tierfed_broker.cli.status_table import print_status
from tierfed_broker.models.evaluation import Evaluator
from tierfed_broker.models.promotion import Promotion
from tierfed_broker.orders import Promote, Rollback
from tierfed_broker.state.gateway_state import TierModel, first_state
from tierfed_emulator import emulate
from tierfed_emulator.clients.agent import _tampered

THREE = fleet("board='pi4',count=3")


def verdicts(toy, *scores):
    """Why each of a series of models is held back."""
    bundle = toy.bundle()
    state = first_state(bundle.job, bundle.card, bundle.weights, "run")
    state.usable["large"] = TierModel(state.weights, None)
    tier = state.record.tiers["large"]
    for tier.version, tier.score in enumerate(scores, 1):
        tier.scored = tier.version
        yield Promotion(state, bundle.job, bundle.card, None).consider_all()["large"].held_back


def test_small_declines_add_up_and_a_gain_makes_up_for_them(toy):
    found = list(verdicts(toy, *(Score(accuracy=value) for value in (0.9, 0.885, 0.875, 0.9, 0.885))))
    assert found == [
        None,
        None,
        "its accuracy is 87.5%, and the model in use has 88.5%, after earlier declines",
        None,
        None,
    ]


def test_an_unmeasured_model_replaces_only_another(toy):
    assert list(verdicts(toy, Score(), Score(), Score(accuracy=0.5), Score())) == [
        None,
        None,
        None,
        "nobody measured it",
    ]


def test_rmse_may_rise_by_a_share(toy):
    found = list(verdicts(toy, Score(rmse=10.0), Score(rmse=10.3), Score(rmse=10.1)))
    assert found == [None, "its RMSE is 10.3, and the model in use has 10", None]


def test_after_the_data_has_shifted_the_model_in_use_is_scored_on_it_and_replaced(toy, tmp_path, capsys):
    rig = Rig(toy, tmp_path, THREE, "forever=true", "rounds=4", "data.holdout=0.3", test=False)
    with closing(rig.gateway):
        rig.run_until(lambda: rig.status.tiers["large"].promoted == 8)
        before = rig.status.tiers["large"].promoted_score.accuracy
        noise = np.random.default_rng(0)
        for device in rig.devices.values():
            x = device.data.x[:, ::-1] + noise.normal(0, 2, device.data.x.shape).astype(np.float32)
            object.__setattr__(device.worker.data, "data", Dataset(x, device.data.y))
        rig.run_until(lambda: rig.status.versions[-1].round == 12)
    tier = rig.status.tiers["large"]
    assert tier.promoted == 12 and 0.5 < tier.promoted_score.accuracy < before - 0.05
    assert Catalog.load(tmp_path / "models").files[0].score == tier.promoted_score
    assert not any(device.suspect for device in rig.status.devices.values())


def test_test_data_that_has_changed_is_read_again(toy, tmp_path):
    bundle = toy.bundle()
    np.savez(tmp_path / "test.npz", x=toy.test.x, y=toy.test.y)
    evaluate = Evaluator(bundle, toy.test, tmp_path / "test.npz")
    np.savez(tmp_path / "test.npz", x=toy.test.x[:50], y=toy.test.y[:50])
    assert np.sum(evaluate(toy.model.tiers[0], TierModel(bundle.weights[MAIN], None)).confusion) == 50


RARE = """
name = "rare"
rounds = 3
target = 0.9
model = { build = "tierfed_export.zoo:mlp", input = [3], classes = 2 }
tiers = { large = 1.0 }
data = { train = "noise.npz" }
"""


@pytest.mark.parametrize("settings", [["data.test=noise.npz"], [], ["metric=accuracy"]])
def test_a_trivial_model_meets_no_target_and_is_written_but_not_offered(tmp_path, settings, capsys):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "noise.npz", x=rng.normal(size=(4000, 3)), y=(rng.random(4000) < 0.03).astype(int))
    (tmp_path / "job.toml").write_text(RARE)
    status = emulate(
        tierfed.load_job(tmp_path / "job.toml", [*settings, *TRAINED_ONLY]), tmp_path / "run", report=False
    )
    tier = status.tiers["large"]
    assert tier.score.accuracy > 0.9 and tier.score.recall == (1, 0) and tier.score.baseline == tier.score.accuracy
    assert (status.reached, status.rounds, tier.promoted) == (None, 3, None)
    assert not any(device.model for device in status.devices.values())
    [file] = Catalog.load(tmp_path / "run/models").files
    assert "commonest class" in file.held_back and file.read(tmp_path / "run/models")
    print_status(status, tmp_path / "run")
    assert "large of round 3 is not handed out: its balanced accuracy of 50.0%" in capsys.readouterr().out


def test_an_order_promotes_a_model_that_was_held_back_and_it_can_be_rolled_back_to(toy, tmp_path):
    rig = Rig(toy, tmp_path, THREE, "forever=true", "rounds=2", "slicing.finish=0")
    with closing(rig.gateway):
        with pytest.raises(UsageError, match="no version yet"):
            rig.order(Promote())
        rig.run_until(lambda: rig.status.versions)
        for device in rig.devices.values():
            object.__setattr__(device.worker, "trainer", lambda context: _tampered(-2, context))
        rig.run_until(lambda: rig.status.rounds == 5)
        held_back = rig.status.versions[-1].tiers["large"]
        assert held_back.held_back and rig.status.tiers["large"].promoted == 2
        assert rig.order(Promote("large")) == "Promoted large of round 4"
        files = Catalog.load(tmp_path / "models").files
        assert [file.round for file in files] == [4, 2] and files[0].score.brief() == held_back.score
        (logits,) = Session(files[0].read(tmp_path / "models")).run({"x": toy.test.x})
        assert np.mean(logits.argmax(1) == toy.test.y) == pytest.approx(held_back.score.accuracy)
        rig.order(Rollback(2))
        rig.order(Rollback(4))
        assert Catalog.load(tmp_path / "models").files == files


def test_the_target_goes_by_the_metric(toy, tmp_path):
    status = Rig(toy, tmp_path, THREE, "rounds=10", "metric=recall:2", "target=0.9").finish()
    recalls = [entry.metric["large"] for entry in status.history]
    assert status.metric == "recall:2" and recalls[-1] >= 0.9 > max(recalls[:-1], default=0)


@pytest.mark.parametrize("test", [True, False])
@pytest.mark.parametrize("build", ["dense", "conv"])
def test_a_checkpoint_is_scored_before_round_1(tmp_path, toy, build, test):
    models = {}
    exec(MODELS, models)
    torch.manual_seed(0)
    module = models[build](1.0, outputs=4)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(torch.tensor(toy.train.x)), torch.tensor(toy.train.y)).backward()
        optimizer.step()
    torch.save(module.state_dict(), tmp_path / "start.pt")
    data = toy.test if test else toy.train
    expected = (module.eval()(torch.tensor(data.x)).argmax(1).numpy() == data.y).mean()
    project = Toy(tmp_path, f"model.build=model.py:{build}", "model.checkpoint=start.pt", "rounds=1", THREE)
    status = Rig(project, tmp_path / "state", "data.holdout=0.3", test=test).finish()
    assert status.tiers["large"].first_score.accuracy == pytest.approx(expected, abs=0.02 if test else 0.05)
    assert status.tiers["large"].scored == 1
