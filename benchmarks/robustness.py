"""Five of 21 devices tamper with their updates, and all 21 train in each round."""

from statistics import fmean

from datasets import DATA
from runs import files, heading, options, row, run

TAMPERING = {"large": 2, "medium": 2, "small": 1}
ATTACKS = {"None": 1, "Flipped": -1, "Times 10": 10, "Flipped, times 10": -10}
DEFENCES = {
    "No clipping": "limits.clip=0",
    "Mean": "server.rule=mean",
    "Trimmed mean": "server.rule=trimmed-mean",
    "Median": "server.rule=median",
}
# Quarantine would take the tampering devices out of the rounds.
COMMON = ("rounds=30", "round.devices=21", "round.quorum=21", "compress={density=1,bits=32}", "limits.strikes=1000")


def fleet(factor: float) -> str:
    entries = (
        f"{{board='pi5',tier='{tier}',count={count},tamper={tamper}}}"
        for tier, bad in TAMPERING.items()
        for count, tamper in ((7 - bad, 1), (bad, factor))
    )
    return f"fleet=[{','.join(entries)}]"


def main() -> None:
    parser = options(__doc__, "robustness")
    parser.add_argument("--only", nargs="+", choices=DEFENCES, default=list(DEFENCES))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    heading("Defence", *ATTACKS)
    for defence in given.only:
        cells = []
        for factor in ATTACKS.values():
            keys = [*files(DATA / "har"), *COMMON, DEFENCES[defence], fleet(factor)]
            runs = [
                run(
                    "activity/job.toml",
                    [*keys, f"seed={seed}"],
                    given.out / f"{defence} {factor} {seed}",
                    may_fail=True,
                )
                for seed in range(given.seeds)
            ]
            scores = (fmean(status.accuracy[tier] or 0 for status in runs) for tier in TAMPERING)
            cells.append(" / ".join(f"{100 * score:.1f}" for score in scores))
        row(defence, *cells)


if __name__ == "__main__":
    main()
