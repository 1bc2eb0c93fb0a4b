"""A device is handed the best-scoring tier that it can run."""

import numpy as np
import pytest

from support.microcontrollers import ROOMY, predicts_as_onnx
from support.projects import fleet
from support.virtual import Rig
from tierfed.catalog import Catalog, ModelFile, Offered
from tierfed.digests import digest
from tierfed.model_folder import replace_models
from tierfed.protocol.messages import Report
from tierfed.scoring import Score
from tierfed.scoring.classes import with_confusion
from tierfed.scoring.metric import Metric
from tierfed_agent import Predictor
from tierfed_agent.storage.state import Keep
from tierfed_broker.cli.status_table import outscored_lines
from tierfed_broker.models.best_tier import PromotedScores
from tierfed_broker.models.distribution import AvailableModels, ModelDistributor
from tierfed_broker.models.evaluation import Evaluator
from tierfed_broker.state.records import DeviceRecord

TIERS = ("large", "medium", "small")


def scored(right, of=(100, 100)):
    """The score of a classifier that recognises so many of each class's samples."""
    confusion = np.array([[right[0], of[0] - right[0]], [of[1] - right[1], right[1]]])
    return with_confusion(Score(accuracy=sum(right) / sum(of)), confusion)


def promoted(*scores, metric=None, on_test_data=True):
    by_tier = dict(zip(TIERS, scores, strict=False))
    return PromotedScores(by_tier, dict.fromkeys(by_tier, 3), metric or Metric("accuracy"), on_test_data)


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ((scored((80, 80)), scored((81, 80)), scored((70, 70))), "medium"),
        ((scored((80, 80)), scored((70, 70)), scored((81, 80))), "small"),
        ((scored((80, 80)), scored((90, 90)), scored((90, 90))), "medium"),
        ((scored((80, 80)), scored((70, 90)), scored((80, 80))), "large"),
        ((Score(), scored((90, 90)), scored((99, 99))), "large"),
        ((scored((80, 80)), Score(), scored((99, 99))), "small"),
        ((scored((80, 80)), scored((99, 99), of=(100, 101))), "large"),  # The test data changed in between.
        ((), "large"),
    ],
)
def test_on_test_data_any_lead_wins_and_a_tie_keeps_the_wider(scores, best):
    assert promoted(*scores).best(TIERS) == best


def test_the_jobs_metric_decides_and_a_lower_rmse_is_better():
    scores = (scored((99, 70)), scored((70, 90)))
    assert promoted(*scores).best(TIERS) == "large"
    assert promoted(*scores, metric=Metric("recall:1", 1)).best(TIERS) == "medium"
    errors = [Score(rmse=rmse, baseline_rmse=2.0) for rmse in (0.5, 0.4, 0.6)]
    assert promoted(*errors, metric=Metric("rmse")).best(TIERS) == "medium"
    assert promoted(*errors, metric=Metric("rmse"), on_test_data=False).best(TIERS) == "large"


@pytest.mark.parametrize(
    ("narrow", "best"),
    [
        # Against 80% of 200 samples, 87% is ahead by 1.89 standard errors, and 88% by 2.18.
        (scored((87, 87)), "large"),
        (scored((88, 88)), "medium"),
        (scored((5000, 5000), of=(5000, 5000)), "large"),  # Further devices scored it, whose samples may be easier.
    ],
)
def test_the_devices_scores_need_the_same_samples_and_a_clear_lead(narrow, best):
    assert promoted(scored((80, 80)), narrow, on_test_data=False).best(TIERS) == best


def test_a_lead_on_a_few_samples_of_a_rare_class_is_not_clear():
    scores = (scored((900, 2), of=(1000, 4)), scored((900, 4), of=(1000, 4)))
    assert promoted(*scores, metric=Metric("balanced-accuracy"), on_test_data=False).best(TIERS) == "large"


def offered(project, tier, *published):
    """What a device of that tier is offered while medium scores best. Each published file is (tier, format, round)."""
    entries = {(name, "onnx"): 3 for name in TIERS} | {(name, format): round for name, format, round in published}
    files = tuple(
        ModelFile(file="f", tier=name, format=format, round=round, digest=digest(f"{name}{format}".encode()), size=1)
        for (name, format), round in entries.items()
    )
    scores = promoted(scored((80, 80)), scored((90, 90)), scored((85, 85)))
    distributor = ModelDistributor(project.model, project.bundle().job, lambda now: now)
    catalog = Catalog(run="run", data=project.schema, files=files)
    distributor.replace_models_on_offer(AvailableModels(catalog, {}, scores=scores))
    offer = distributor.offer("d", DeviceRecord(report=Report(tier=tier, can="predict")), 0)
    return [f"{file.tier} {file.format}" for file in Offered.decode(distributor.blobs[offer.catalog]).files]


def test_no_device_is_offered_a_wider_tier_than_its_own(project):
    assert [offered(project, tier) for tier in TIERS] == [["medium onnx"], ["medium onnx"], ["small onnx"]]


def test_a_file_published_for_the_devices_own_tier_still_reaches_it(project):
    own = ("large", "tflite", 3)
    assert offered(project, "large", own) == ["medium onnx", "large tflite"]
    assert offered(project, "large", own, ("medium", "tflite", 3)) == ["medium onnx", "medium tflite", "large tflite"]
    assert offered(project, "large", own, ("medium", "tflite", 1)) == ["medium onnx", "large tflite"]
    assert offered(project, "large", ("large", "onnx", 4)) == ["large onnx"]


def test_an_agent_and_a_c_client_give_up_their_wider_model_for_a_better_one(project, tmp_path, monkeypatch):
    """Two cycles of a job. In the first all tiers tie, and in the second medium leads."""
    accuracy = dict.fromkeys(TIERS, 0.8)
    monkeypatch.setattr(Evaluator, "__call__", lambda _, tier, model: Score(accuracy=accuracy[tier.name]))
    boards = fleet("board='pi4'", "board='mcu',client='native'", "board='pi4',tier='small'")
    settings = (boards, "forever=true", "rounds=1", "train.steps=2", "slicing.finish=0", "round.interval=60")
    rig = Rig(project, tmp_path / "state", *settings, boards=ROOMY)
    agent = rig.devices["pi4-0"]
    handle = agent.handle

    def keeping(event, now):
        actions = handle(event, now)
        for keep in (action for action in actions if isinstance(action, Keep)):
            replace_models(tmp_path / "models", keep.catalog, keep.contents)
        return actions

    def models_held():
        return {name: device.model for name, device in rig.record.devices.items()}

    agent.handle = keeping
    predictor = Predictor(tmp_path)
    rig.run_until(lambda: rig.record.versions and rig.now > rig.record.versions[0].seconds + 20)
    assert models_held() == {"pi4-0": "large", "mcu-0": "large", "pi4-1": "small"}
    assert predictor.model.tier == "large"
    assert outscored_lines(rig.status) == []

    accuracy["medium"] = 0.9
    rig.run_until(lambda: len(rig.record.versions) == 2 and rig.now > rig.record.versions[1].seconds + 20)
    rig.gateway.close()
    assert models_held() == {"pi4-0": "medium", "mcu-0": "medium", "pi4-1": "small"}
    assert predictor.model.tier == "medium"
    predicts_as_onnx(rig, tmp_path / "state", "medium", project.test.x[:4])
    assert outscored_lines(rig.status) == [
        "Devices that can run large are handed medium, which has the better accuracy"
    ]
    assert rig.record.devices["pi4-0"].tier == "large"
