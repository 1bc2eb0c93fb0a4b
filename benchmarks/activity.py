"""Accuracy and bytes for examples/activity, on the test people: as the job stands, and uncompressed.

Finished runs are kept in --out, so an interrupted benchmark resumes.
"""

from datasets import DATA, require
from runs import files, heading, options, row, run, side_by_side, spread
from tierfed_broker import Status

JOB = "activity/job.toml"
SEEDS = 3
VARIANTS = {"compressed": [], "uncompressed": ["compress.density=1.0", "compress.bits=32"]}


def figures(status: Status) -> dict[str, float]:
    traffic = status.traffic
    total = status.bytes_up + status.bytes_down
    parts = {
        "Updates": traffic.updates,
        "Norm statistics": traffic.norm,
        "Census and head sums": traffic.sums,
        "Reports": traffic.reports,
        "Weights": traffic.weights,
        "Card and graphs": traffic.graphs,
        "Finished models": traffic.models,
    }
    parts |= {"Other messages": total - sum(parts.values()), "All bytes, both ways": total}
    scores = {f"Accuracy of {tier}, %": 100 * accuracy for tier, accuracy in status.accuracy.items()}
    return scores | {f"{name}, kB": size / 1e3 for name, size in parts.items()}


def main() -> None:
    out = options(__doc__, "activity").parse_args().out
    require("har")
    data = DATA / "har"
    with side_by_side() as pool:
        started = {
            name: [
                pool.submit(run, JOB, [*files(data), f"seed={seed}", *settings], out / f"{name}-{seed}")
                for seed in range(SEEDS)
            ]
            for name, settings in VARIANTS.items()
        }
    runs = {name: [figures(seed.result()) for seed in seeds] for name, seeds in started.items()}
    heading("", *map(str.capitalize, runs))
    for figure in runs["compressed"][0]:
        row(figure, *(spread([seed[figure] for seed in seeds]) for seeds in runs.values()))


if __name__ == "__main__":
    main()
