"""Choosing each side's settings on validation data, with no network. Trials are kept, so tuning resumes."""

import json
import os
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from runs import heading, row
from search import Choice, described
from tierfed_emulator import emulate
from versus.scenarios import HERE, Scenario
from versus.sides import flower_environment

SEED = 100
STRATEGIES = (
    {"strategy": "FedAvg"},
    {"strategy": "FedProx", "proximal_mu": 0.1},
    {"strategy": "FedAvgM", "server_momentum": 0.7},
    {"strategy": "FedAdam", "eta": 0.03, "tau": 0.001},
    {"strategy": "FedYogi", "eta": 0.01, "tau": 0.001},
)
NORMS = ({}, {"norm": "group"})
"""Group norm in place of batch norm is the usual remedy for skew (Hsieh and others, 2020)."""


def flower_trial(programs: Path, scenario: Scenario, out: Path) -> float:
    environment = os.environ | flower_environment(programs, out) | {"OMP_NUM_THREADS": "1"}
    with (out / "trial.log").open("w") as log:
        command = [programs / "python", HERE / "long_lived.py", out, "trial"]
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
    result = json.loads((out / "result.json").read_text())
    assert result["updates"] == scenario.devices * scenario.rounds, f"some devices failed; see {log.name}"
    return result["accuracy"]


def tierfed_trial(scenario: Scenario, out: Path) -> float:
    train, _ = scenario.parts(True)
    np.savez(out / "train.npz", **train | {"device": scenario.deal(train, scenario.devices)})
    keys = ("data.train=train.npz", "data.test=test.npz", f"fleet=[{{board='server',count={scenario.devices}}}]")
    status = emulate(scenario.job(out, SEED, *keys), out / "run", workers=1, report=False)
    return status.accuracy["whole"] or 0.0


def tune(programs: Path, scenario: Scenario, out: Path) -> None:
    """Print each trial and each side's best. Both sides try the same rates.

    Under skew tierfed's gradient rounds have no rate. Flower then chooses its norm, its strategy and its rate in turn.
    """
    scenario = replace(scenario, rounds=scenario.trial_rounds)
    kept = out / "trials.json"
    scores = json.loads(kept.read_text()) if kept.exists() else {}

    def best(side: str, trial: Callable[[Scenario, Path], float], choices: Iterable[Choice]) -> Choice:
        def score(choice: Choice) -> float:
            key = json.dumps([side, scenario.devices, scenario.rounds, choice], sort_keys=True)
            if key not in scores:
                varied = replace(scenario, **{side: choice})
                varied.lay_out(out / "trial", SEED, validate=True)
                scores[key] = trial(varied, out / "trial")
                kept.write_text(json.dumps(scores))
            row(side, described(choice) or "defaults", f"{100 * scores[key]:.1f}")
            return scores[key]

        return max(choices, key=score)

    def best_for_flower(choices: Iterable[Choice]) -> Choice:
        return best("flower", lambda varied, folder: flower_trial(programs, varied, folder), choices)

    heading(scenario.title, "Settings", "Validation accuracy, %")
    rates = [{"lr": rate} for rate in scenario.rates]
    theirs = STRATEGIES[0] | rates[0]
    if scenario.is_skewed:
        theirs = best_for_flower(theirs | norm for norm in NORMS)
        theirs = best_for_flower(theirs | strategy for strategy in STRATEGIES)
    theirs = best_for_flower(theirs | rate for rate in rates)
    ours = best("tierfed", tierfed_trial, [{}] if scenario.is_skewed else rates)
    print(f"\nFor versus/scenarios.py: flower={theirs}, tierfed={ours}")
