"""The baselines as a person reads them, in the terminal and in the report."""

from tierfed.scoring.metric import Metric
from tierfed_broker.cli.status_table import plain_console, print_rows
from tierfed_emulator.baselines.results import Alone, Baselines


def print_baselines(baselines: Baselines | None) -> None:
    """Print the table of baselines with its notes, or why there is none."""
    console = plain_console()
    if baselines is None:
        console.print("There are no baselines, since the fleet did not finish")
        return
    console.print(f"What federating buys. {heading(baselines)}", soft_wrap=True)
    print_rows(rows(baselines))
    console.print("\n".join(notes(baselines)), soft_wrap=True)


def heading(baselines: Baselines) -> str:
    """Say what the scores are, and on which samples."""
    samples = "test samples" if baselines.scored_on == "test" else "samples that all the devices hold out"
    direction = "; lower is better" if baselines.metric == "rmse" else ""
    return f"{baselines.measure.heading} on the {baselines.samples:,} {samples}{direction}."


def rows(baselines: Baselines) -> list[dict[str, str]]:
    """Return a row for each tier, with the fleet between its two baselines."""
    metric = baselines.measure
    return [
        {
            "Tier": name,
            "Alone": _show(tier.alone.mean if tier.alone else None, metric),
            "Range alone": _range(tier.alone, metric),
            "Fleet": _show(tier.fleet, metric),
            "Pooled": _show(tier.pooled, metric),
        }
        for name, tier in baselines.tiers.items()
    ]


def notes(baselines: Baselines) -> list[str]:
    """Return sentences that say how the baselines were trained, and which of them have no score."""
    lines = [
        "Alone is the mean over a tier's devices, each trained on only its own samples in every round.",
        "Pooled is trained on all the devices' samples in one place, for as many steps as the whole fleet.",
    ]
    if baselines.sampled < baselines.devices:
        lines.append(f"A seeded sample of {baselines.sampled} of the {baselines.devices:,} devices was trained alone.")
    return lines + [f"There is no score for {title}: {reason}." for title, reason in baselines.unscored.items()]


def _show(value: float | None, metric: Metric) -> str:
    return "-" if value is None else metric.show(value)


def _range(alone: Alone | None, metric: Metric) -> str:
    if alone is None:
        return "-"
    if len(alone.devices) == 1:
        return "1 device"
    return f"{metric.show(alone.min)} to {metric.show(alone.max)}, {len(alone.devices)} devices"
