from pathlib import Path

import pytest

from tierfed import UsageError, load_job, pairings
from tierfed.jobfile import override

ON = {
    pairings.PERSONAL: "personal.share=head",
    pairings.FEDSAK: "personal.merge=fedsak",
    pairings.GROUPS: "groups.g={devices='a'}",
    pairings.HEADS: "slicing.heads=per-tier",
    pairings.SPLIT: "split.board=stm32f4",
    pairings.SECURE: "privacy.secure_aggregation=true",
    pairings.NOISE: "privacy.epsilon=8",
    pairings.ASYNC: "server.mode=buffered",
    pairings.OPTIMIZER: "server.optimizer=fedadam",
    pairings.MOVING: "slicing.units=rolling",
    pairings.OORT: "round.selection=oort",
    pairings.OWN_POLICY: "round.selection=policy.py:rank",
    pairings.SCORES: "round.selection=fedcg",
    pairings.ROWS: "round.masked_rows=true",
    pairings.CODECS: "compress.codec=ternary",
    pairings.ROBUST: "server.rule=median compress.density=1",
    pairings.SITES: "sites.weights={a=1}",
    pairings.DRAWN: "slicing.assignment=per-round",
    pairings.NESTED: "slicing.ordered_dropout=true",
    pairings.FINISHING: "slicing.finish=0.2",
    pairings.WEIGHTS: "round.weighting=samples",
    pairings.FEDNOVA: "round.weighting=fednova",
    pairings.SHARES: "round.shares={large=0.5,small=0.5}",
    pairings.EARLY: "round.close_at=0.8",
    pairings.CLIPPING: "limits.clip=3",
    pairings.CURVATURE: "compress.curvature=3",
    pairings.FEEDBACK: "compress.error_feedback=true",
    pairings.HOLDOUT: "data.holdout=0.1",
    pairings.TARGET: "target=0.9",
}


@pytest.mark.parametrize("capability", pairings.CAPABILITIES, ids=lambda feature: feature.title)
def test_a_pair_loads_unless_the_table_says_why_not(toy, capability):
    assert override(toy.exported.job, [ON[capability]]) == load_job(toy.job_file, [ON[capability]])
    for other in {*pairings.CAPABILITIES, *pairings.OTHERS} - {capability}:
        settings = [ON[capability], *ON[other].split()]
        if reason := pairings.reason_against(capability, other):
            with pytest.raises(UsageError, match=reason):
                load_job(toy.job_file, settings)
        else:
            assert other.used(load_job(toy.job_file, settings))


def test_the_manuals_table_is_the_generated_one():
    assert pairings.table() in (Path(__file__).parents[2] / "docs/combining.md").read_text()
