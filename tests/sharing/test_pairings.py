from pathlib import Path

import pytest

from tierfed import UsageError, load_job
from tierfed.job import compatibility
from tierfed.job.loader import override
from tierfed.pairings import table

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
    compatibility.FINISHING: "slicing.finish=0.2",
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


@pytest.mark.parametrize("capability", compatibility.CAPABILITIES, ids=lambda feature: feature.title)
def test_a_pair_loads_unless_the_table_says_why_not(toy, capability):
    assert override(toy.exported.job, [ON[capability]]) == load_job(toy.job_file, [ON[capability]])
    for other in {*compatibility.CAPABILITIES, *compatibility.OTHERS} - {capability}:
        settings = [ON[capability], *ON[other].split()]
        if reason := compatibility.reason_against(capability, other):
            with pytest.raises(UsageError, match=reason):
                load_job(toy.job_file, settings)
        else:
            assert other.used(load_job(toy.job_file, settings))


def test_the_manuals_table_is_the_generated_one():
    assert table() in (Path(__file__).parents[2] / "docs/combining.md").read_text()
