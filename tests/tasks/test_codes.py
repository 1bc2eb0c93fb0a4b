"""Inputs that a model looks up in a table: export finds them, leaves them unscaled, and guards the look-up."""

import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.graphs import assert_trains_as, own_module, run_graph
from tierfed.data import Dataset
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.screening.glitches import glitched
from tierfed.training.augment import add_noise
from tierfed_agent.inference.prediction import as_samples
from tierfed_export import export
from tierfed_export.model.lookups import find_lookups
from tierfed_release.usage import legend

TABLE = """
class build(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding(rows, 2)
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        return self.head(torch.cat([self.table(x[:, 1].long()), x[:, :1]], 1))
"""
WORDS = """
class build(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.table(x).mean(1))
"""


@pytest.fixture
def table_job(job_of, tmp_path):
    def make(codes, rows=None, **model):
        lines = [f"{10 + row % 2 * 4},{codes[row % len(codes)]},{row % 2}" for row in range(60)]
        (tmp_path / "train.csv").write_text("\n".join(["heat,grade,label", *lines]))
        model = {"input": [2], "classes": 2} | ({"args": {"rows": rows}} if rows else {}) | model
        return job_of(model, TABLE, data={"train": "train.csv"})

    return make


def infer(bundle, samples):
    return run_graph(bundle, "infer", x=as_samples(samples, bundle.card.data))[0]


def with_no_embedding(module, heat):
    return module.head(torch.tensor([0.0, 0.0, heat])).detach()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 2)
        self.bare = nn.Parameter(torch.randn(5, 2))
        self.chooser = nn.Linear(8, 20)
        self.register_buffer("families", torch.tensor([0, 0, 1]))

    def forward(self, x):
        codes = x.long()
        shifted = self.table(codes[:, :2] + torch.tensor([0, 10])).sum(1)
        positions = self.table(torch.arange(2)).sum(0)
        codebook = self.table(self.chooser(x).argmax(1))
        one_hot = F.one_hot(codes[:, 5], 2)
        hashed = self.table(codes[:, 2] % 20)
        family = self.table(self.families[codes[:, 6]])
        indexed = self.bare[codes[:, 4]] + self.bare.index_select(0, codes[:, 7])
        return shifted + positions + codebook + one_hot + hashed + family + indexed


def test_only_the_inputs_that_reach_a_table_without_passing_weights_are_codes():
    module = Mixed()
    before = module.table.weight.clone()
    found = {place: [(each.rows, each.offset) for each in own] for place, own in find_lookups(module, (8,)).items()}
    assert found == {0: [(20, 0)], 1: [(20, 10)], 2: [(20, None)], 4: [(5, 0)], 5: [(2, 0)], 6: [(3, 0)], 7: [(5, 0)]}
    assert module.table.weight.equal(before)


def test_numbers_that_feed_an_embedding_stay_unscaled_and_one_without_a_row_adds_nothing(table_job):
    bundle = export(table_job([0, 3, 7], rows=8))
    schema = bundle.card.data
    assert (schema.codes, schema.mean, schema.std) == ((1,), (12, 0), (2, 1))
    module = own_module(bundle)
    known, *others = infer(bundle, [[14, code] for code in (7, np.nan, -1, 8, 1e30)])
    np.testing.assert_allclose(known, module(torch.tensor([[1.0, 7.0]]))[0].detach(), atol=1e-6)
    np.testing.assert_allclose(others, 4 * [with_no_embedding(module, 1.0).numpy()], atol=1e-6)
    batch = {"x": np.float32([[14, 99], [14, np.nan]]), "y": np.int64([0, 1]), "label_mask": np.ones(2, np.float32)}
    gradient = run_graph(bundle, "train", **batch)[1]
    assert not gradient[:16].any()
    assert gradient[16:].any()


@pytest.mark.parametrize("rows", [3, 4])
def test_an_unseen_or_missing_word_starts_as_zeros_with_or_without_a_row_of_its_own(table_job, rows):
    bundle = export(table_job("HLM", rows=rows))
    module = own_module(bundle)
    known, *others = infer(bundle, [[14, "M"], [14, "XL"], [14, ""]])
    code = bundle.card.data.categories["grade"].index("M")
    np.testing.assert_allclose(known, module(torch.tensor([[1.0, code]]))[0].detach(), atol=1e-6)
    np.testing.assert_allclose(others, 2 * [with_no_embedding(module, 1.0).numpy()], atol=1e-6)


def test_a_table_that_is_too_small_is_refused(table_job):
    with pytest.raises(UsageError, match=r"'grade' has 3 categories.* has 2 rows for it; give it 4"):
        export(table_job("HLM", rows=2))
    with pytest.raises(UsageError, match=r"'grade' has codes up to 9, .* up to 7; give it 2 more"):
        export(table_job([0, 9], rows=8))


def test_columns_that_share_an_embedding_must_share_their_words(job_of, tmp_path):
    (tmp_path / "train.csv").write_text("first,second,label\ngood,day,1\nbad,night,0\n")
    with pytest.raises(UsageError, match="'first' and 'second' share the rows of one Embedding"):
        export(job_of({"input": [2], "classes": 2}, WORDS, data={"train": "train.csv"}))


def test_a_row_of_tokens_goes_straight_into_an_embedding(job_of):
    bundle = export(job_of({"input": [5], "classes": 2}, WORDS))
    tokens = np.random.default_rng(0).integers(0, 30, (6, 5))
    expected = own_module(bundle)(torch.tensor(tokens)).detach()
    np.testing.assert_allclose(infer(bundle, tokens), expected, atol=1e-6)


def test_the_zoos_classifier_of_tokens_has_tiers(job_of):
    model = {"build": "tierfed_export.zoo:words", "input": [5], "classes": 2, "args": {"vocabulary": 30}}
    bundle = export(job_of(model, tiers={"large": 0.25, "small": 0.125}))
    tokens = np.random.default_rng(0).integers(0, 30, (6, 5)).astype(np.float32)
    assert_trains_as(bundle, F.cross_entropy, tokens, np.arange(6) % 2, label_mask=np.ones(2, np.float32))


def test_the_zoos_mlp_takes_a_category_as_one_hot(table_job):
    bundle = export(table_job("HLM", build="tierfed_export.zoo:mlp"))
    words = bundle.card.data.categories["grade"]
    expanded = torch.tensor([[1.0, 0, 1, 0, 0], [-1, 0, 0, 0, 1], [0, 0, 0, 0, 1]])
    expected = own_module(bundle)[1:](expanded).detach()
    np.testing.assert_allclose(infer(bundle, [[14, words[1]], [10, "XL"], [np.nan, np.nan]]), expected, atol=1e-6)


def test_codes_get_no_noise_and_a_rare_one_is_no_glitch():
    schema = Schema(task="classification", input=(2,), outputs=2, codes=(1,), noise=0.5)
    rng = np.random.default_rng(0)
    x = rng.integers(1, 4, (100, 2)).astype(np.float32)
    x[0, 1] = 30_000
    x[1, 0] = 30_000
    assert (add_noise(schema, x, rng) != x).any(axis=0).tolist() == [True, False]
    assert np.flatnonzero(glitched(Dataset(x, np.arange(100) % 2), schema)).tolist() == [1]


def test_a_header_gives_the_codes_and_no_word_gets_out_of_its_comment():
    words = ("L", "*/ oops /*", "??/\n")
    text = legend(Schema(task="regression", input=(1,), outputs=1, columns=("grade",), categories={"grade": words}))
    assert '"L"=0' in text
    assert "Give 3 for any other word" in text
    command = ["cc", "-E", "-P", "-std=c99", "-Wall", "-Werror", "-"]
    assert not subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout.strip()
