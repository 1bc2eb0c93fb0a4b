"""Child gateways whose devices each have one class: the census, sums and gradients through two levels."""

import numpy as np
import pytest

from support.sockets import free_port, wait_for
from support.trees import Tree
from tierfed.submodels import slices
from tierfed_agent.tasks.train import sgd
from tierfed_broker.state.database import read_state

KEYS = ("compress.download_bits=32", "data.holdout=0", "train.lr=0.1", "train.schedule=constant")
SITES = {"north": {0: "large", 1: "large"}, "south": {2: "large", 3: "small"}}
BOTH = ("sites.weights={north=1,south=1}", "round.quorum=2")


class SkewedTree(Tree):
    """Device `n` has 30 samples, all of class `n`."""

    def fleet(self, broker, tiers, **options):
        train = self.project.train
        for index, tier in tiers.items():
            rows = np.flatnonzero(train.y == index)[:30]
            np.savez(data := self.folder / f"class-{index}.npz", x=train.x[rows], y=train.y[rows])
            self.device(broker.url, index, tier=tier, data=data, **options)

    def parent_of_ready_children(self, sites, parents_keys, *settings):
        """Start the parent only once the children have their devices, so that its first census is whole."""
        port = free_port()
        children = list(self.children(f"mqtt://127.0.0.1:{port}", *KEYS, *settings, sites=sites))
        for child, tiers in zip(children, sites.values(), strict=True):
            wait_for(lambda child=child, tiers=tiers: samples_of(child) == 30 * len(tiers))
        keys = (*KEYS, *settings, *parents_keys)
        return self.gateway("top", *keys, members=len(sites), port=port, test=self.project.test), children


def samples_of(broker):
    return sum(device.report.samples for device in broker.gateway.status.devices.values())


def trained(project, folder, *settings, sites=SITES, parents_keys=None):
    """Train through two levels, or through one if the parent has no keys of its own."""
    folder.mkdir()
    with SkewedTree(project, folder) as tree:
        children = []
        if parents_keys:
            top, children = tree.parent_of_ready_children(sites, parents_keys, *settings)
        else:
            top = tree.gateway("top", *KEYS, *settings, members=4, test=project.test)
            tree.fleet(top, sites["north"] | sites["south"])
        assert {broker.running.result(120).phase for broker in (top, *children)} == {"done"}
    return read_state(folder / "top")


def test_two_levels_take_the_same_steps_as_one_and_end_with_the_same_models(project, tmp_path):
    flat = trained(project, tmp_path / "flat", "rounds=2")
    nested = trained(project, tmp_path / "nested", "rounds=2", parents_keys=BOTH)
    assert flat.record.gradient_rounds and nested.record.gradient_rounds and nested.record.rounds_failed == 0
    assert (nested.record.census.counts, nested.record.skew) == ((30,) * 4, pytest.approx(1))
    moved = np.linalg.norm(flat.weights - project.exported.weights["main"])
    assert np.linalg.norm(nested.weights - flat.weights) < 0.01 * moved
    for tier, model in nested.usable.items():
        assert nested.record.tiers[tier].head == "solved"
        np.testing.assert_allclose(model.norm, flat.usable[tier].norm, rtol=0.05, atol=0.01)
        for site in SITES:
            child = read_state(tmp_path / "nested" / site)
            written = child.as_written().usable[tier]
            assert np.array_equal(written.weights, model.weights) and np.array_equal(written.norm, model.norm)
            assert not child.owed and list((tmp_path / "nested" / site / "models").glob(f"{tier}*.onnx"))


def test_sites_with_their_own_classes_learn_although_one_has_only_narrow_devices(toy, tmp_path):
    sites = {"north": {0: "large", 1: "large"}, "south": {2: "small", 3: "small"}}
    top = trained(toy, tmp_path / "run", "rounds=8", "sites.bits=4", sites=sites, parents_keys=BOTH)
    assert [entry.devices for entry in top.record.history] == [["north", "south"]] * 8
    assert top.record.accuracy["small"] > 0.85 and top.record.history[-1].loss < top.record.history[0].loss


def test_a_sites_weight_scales_its_sums_and_its_gradient_alike(toy, tmp_path):
    """A weight of 2 must do what having each of the site's samples twice does."""
    sites = {"north": {0: "large", 1: "large"}, "south": {2: "large", 3: "large"}}
    weighted = trained(toy, tmp_path / "sites", sites=sites, parents_keys=(*BOTH, "sites.weights.north=2"))
    with SkewedTree(toy, tmp_path) as tree:
        top = tree.gateway("top", *KEYS, members=6)
        tree.fleet(top, sites["north"] | sites["south"])
        for index in (0, 1):
            tree.device(top.url, 4 + index, tier="large", data=tmp_path / f"class-{index}.npz")
        top.running.result(120)
    doubled = read_state(tmp_path / "top")
    assert weighted.record.census.counts == doubled.record.census.counts == (60, 60, 30, 30)
    np.testing.assert_allclose(weighted.fitted["round/large"], doubled.fitted["round/large"], atol=1e-3)
    np.testing.assert_allclose(weighted.weights, doubled.weights, atol=1e-4)


def test_a_child_with_an_older_client_keeps_the_parent_to_local_steps(toy, tmp_path):
    with SkewedTree(toy, tmp_path) as tree:
        port = free_port()
        child = tree.gateway("north", *KEYS, "rounds=2", members=2, parent=f"mqtt://127.0.0.1:{port}")
        tree.fleet(child, {0: "large"})
        tree.fleet(child, {1: "large"}, trainer=lambda context: sgd(context))  # Its own trainer holds it to protocol 2.
        wait_for(lambda: samples_of(child) == 60)
        top = tree.gateway("top", *KEYS, "rounds=2", "sites.weights={north=1}", members=1, port=port)
        assert top.running.result(120).rounds == 2
    record = read_state(tmp_path / "top").record
    assert record.census is None and not record.gradient_rounds and not record.traffic.sums


def test_a_child_drops_its_local_steps_for_gradient_rounds_and_then_waits_out_an_outage(toy, tmp_path):
    keys = (*KEYS, "rounds=30", "round.deadline=2", "round.report_every=0.5", "sites.weights={north=1}")
    port = free_port()
    with SkewedTree(toy, tmp_path) as tree:
        (child,) = tree.children(f"mqtt://127.0.0.1:{port}", *keys, sites={"north": SITES["north"]})
        wait_for(lambda: child.gateway.status.parent.alone >= 2)
        assert child.gateway.state.owed
        top = tree.gateway("top", *keys, "round.interval=60", members=1, port=port)
        wait_for(lambda: top.gateway.status.rounds)
        top.stop()
        top.running.result(30)
        wait_for(lambda: not child.gateway.status.parent.online)
        wait_for(lambda: child.gateway.status.note == "waiting for the parent")
        assert child.gateway.status.parent.alone == 0 and not child.gateway.state.owed
        weights = top.gateway.state.weights
    head = list(slices.tensor_places(toy.model, toy.model.tiers[0]).values())[-2]
    start = toy.exported.weights["main"]
    assert (weights != start).any() and np.array_equal(weights[head], start[head])  # Only local steps train a head.
