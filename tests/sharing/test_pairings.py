from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest

from support.projects import fleet
from tierfed import UsageError, load_job
from tierfed.job import compatibility
from tierfed.job.loader import override
from tierfed.pairings import table
from tierfed_emulator import BOARDS, emulate
from tierfed_export import export

ON = {
    compatibility.PERSONAL: "personal.share=head",
    compatibility.FEDSAK: "personal.merge=fedsak",
    compatibility.GROUPS: "groups.g={devices='a'}",
    compatibility.HEADS: "slicing.heads=per-tier",
    compatibility.SPLIT: "split.board=stm32f4",
    compatibility.SECURE: "privacy.secure_aggregation=true",
    compatibility.NOISE: "privacy.epsilon=8",
    compatibility.ASYNC: "server.mode=buffered",
    compatibility.OPTIMIZER: "server.optimizer=fedadam",
    compatibility.MOVING: "slicing.units=rolling",
    compatibility.OORT: "round.selection=oort",
    compatibility.OWN_POLICY: "round.selection=policy.py:rank",
    compatibility.SCORES: "round.selection=fedcg",
    compatibility.ROWS: "round.masked_rows=true",
    compatibility.CODECS: "compress.codec=ternary",
    compatibility.ROBUST: "server.rule=median compress.density=1",
    compatibility.SITES: "sites.weights={a=1}",
    compatibility.DRAWN: "slicing.assignment=per-round",
    compatibility.NESTED: "slicing.ordered_dropout=true",
    compatibility.FINE_TUNING: "slicing.finish=0.2",
    compatibility.WEIGHTS: "round.weighting=samples",
    compatibility.FEDNOVA: "round.weighting=fednova",
    compatibility.SHARES: "round.shares={large=0.5,small=0.5}",
    compatibility.EARLY: "round.close_at=0.8",
    compatibility.CLIPPING: "limits.clip=3",
    compatibility.CURVATURE: "compress.curvature=3",
    compatibility.FEEDBACK: "compress.error_feedback=true",
    compatibility.HOLDOUT: "data.holdout=0.1",
    compatibility.TARGET: "target=0.9",
}


FEATURES = (*compatibility.CAPABILITIES, *compatibility.OTHERS)
IN_THE_GRAPHS = {
    compatibility.PERSONAL: ON[compatibility.PERSONAL],
    compatibility.FEDSAK: ON[compatibility.FEDSAK],
    compatibility.GROUPS: "groups.g={devices='pi4-0'}",
    compatibility.HEADS: ON[compatibility.HEADS],
    compatibility.SPLIT: "model.build=model.py:conv split.cut=6",
}
"""The features that need an export of their own, with the settings under which they are run."""
MAIN_FEATURES = (
    *(compatibility.SECURE, compatibility.NOISE, compatibility.ASYNC, compatibility.ROBUST, compatibility.OPTIMIZER),
    *(compatibility.MOVING, compatibility.FINE_TUNING, compatibility.EARLY, compatibility.SCORES, compatibility.CODECS),
)
"""Each capability is run with each of these that the table allows. The other pairs are only loaded, to save time."""
RUNNABLE = [
    (capability, other)
    for capability, other in combinations(FEATURES, 2)
    if capability in compatibility.CAPABILITIES
    and other in MAIN_FEATURES
    and not compatibility.reason_against(capability, other)
]


def test_every_feature_has_a_setting_here():
    assert set(ON) == set(FEATURES)


@pytest.fixture(scope="module")
def bundles():
    """The exports so far, by their settings."""
    return {}


@pytest.mark.parametrize("pair", RUNNABLE, ids=lambda pair: f"{pair[0].title} with {pair[1].title}")
def test_a_pair_that_the_table_allows_trains(toy, tmp_path, bundles, pair):
    """Five devices train for two rounds. In a split job, one of them is too small for any tier."""
    exported = tuple(setting for feature in pair for setting in IN_THE_GRAPHS.get(feature, "").split())
    if exported not in bundles:
        bundles[exported] = export(load_job(toy.job_file, exported))
    settings = [setting for feature in pair for setting in (ON | IN_THE_GRAPHS)[feature].split()]
    is_split = compatibility.SPLIT in pair
    last = "board='tiny'" if is_split else "board='pi4',tier='small'"
    devices = fleet("board='pi4',tier='large',count=3", "board='pi4',tier='small'", last)
    job = load_job(toy.job_file, [devices, "rounds=2", "round.devices=5", "train.steps=2", *settings])
    assert all(feature.used(job) for feature in pair)
    boards = BOARDS | {"tiny": replace(BOARDS["pi4"], memory=24_000)}
    bundle = replace(bundles[exported], job=job)
    status = emulate(job, tmp_path / "run", bundle=bundle, boards=boards, workers=1, report=False)
    assert (status.phase, status.rounds, status.rounds_failed, status.refused) == ("done", 2, 0, 0), status.note
    assert [device.error for device in status.devices.values()] == [None] * 5
    least = {compatibility.ASYNC: 3, compatibility.EARLY: 4}.get(pair[1], 5)  # Those two do not wait for all.
    assert all(len(entry.devices) >= least for entry in status.history)
    assert any(device.split for device in status.devices.values()) == is_split


@pytest.mark.parametrize("capability", compatibility.CAPABILITIES, ids=lambda feature: feature.title)
def test_a_pair_loads_unless_the_table_says_why_not(toy, capability):
    assert override(toy.exported.job, [ON[capability]]) == load_job(toy.job_file, [ON[capability]])
    for other in set(FEATURES) - {capability}:
        settings = [ON[capability], *ON[other].split()]
        if reason := compatibility.reason_against(capability, other):
            with pytest.raises(UsageError, match=reason):
                load_job(toy.job_file, settings)
        else:
            assert other.used(load_job(toy.job_file, settings))


def test_the_manuals_table_is_the_generated_one():
    assert table() in (Path(__file__).parents[2] / "docs/combining.md").read_text()
