"""Gateways that are children of another, over real MQTT."""

import numpy as np
import pytest

from support.sockets import free_port, wait_for
from support.trees import SITES, Tree
from tierfed.catalog import Catalog
from tierfed.data import Dataset
from tierfed.scoring import Score
from tierfed_broker.models.evaluation import Evaluator
from tierfed_broker.state.database import read_state


def trained(project, folder, *settings, two_levels):
    folder.mkdir()
    with Tree(project, folder) as tree:
        if two_levels:
            top = tree.gateway("top", "sites.weights={north=1,south=1}", "round.quorum=2", *settings, members=2)
            for child in list(tree.children(top.url, *settings)):
                assert child.running.result(120).phase == "done"
        else:
            top = tree.gateway("top", *settings, members=5)
            tree.fleet(top, SITES["north"] | SITES["south"])
        top.running.result(120)
    return read_state(folder / "top")


@pytest.mark.parametrize(
    "settings", [("rounds=2", "server.optimizer=fedavgm"), ("round.shares={large=1,medium=2,small=3}",)], ids=str
)
def test_two_levels_match_one_to_rounding_error(project, tmp_path, settings):
    flat, nested = (trained(project, tmp_path / str(two), *settings, two_levels=two) for two in (False, True))
    assert np.abs(flat.weights - project.exported.weights["main"]).max() > 1e-3
    assert np.allclose(flat.weights, nested.weights, atol=2e-6, rtol=0)
    assert np.allclose(flat.usable["large"].norm, nested.usable["large"].norm, atol=1e-4)
    assert flat.record.accuracy["large"] == nested.record.accuracy["large"]
    child = read_state(tmp_path / "True/south")
    assert np.array_equal(child.usable["small"].weights, nested.usable["small"].weights)
    assert flat.record.tiers["large"].score.confusion == nested.record.tiers["large"].score.confusion


@pytest.mark.parametrize("is_good", [True, False])
def test_a_childs_devices_get_only_models_that_pass_on_the_parents_test_data(project, tmp_path, is_good):
    test = Dataset(project.test.x, project.test.y if is_good else (project.test.y + 1) % 4)
    settings = ("train={steps=25,lr=0.2}", "data.holdout=0")
    with Tree(project, tmp_path) as tree:
        top = tree.gateway("top", "sites.weights={north=1}", *settings, members=1, test=test)
        [child] = tree.children(top.url, *settings, sites={"north": SITES["north"]})
        held_back = child.running.result(120).versions[-1].tiers["large"].held_back
        top.running.result(120)
    catalog = Catalog.load(tmp_path / "d0/models")
    if is_good:
        assert held_back is None and catalog.files[0].tier == "large"
    else:
        assert "commonest class" in held_back and catalog is None


def test_a_child_hands_out_the_tier_that_scores_best_on_its_own_test_data(project, tmp_path, monkeypatch):
    def score(_, tier, model):
        scored[tier.name] = model.weights
        return Score(accuracy=0.9 if tier.name == "medium" else 0.8)

    scored = {}
    monkeypatch.setattr(Evaluator, "__call__", score)
    settings = ("train.steps=2", "data.holdout=0")
    with Tree(project, tmp_path) as tree:
        top = tree.gateway("top", "sites.weights={north=1}", *settings, members=1)
        child = tree.gateway("north", *settings, members=2, parent=top.url, test=project.test)
        tree.fleet(child, SITES["north"])
        child.running.result(120)
        top.running.result(120)
    assert [Catalog.load(tmp_path / name / "models").files[0].tier for name in ("d0", "d1")] == ["medium", "small"]
    assert np.array_equal(scored["medium"], read_state(tmp_path / "top").served["medium"].weights)


def test_a_sites_weight_multiplies_its_devices(project, tmp_path):
    sites = {"north": {0: "large"}, "south": {1: "large"}}
    changes = {}
    for name, weights in {"mixed": (3, 1), "north": (1, 1e-9), "south": (1e-9, 1)}.items():
        (tmp_path / name).mkdir()
        with Tree(project, tmp_path / name) as tree:
            keys = (
                "round.weighting=equal",
                "round.masked_rows=false",
                "sites.weights={{north={},south={}}}".format(*weights),
            )
            top = tree.gateway("top", *keys, "round.quorum=2", members=2)
            list(tree.children(top.url, *keys, sites=sites))
            wait_for(lambda top=top: top.gateway.status.rounds)
        changes[name] = read_state(tmp_path / name / "top").weights
    assert np.allclose(changes["mixed"], 0.75 * changes["north"] + 0.25 * changes["south"], atol=1e-6)


def test_a_child_trains_through_an_outage_and_its_compressed_sums_bring_that_up(project, tmp_path):
    keys = ("sites={weights={north=1},density=0.2,bits=8}", "rounds=25", "round.deadline=3", "round.report_every=0.5")
    port = free_port()
    test = project.test
    with Tree(project, tmp_path) as tree:
        (child,) = tree.children(f"mqtt://127.0.0.1:{port}", *keys, sites={"north": {0: "large", 1: "large"}})
        wait_for(lambda: child.gateway.status.parent.alone == 25)
        assert not child.gateway.status.parent.online
        top = tree.gateway("top", *keys, "rounds=5", members=1, port=port, test=test)
        status = top.running.result(120)
        assert child.running.result(60).parent.alone == 0
    moved = np.linalg.norm(read_state(tmp_path / "top").weights - project.exported.weights["main"])
    owed = np.linalg.norm(read_state(tmp_path / "north").owed[""])
    assert status.accuracy["large"] > 0.8 and owed < 0.1 * moved
    assert status.traffic.updates < 0.15 * status.traffic.updates_float32


def test_a_gateway_that_the_job_does_not_name_is_passed_over(project, tmp_path):
    with Tree(project, tmp_path) as tree:
        top = tree.gateway("top", members=1)
        list(tree.children(top.url, sites={"north": {0: "large"}}))
        devices = top.gateway.record.devices
        wait_for(lambda: "north" in devices and "sites.weights does not name" in (devices["north"].reason or ""))
        assert top.gateway.status.rounds == 0
