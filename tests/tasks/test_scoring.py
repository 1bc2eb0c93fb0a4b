import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tierfed.data import Dataset, as_dataset
from tierfed.schema import Schema
from tierfed.scoring import MAX_TALLY_BYTES, Score, Tally, tally

RNG = np.random.default_rng(0)
SENSOR = Schema(task="autoencoder", input=(1,), outputs=1, quantile=0.95)


def sent(scores, labels=None):
    """A tally as a gateway gets it, from a model whose score is its input."""
    y = np.zeros(len(scores), np.int64) if labels is None else labels
    contents = tally(SENSOR, lambda x: x, Dataset(scores.astype(np.float32)[:, None], y), batch=500).encode()
    assert len(contents) <= MAX_TALLY_BYTES
    return Tally.decode(contents)


@pytest.mark.parametrize(
    ("task", "positions"), [("next-token", "masked"), ("masked-token", "masked"), ("masked-token", "all")]
)
def test_perplexity_and_accuracy(task, positions):
    schema = Schema(task=task, input=(8,), outputs=7, positions=positions)
    data = as_dataset(RNG.integers(6, size=161), None, schema, "x")
    table = RNG.normal(0, 3, (7, 7))
    seen = []

    def predict(x):
        seen.append(x.astype(int))
        return table[seen[-1]]

    score = tally(schema, predict, data, batch=3).score(schema)
    x = np.concatenate(seen)
    assert (x == 6).any() == (task == "masked-token")
    counted = (x == 6) | (task == "next-token" or positions == "all")
    logits = table[x][counted]
    y = data.y[counted]
    assert score.perplexity == pytest.approx(F.cross_entropy(torch.tensor(logits), torch.tensor(y)).exp().item())
    assert score.accuracy == (logits.argmax(1) == y).mean()
    assert tally(schema, predict, data).score(schema).perplexity == pytest.approx(score.perplexity)


@pytest.mark.parametrize(("spread", "within"), [(0.1, 1.011), (1.5, 1.1), (12, 1.42)])
def test_the_threshold_of_a_fleet_is_the_quantile_of_all_its_scores(spread, within):
    scores = RNG.lognormal(-3, spread, 6000)
    parts = [sent(part) for part in np.split(np.sort(scores), [10, 2000])]
    total = sum(parts, Tally())
    assert total.scores == sum(reversed(parts), Tally()).scores == sent(scores).scores
    score = total.score(SENSOR)
    assert 1 <= score.threshold / np.quantile(scores, 0.95, method="inverted_cdf") <= within
    assert (score.accuracy, score.rmse) == (None, pytest.approx(scores.mean() ** 0.5))


def test_labelled_anomalies_are_scored_and_leave_the_threshold_alone():
    labels = (RNG.random(2000) < 0.3).astype(np.int64)
    scores = RNG.lognormal(labels * 0.5, 0.2)
    score = sent(scores, labels).score(SENSOR)
    assert score.threshold == pytest.approx(np.quantile(scores[labels == 0], 0.95), rel=0.025)
    assert score.accuracy == ((scores > score.threshold) == labels).mean()
    assert sent(scores, np.ones_like(labels)).score(SENSOR) == Score()


def test_the_widest_spread_of_scores_still_fits_a_message():
    scores = np.repeat([0, *2.0 ** np.arange(-120, 120, 0.25)], 2)
    assert sent(scores, np.arange(len(scores)) % 2).count == len(scores)


@pytest.mark.parametrize(
    "scores", ['{"normal":{"0":3}}', '{"normal":{"0":3,"1":-1}}', '{"detail":0,"normal":{"999":2}}', '{"detail":9}']
)
def test_an_impossible_histogram_is_refused(scores):
    with pytest.raises(ValueError):
        Tally.decode(f'{{"count":2,"scores":{scores}}}')
