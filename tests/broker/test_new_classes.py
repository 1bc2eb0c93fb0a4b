"""A switch adds a class: the model keeps its answers, and then learns the class from the devices that have it."""

import csv
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from msgspec import structs

import tierfed
from support.projects import fleet
from support.toys import Toy
from support.virtual import Rig
from tierfed import Bundle, UsageError
from tierfed.boards import BOARDS
from tierfed.card import MAIN, Ancestor, Layer, Model, Tensor
from tierfed.data import read_data
from tierfed.data.following import Follower
from tierfed.job.loader import override
from tierfed.schema import Schema
from tierfed.submodels import slices
from tierfed.submodels.growth import Growth, class_rows
from tierfed.util.onnx_session import Session
from tierfed_agent import Predictor
from tierfed_broker import Options, control, read_status
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.gateway.kept_inputs import keeping_inputs
from tierfed_broker.orders import Rollback, Switch
from tierfed_broker.state.database import read_state
from tierfed_emulator.fleet import build_fleet
from tierfed_emulator.transports.virtual import VirtualNetwork
from tierfed_export import export
from tierfed_release import release

OLD = ("idle", "run", "walk")
NEW = "jump"
CENTRES = {"idle": (0, 0, 0), "run": (4, 0, 1), "walk": (0, 4, 0), NEW: (12, 12, 9)}
GRADES = {"idle": "LM", "run": "M", "walk": "LM", NEW: "H"}
DEVICES = 6
JOB = """
name = "moves"
rounds = 4
model = { build = "tierfed_export.zoo:mlp", input = [4], args = { hidden = [16] } }
tiers = { large = 1.0, small = 0.5 }
data = { train = "train", test = "test.csv", label = "move" }
train = { batch = 16 }
"""


def write_rows(path, labels, seed):
    rng = np.random.default_rng(seed)
    with path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["a", "grade", "b", "c", "move"])
        for label in rng.permutation(np.repeat(labels, 40)):
            a, b, c = 50 + rng.normal(CENTRES[label]).round(3)
            writer.writerow([a, rng.choice(list(GRADES[label])), b, c, label])


class Moves:
    """A project in which the first two devices may have the new class. That moves every mean, and adds a grade."""

    def __init__(self, folder, has_new_class):
        self.folder = folder
        (folder / "train").mkdir()
        added = (NEW,) if has_new_class else ()
        for device in range(DEVICES):
            write_rows(folder / f"train/{device}.csv", OLD + added if device < 2 else OLD, device)
        write_rows(folder / "test.csv", OLD + added, 99)
        (folder / "job.toml").write_text(JOB)
        self.exported = export(tierfed.load_job(folder / "job.toml", [f"model.classes={len(OLD + added)}"]))

    def bundle(self, *settings):
        return replace(self.exported, job=override(self.exported.job, settings))

    def saved(self, folder, *settings):
        self.bundle(*settings).save(folder)
        return str(folder)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Moves(tmp_path_factory.mktemp("old"), has_new_class=False)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Moves(tmp_path_factory.mktemp("new"), has_new_class=True)


class Fleet(Rig):
    """Agents that hold the grown data from the start, unless given other `data`, and read it by their job."""

    def __init__(self, old, new, folder, *settings, test=True, data=None):
        bundle = old.bundle(*settings)
        members = build_fleet(bundle.job, read_data(old.folder / "train", bundle.card.data), BOARDS)
        self.hold(data or new)
        for number, device in enumerate(members):
            if device.entry.client != "native":
                device.worker = replace(device.worker, data=partial(self._read, number))
                device.reboot()
        self.test = folder.with_name("test.csv")
        self.test.write_bytes((old.folder / "test.csv").read_bytes())
        self._new_test = new.folder / "test.csv"
        self.gateway = Gateway(bundle, folder, Options(wait_for=DEVICES, test=self.test if test else None))
        self.devices = {device.id: device for device in members}
        self.sent = []
        self.copies = lambda packet, up: [packet]
        VirtualNetwork.__init__(self, self.gateway, members, ())

    def switch(self, bundle):
        self.test.write_bytes(self._new_test.read_bytes())
        return self.order(Switch(bundle=bundle))

    def hold(self, project):
        """Give the devices that project's files."""
        self._files = project.folder / "train"
        self._known = {}

    def _read(self, number, schema):
        key = (number, schema.encode())
        if key not in self._known:
            self._known[key] = Follower(self._files / f"{number}.csv", schema).read()
        return self._known[key]


def answers(folder, rows):
    return [prediction.label for prediction in Predictor(folder).predict([row[:4] for row in rows])]


def rows_of(path):
    with path.open() as file:
        return [[float(a), grade, float(b), float(c), move] for a, grade, b, c, move in list(csv.reader(file))[1:]]


def recall(status, label):
    return status.tiers["large"].promoted_score.recall[status.classes.index(label)]


def test_the_model_keeps_its_answers_and_then_learns_the_class(old, new, tmp_path):
    before = old.exported.card.data
    after = new.exported.card.data
    assert (after.labels.index(NEW), after.categories["grade"]) == (1, ("H", "L", "M"))
    assert after.std[0] > 1.5 * before.std[0]
    rows = rows_of(new.folder / "test.csv")
    state = tmp_path / "state"
    rig = Fleet(old, new, state)
    rig.run()
    assert [device.unlabelled for device in rig.status.devices.values()] == [40, 40, 0, 0, 0, 0]
    known = answers(state / "models", rows)

    said = rig.switch(new.saved(tmp_path / "bundle"))
    assert "keeps what round 4 had learnt, and adds the class jump" in said
    assert Predictor(state / "models").model.round == 0
    assert answers(state / "models", rows) == known
    assert min(recall(rig.status, label) for label in OLD) > 0.9
    assert recall(rig.status, NEW) == 0

    rig.run()
    status = rig.status
    assert status.tiers["large"].promoted == 4
    assert min(recall(status, label) for label in (*OLD, NEW)) > 0.9
    assert not any(device.unlabelled or device.suspect or device.strikes for device in status.devices.values())
    learnt = answers(state / "models", rows)
    release(state, tmp_path / "release", formats=["onnx", "torch"])
    assert answers(tmp_path / "release", rows) == learnt

    assert rig.order(Rollback()) == "Rolled back to round 0"
    assert answers(state / "models", rows) == known
    rig.gateway.close()


def test_a_class_whose_samples_come_after_the_switch_is_counted_and_learnt(old, new, tmp_path):
    rig = Fleet(old, new, tmp_path / "state", "rounds=1", data=old)
    rig.run()
    rig.switch(new.saved(tmp_path / "bundle", "rounds=6"))
    rig.run_until(lambda: rig.record.rounds == 1)
    assert rig.record.census.counts[1] == 0
    rig.hold(new)
    status = rig.finish()
    assert rig.record.census.counts[1] == 80
    assert min(recall(status, label) for label in (*OLD, NEW)) > 0.9


def test_the_new_bundle_resumes_its_run_and_the_old_one_brings_the_earlier_back(old, new, tmp_path):
    state = tmp_path / "state"
    Fleet(old, new, state, "rounds=1").finish()
    weights = read_state(state).weights
    bundle = new.saved(tmp_path / "new")
    control(state, Switch(bundle=bundle))
    run = read_status(state).run
    kept = Bundle.load(state / "bundle").card
    assert (kept.data.mean, kept.data.categories["grade"]) == (old.exported.card.data.mean, ("L", "M", "H"))

    with closing(Gateway(Bundle.load(bundle), state, Options())) as gateway:
        assert (gateway.record.run, gateway.bundle.card) == (run, kept)
    assert "goes on from round 0 with the new settings" in control(state, Switch(bundle=bundle))
    control(state, Switch(bundle=old.saved(tmp_path / "old")))
    assert np.array_equal(read_state(state).weights, weights)
    control(state, Switch(bundle=bundle))
    assert (read_status(state).run, Bundle.load(state / "bundle").card) == (run, kept)


def test_a_model_that_has_forgotten_is_held_back_on_the_devices_scores(old, new, tmp_path):
    rig = Fleet(old, new, tmp_path / "state", "data.holdout=0.3", test=False)
    rig.run()
    rig.switch(new.saved(tmp_path / "bundle", "data.holdout=0.3", "rounds=1", "train.lr=1e-6", "train.refit=false"))
    biases = slices.tensor_places(rig.gateway.bundle.card.models[MAIN], new.exported.card.models[MAIN].tiers[0])
    rig.state.weights = rig.state.weights.copy()
    rig.state.weights[biases[new.exported.card.models[MAIN].head[1]].start] -= 100
    status = rig.finish()
    assert 0.7 < status.tiers["large"].first_score.accuracy == status.versions[0].tiers["large"].score.accuracy < 1
    assert "the model in use has" in status.versions[-1].tiers["large"].held_back
    assert status.tiers["large"].promoted == 0


@pytest.mark.parametrize("setting", ["method=fedper", "method=local", "method=fedsak", "slicing.heads=per-tier"])
def test_layers_that_are_kept_apart_grow_too(old, new, tmp_path, setting):
    common = (setting, "train.epochs=12", "train.batch=16", "data.holdout=0.3")
    rig = Fleet(old, new, tmp_path / "state", *common, "train.lr=0.1", test=False)
    rig.run()
    before = rig.status.accuracy
    rig.switch(new.saved(tmp_path / "bundle", *common, "rounds=1", "train.lr=1e-6", "train.refit=false"))
    status = rig.finish()
    for tier, accuracy in before.items():
        confusion = np.delete(np.array(status.tiers[tier].score.confusion), 1, axis=0)
        right = np.delete(confusion, 1, axis=1).trace() / confusion.sum()
        assert right > accuracy - 0.05 > 0.85


def test_boards_keep_their_class_numbers(old, new, tmp_path):
    boards = fleet("board='pi4',count=5", "board='esp32',client='native'")
    state = tmp_path / "state"
    Fleet(old, new, state, boards, "rounds=1").finish()
    run = read_status(state).run
    with pytest.raises(
        UsageError, match=r'labels = \["idle", "run", "walk", "jump"\]; categories."grade" = \["L", "M", "H'
    ):
        control(state, Switch(bundle=new.saved(tmp_path / "bundle")))
    assert read_status(state).run == run

    in_order = ["data.labels=['idle','run','walk','jump']", "data.categories.grade=['L','M','H']", "model.classes=4"]
    export(tierfed.load_job(new.folder / "job.toml", in_order)).save(tmp_path / "bundle")
    control(state, Switch(bundle=str(tmp_path / "bundle")))
    kept = Bundle.load(state / "bundle")
    table = kept.graphs[kept.card.models[MAIN].tiers[0].table.blob.digest]
    assert np.array([old.exported.card.data.mean, old.exported.card.data.std], "<f4").tobytes() in table


def test_one_mean_for_all_channels_is_kept_in_every_graph(tmp_path):
    named = Toy(tmp_path, "data.mean=0.5", "data.std=2", "tiers={large=1}").exported
    earlier = structs.replace(named.card.data, mean=(-1.0,), std=(4.0,))
    kept = keeping_inputs(named, replace(named, card=structs.replace(named.card, data=earlier)))
    x = np.random.default_rng(0).normal(size=(3, 2, 16)).astype(np.float32)
    weights = {"weights": named.weights[MAIN]}
    labels = {"y": np.arange(3), "label_mask": np.ones(4, np.float32)}
    for graph, inputs in (("infer", weights), ("evaluate", weights), ("sums", weights), ("train", weights | labels)):
        exported, rescaled = (
            Session(bundle.graph(bundle.card.models[MAIN].tiers[0], graph)) for bundle in (named, kept)
        )
        expected = exported.run(inputs | {"x": (x + 1) / 4 * 2 + 0.5})
        np.testing.assert_allclose(rescaled.run(inputs | {"x": x})[0], expected[0], atol=1e-5)


def test_weights_that_had_no_noise_do_not_enter_a_private_run(old, new, tmp_path):
    Fleet(old, new, tmp_path / "state", "rounds=1").finish()
    said = control(tmp_path / "state", Switch(bundle=new.saved(tmp_path / "bundle", "privacy.epsilon=8")))
    assert "keeps none of the weights: the present model was trained with no noise" in said
    assert np.array_equal(read_state(tmp_path / "state").weights, new.exported.weights[MAIN])


@pytest.mark.parametrize(
    ("before", "after", "rows"),
    [
        (("b", "d"), ("a", "B", "c", "d"), (1, 3)),
        (2, 3, (0, 1)),
        (("1", "2"), 3, (1, 2)),
        (("2", "10"), ("2", "5.0", "10.0"), (0, 2)),
        (2, ("off", "on", "stuck"), (0, 1)),
        (("a", "b"), ("a", "c", "d"), None),
    ],
)
def test_classes_are_matched_by_name(before, after, rows):
    def schema(labels):
        if isinstance(labels, int):
            return Schema(task="classification", input=(1,), outputs=labels)
        return Schema(task="classification", input=(1,), outputs=len(labels), labels=labels)

    assert class_rows(schema(before), schema(after)) == rows


def test_one_logit_a_grown_embedding_and_a_further_label_get_the_right_rows():
    shapes = {"table": (4, 1), "weight": (3, 1), "bias": (3,)}
    tensors = tuple(Tensor(name=name, shape=shape, axes=(None,) * len(shape)) for name, shape in shapes.items())
    model = Model(groups={}, tensors=tensors, layers=(Layer(name="0", kind="Embedding", tensors=("table",)),), tiers=())
    schema = Schema(task="classification", input=(1,), outputs=3)
    one_logit = Growth(Ancestor(run="", shapes=((3, 1), (1, 1), (1,)), rows=(0, 2)), model, schema)
    assert one_logit.grown(np.array([1, 2, 3, 8, 6], "f4")).tolist() == [1, 2, 3, 3, 0, 4, 8, 0, 3, 6]
    ancestor = Ancestor(run="", shapes=((4, 1), (2, 1), (2,)), rows=(1, 2))
    labels = Growth(ancestor, model, structs.replace(schema, task="multi-label"))
    assert labels.grown(np.arange(1, 9, dtype="f4")).tolist() == [1, 2, 3, 4, 0, 5, 6, -4, 7, 8]
