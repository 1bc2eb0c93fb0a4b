"""Five of 21 devices tamper with their updates, and all 21 train in each round."""

from pathlib import Path

from datasets import DATA, require
from runs import files, heading, options, row, run, side_by_side

TAMPERING = {"large": 2, "medium": 2, "small": 1}
ATTACKS = {"No tampering": 1, "Flipped": -1}
DEFENCES = {
    "The defaults": [],
    "Trimmed mean": ["server.rule=trimmed-mean", "round.quorum=5", "compress={density=1,bits=32}"],
}
COMMON = ("rounds=30", "round.devices=21", "round.evaluate_every=30")


def fleet(factor: float) -> str:
    entries = (
        f"{{board='pi5',tier='{tier}',count={count},tamper={tamper}}}"
        for tier, bad in TAMPERING.items()
        for count, tamper in ((7 - bad, 1), (bad, factor))
    )
    return f"fleet=[{','.join(entries)}]"


def cell(defence: str, factor: float, out: Path) -> str:
    settings = [*files(DATA / "har"), *COMMON, *DEFENCES[defence], fleet(factor)]
    status = run("activity/job.toml", settings, out / f"{defence} {factor}", may_fail=True)
    return " / ".join(f"{100 * (status.accuracy[tier] or 0):.1f}" for tier in TAMPERING)


def main() -> None:
    out = options(__doc__, "robustness").parse_args().out
    require("har")
    with side_by_side() as pool:
        cells = {
            defence: [pool.submit(cell, defence, factor, out) for factor in ATTACKS.values()] for defence in DEFENCES
        }
        heading("Defence", *ATTACKS)
        for defence, own in cells.items():
            row(defence, *(found.result() for found in own))


if __name__ == "__main__":
    main()
