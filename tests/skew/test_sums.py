"""The arithmetic of sums, solved heads and the gateway's step, against independent references."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss

from tierfed.card import Model, Tensor, Tier
from tierfed.errors import ProtocolError
from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import SCALES, FitSums
from tierfed.heads.layout import HeadLayout
from tierfed.heads.sampling import rows_by_class
from tierfed_broker.aggregation.muon import Muon
from tierfed_broker.aggregation.solved_heads import (
    beats_trained_head,
    calibrated_scale,
    discriminant_head,
    least_squares_head,
)

NONE_RARE = np.zeros(3, bool)


def layout(classes, features):
    return HeadLayout(
        slice(0, classes * features), slice(classes * features, classes * (features + 1)), classes, features
    )


def blobs(count=3000, seed=0, shares=(0.5, 0.3, 0.2)):
    fixed = np.random.default_rng(0)
    centres = fixed.normal(size=(3, 6))
    mixing = np.eye(6) + 0.3 * fixed.normal(size=(6, 6))
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=shares)
    return 0.7 * centres[labels] + rng.normal(size=(count, 6)) @ mixing + 1, labels


def logits(head, features):
    return features @ head[:, :-1].T + head[:, -1]


def softmax(values):
    return torch.tensor(values).softmax(1).numpy()


@pytest.mark.parametrize("by_label", [False, True])
def test_the_sums_of_any_split_are_those_of_the_pooled_data(by_label):
    features, labels = blobs()
    order = np.argsort(labels) if by_label else np.arange(len(labels))
    parts = [FeatureSums.of(features[rows], labels[rows], 3) for rows in np.array_split(order, 7)]
    within = sum((labels == label).sum() * np.cov(features[labels == label].T, bias=True) for label in range(3))
    added = sum(parts[1:], parts[0])
    as_vectors = FeatureSums.from_vector(sum(part.vector() for part in parts), layout(3, 6))
    for sums in (added, as_vectors):
        assert sums.counts.tolist() == np.bincount(labels).tolist()
        np.testing.assert_allclose(sums.means, [features[labels == label].mean(0) for label in range(3)])
        np.testing.assert_allclose(sums.scatter, within, rtol=1e-8)


@pytest.mark.parametrize(("brief", "tolerance"), [(False, 1e-6), (True, 1 / 250)])
def test_sums_survive_the_wire(brief, tolerance):
    features, labels = blobs()
    sums = FeatureSums.of(features[labels != 1], labels[labels != 1], 3)
    section = sums.encode(brief)
    back = FeatureSums.decode(section, layout(3, 6))
    assert len(section) == FeatureSums.size(layout(3, 6), 2, brief)
    np.testing.assert_allclose(back.means, sums.means, rtol=1e-6)
    np.testing.assert_allclose(back.scatter, sums.scatter, atol=tolerance * sums.scatter.max())


@pytest.mark.parametrize(
    ("place", "value"), [(0, 3.0), (0, 0.5), (1, 4.0), (1, -9.0), (2, np.nan), (8, 0.0), (24, -1.0), (30, np.inf)]
)
def test_impossible_sums_are_refused(place, value):
    section = FeatureSums.of(*blobs(), 3).encode()
    floats = np.frombuffer(section, "<f4", offset=4).copy()
    floats[place] = value
    with pytest.raises(ProtocolError):
        FeatureSums.decode(section[:4] + floats.tobytes(), layout(3, 6))
    with pytest.raises(ProtocolError):
        FeatureSums.decode(section[:place], layout(3, 6))


def test_a_wide_head_with_many_classes_has_bounded_sums_and_unfolds_exactly():
    wide = layout(1000, 1280)
    assert FeatureSums.size(wide, 1000, brief=True) < 1.1e6
    assert FeatureSums.size(wide, 10, brief=True) < 45_000
    rng = np.random.default_rng(0)
    odd = layout(4, 700)
    features = rng.normal(size=(5, 700))
    head = rng.normal(size=(4, 257))
    weights = odd.with_head(np.zeros(4 * 701, np.float32), head)
    unfolded = features @ weights[odd.weight].reshape(4, 700).T + weights[odd.bias]
    np.testing.assert_allclose(unfolded, logits(head, odd.fold(features)), atol=1e-4)


def test_the_heads_are_least_squares_and_linear_discriminant_analysis():
    features, labels = blobs()
    sums = FeatureSums.of(features, labels, 3)
    regression = LinearRegression().fit(features, np.eye(3)[labels])
    np.testing.assert_allclose(logits(least_squares_head(sums), features), regression.predict(features), atol=0.03)
    analysis = LinearDiscriminantAnalysis().fit(features, labels)
    head = discriminant_head(sums, sums.counts / sums.samples, NONE_RARE)
    np.testing.assert_allclose(softmax(logits(head, features)), analysis.predict_proba(features), atol=0.03)


def test_a_class_without_samples_is_never_the_answer_and_dead_features_do_no_harm():
    features, labels = blobs()
    features[:, 0] = 0
    sums = FeatureSums.of(features[labels < 2], labels[labels < 2], 3)
    head = discriminant_head(sums, np.array([0.5, 0.5, 0]), NONE_RARE)
    assert np.isfinite(head).all()
    assert softmax(SCALES[-1] * logits(head, features))[:, 2].max() < 1e-6


def test_the_boundary_to_a_rare_class_lies_three_deviations_from_the_common_one():
    rng = np.random.default_rng(0)
    features = np.concatenate([rng.normal(size=(5000, 1)), 12 + rng.normal(size=(50, 1))])
    sums = FeatureSums.of(features, np.repeat([0, 1], [5000, 50]), 2)
    head = discriminant_head(sums, np.array([0.5, 0.5]), np.array([False, True]))
    slope, offset = head[1] - head[0]
    assert -offset / slope == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("too_sure", [1, 5, 20])
def test_calibration_undoes_overconfidence(too_sure):
    features, labels = blobs(20000)
    true_logits = LinearDiscriminantAnalysis().fit(features, labels).decision_function(features)
    fit = FitSums.of(too_sure * true_logits, labels)
    priors = np.bincount(labels) / len(labels)
    assert fit.accuracy(priors) == pytest.approx(np.mean(true_logits.argmax(1) == labels))
    assert fit.losses(priors)[-1] == pytest.approx(log_loss(labels, softmax(SCALES[-1] * too_sure * true_logits)))
    assert too_sure * calibrated_scale(fit, priors, 6) == pytest.approx(1, abs=0.3)


def test_a_device_cannot_claim_more_right_answers_than_samples():
    rows = np.zeros((2, 10), "<f4")
    rows[0, :3] = [10, 1e6, 1e30]
    fit = FitSums.decode(rows.tobytes(), 2)
    assert fit.accuracy(np.ones(2)) == 1
    assert fit.losses(np.ones(2))[0] == 10


@pytest.mark.parametrize(
    ("counts", "skew"),
    [([[500, 500], [500, 500]], 0.0), ([[40, 0], [0, 900]], 1.0), ([[900, 100], [100, 900]], 0.64), ([[9, 0]], 0.0)],
)
def test_skew_is_how_well_the_device_tells_the_class(counts, skew):
    parts = [Census.of_device(np.array(device)) for device in counts]
    assert sum(parts[1:], parts[0]).skew == pytest.approx(skew, abs=0.002)


def test_many_small_even_devices_do_not_look_skewed():
    rng = np.random.default_rng(0)
    parts = [Census.of_device(rng.multinomial(4, [0.25] * 4)) for _ in range(250)]
    assert sum(parts[1:], parts[0]).skew < 0.05


def test_a_rare_class_gets_all_its_samples_into_the_sums():
    labels = np.repeat([0, 1], [5000, 12])
    rows = rows_by_class(labels, 64, 7)
    assert np.bincount(labels[rows]).tolist() == [32, 12]
    assert len(set(rows)) == 44
    assert rows.tolist() == rows_by_class(labels, 64, 7).tolist() != rows_by_class(labels, 64, 8).tolist()


@pytest.mark.parametrize(("scale", "bands"), [(1e-9, 1), (1e4, 1), (1, 2)])
def test_a_step_is_orthogonal_and_a_share_of_its_tensor_whatever_the_gradient(scale, bands, monkeypatch):
    monkeypatch.setattr("tierfed_broker.aggregation.muon.MOST_ROWS", 6 // bands)
    shapes = {"body": (6, 40), "weight": (2, 6), "bias": (2,)}
    tensors = tuple(Tensor(name=name, shape=shape, axes=(None,) * len(shape)) for name, shape in shapes.items())
    figures = dict.fromkeys(["norm_channels", "activations", "train_operations", "infer_operations"], 0)
    tier = Tier(name="only", width=1, groups={}, parameters=254, activation_bytes=0, graphs={}, **figures)
    model = Model(groups={}, tensors=tensors, layers=(), tiers=(tier,), head=("weight", "bias"))
    rng = np.random.default_rng(0)
    weights, change = rng.normal(size=(2, 254)).astype(np.float32)
    step = scale * change
    Muon(model, weights, 0.05, {})(step, np.ones(254, bool))
    left, _, right = np.linalg.svd(change[:240].reshape(bands, -1, 40), full_matrices=False)
    expected = 0.05 * np.sqrt(np.mean(weights[:240] ** 2) * 40) * (left @ right)
    np.testing.assert_allclose(step[:240].reshape(bands, -1, 40), expected, atol=2e-3)
    assert not step[240:].any()


@pytest.mark.parametrize(("rival_gap", "should_win"), [(1.0, False), (0.12, True)])
def test_a_solved_head_wins_only_if_it_errs_less_on_new_samples(rival_gap, should_win):
    """The rival knows the classes' true means, or only a part of the gap between them."""
    rng = np.random.default_rng(0)
    features = 64
    priors = np.array([0.5, 0.5])
    means = np.outer([-1, 1], np.full(features, 2.3 / features**0.5))
    rival = means * (np.arange(features) < rival_gap * features)

    def draw(count):
        y = np.arange(count) % 2
        return rng.standard_normal((count, features)) + means[y], y

    new_x, new_y = draw(20_000)
    wins = []
    for _ in range(20):
        x, y = draw(256)
        head = discriminant_head(FeatureSums.of(x, y, 2), priors, np.zeros(2, bool))
        solved_errors = ((new_x @ head[:, :-1].T + head[:, -1]).argmax(1) != new_y).sum()
        assert (solved_errors < ((new_x @ rival.T).argmax(1) != new_y).sum()) == should_win
        fit = FitSums.of(x @ head[:, :-1].T + head[:, -1], y)
        wins.append(beats_trained_head(fit, priors, features, ((x @ rival.T).argmax(1) == y).mean(), 60_000))
    assert wins.count(should_win) >= 16
