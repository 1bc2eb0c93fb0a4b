"""What `tierfed export` prints about a bundle, or about what fits a board."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from tierfed.agent_memory import forward_ram
from tierfed.bundle import Bundle
from tierfed.card import FRONT, FROZEN, IDLE_AGENT_BYTES, MAIN, OFFSET, RUNTIME_BYTES, Model
from tierfed.job import Job
from tierfed.submodels.constants import travelling_size
from tierfed.workload import SMALLEST_BATCH, Descent, agent_peak, coding_for, download_bytes

if TYPE_CHECKING:  # It loads torch, which a kept export does without.
    from tierfed_export.fit import Cost, Fit

_MOST_NAMES = 40


def print_summary(bundle: Bundle) -> None:
    """Print each tier's size and costs, and the names that the data must use."""
    job = bundle.job
    schema = bundle.card.data
    table = _table("width", "parameters", "operations", "RAM", "down", "up")
    for tier in bundle.card.models[MAIN].tiers:
        up = coding_for(tier, job, job.compress.density).expected_size(tier.parameters)
        sizes = map(decimal, (agent_peak(tier, bundle.card.models[MAIN], job), download_bytes(tier, job), up))
        parameters = f"{tier.all_parameters:,}"
        table.add_row(tier.name, f"{tier.width:g}", parameters, _rounded(tier.train_operations), *sizes)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(
        f"Operations train one sample; RAM is an agent's peak at batch {job.train.batch}; down and up are per round."
    )
    _print_forward_ram(console, bundle.card.models[MAIN], job)
    _print_constants(console, bundle.card.models[MAIN])
    if front_end := bundle.card.models[MAIN].tiers[0].front_end:
        kept = f"An agent runs it once a sample, and keeps {decimal(front_end.size)} of features."
        how = kept if front_end.is_kept else "Augmentation makes an agent run it in every step."
        what = "The fixed front end, with its frozen layers," if front_end.has_weights else "The fixed front end"
        console.print(f"{what} takes {_rounded(front_end.operations)} of those operations. {how}")
    if cut := bundle.card.models[MAIN].cut:
        console.print(f"The narrow tiers are cut from the widest model, since {cut.reason}.")
        if cut.whole:
            console.print(f"These layers cannot be cut, and keep all their outputs: {_listed(cut.whole)}")
    _print_arenas(console, bundle.card.models[MAIN], job)
    if FRONT in bundle.card.models:
        _print_split(console, bundle.card.models[MAIN], bundle.card.models[FRONT])
    for name in job.groups:
        counts = ", ".join(f"{tier.name} {tier.all_parameters:,}" for tier in bundle.card.models[name].tiers)
        console.print(f"Parameters of group {name}: {counts}")
    for heading, names in (("Input columns", schema.columns), ("Labels", schema.labels)):
        if names:
            console.print(f"{heading}: {_listed(names)}")
    if schema.characters:
        console.print(f"Vocabulary: {schema.outputs:,} tokens, for the characters {schema.characters[:200]!r}")


def _print_forward_ram(console: Console, model: Model, job: Job) -> None:
    """Print what an agent of a narrow tier takes to help finish the widest, if that is clearly more than its own."""
    widest = model.tiers[0]
    forward = IDLE_AGENT_BYTES + RUNTIME_BYTES + forward_ram(widest, job.train.batch)
    if len(model.tiers) > 1 and forward > 1.1 * agent_peak(model.tiers[-1], model, job):
        console.print(f"An agent that has {decimal(forward)} also runs {widest.name} forward, to finish it.")


def _print_constants(console: Console, model: Model) -> None:
    """Print what a device fetches only once, if any tier has such weights."""
    if not any(tier.constants for tier in model.tiers):
        return
    table = _table("frozen", "offsets", "down, once")
    for tier in model.tiers:
        if constants := tier.constants:
            counts = (f"{constants.count(kind):,}" for kind in (FROZEN, OFFSET))
            table.add_row(tier.name, *counts, decimal(travelling_size(constants)))
    console.print("Before its first round at a tier, an agent also fetches the weights that never change:")
    console.print(table)


def _print_split(console: Console, model: Model, client_half: Model) -> None:
    """Print where the model is cut for split learning, and what the client half needs."""
    (tier,) = client_half.tiers
    cut_layer = model.layers[len(client_half.layers)].name
    if tier.table:
        needs = f"the C client needs {tier.arena(SMALLEST_BATCH):,} bytes."
    else:
        needs = f"only an agent can: {client_half.no_table}."
    console.print(
        f"A device that is too small for any tier runs {tier.name} up to layer {cut_layer!r}: {tier.all_parameters:,} "
        f"parameters, and {tier.cut:,} activations for each sample. At batch {SMALLEST_BATCH}, {needs}"
    )


def _print_arenas(console: Console, model: Model, job: Job) -> None:
    """Print the memory that the C client needs for each tier, or why it cannot run the model."""
    if model.no_table:
        console.print(f"The C client cannot run this model: {model.no_table}.", soft_wrap=True)
        return
    least = min(SMALLEST_BATCH, job.train.batch)
    batch = job.train.batch
    table = _table(f"batch {batch}", f"lean, batch {least}", "each further sample")
    for tier in model.tiers:
        assert tier.table
        sizes = tier.arena(batch, Descent.of(job).copies), tier.arena(least), tier.table.each
        table.add_row(tier.name, *(f"{size:,}" for size in sizes))
    console.print("Bytes of arena for the C client:")
    console.print(table)


def print_fit(fit: "Fit", board: str) -> None:
    """Print which tiers fit the board, the widest width that does, and what limits it."""
    table = _table("width", "parameters", "RAM", "seconds", "fits")
    for name, cost in fit.tiers.items():
        verdict = f"no: {' and '.join(cost.exceeds)}" if cost.exceeds else "yes"
        table.add_row(name, f"{cost.width:g}", f"{cost.parameters:,}", decimal(cost.ram), _time(cost), verdict)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(
        f"{board}: {decimal(fit.board.memory)} of RAM, and {fit.seconds:g} s for a round "
        f"on {fit.samples:,} samples at batch {fit.batch}."
    )
    console.print(table)
    console.print(f"Widest tier: {fit.tier or 'none fits'}.")
    if widest := fit.widest:
        console.print(
            f"Widest width: {widest.width:g}, with {widest.parameters:,} parameters, "
            f"{decimal(widest.ram)} and {_time(widest)} s."
        )
    beyond = fit.beyond
    if not beyond:
        console.print("Nothing limits it, up to the job's widest tier.")
        return
    limits = {
        "RAM": (decimal(beyond.ram), "lower train.batch"),
        "time": (f"{_time(beyond)} s", "lower train.epochs or train.steps"),
    }
    needs, fixes = zip(*(limits[limit] for limit in beyond.exceeds), strict=True)
    console.print(
        f"Limited by {' and '.join(beyond.exceeds)}: {'width' if widest else 'even width'} {beyond.width:g} "
        f"needs {' and '.join(needs)}. Use a smaller model, or {' and '.join(fixes)}."
    )


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("tier", overflow="fold", max_width=16)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _time(cost: "Cost") -> str:
    return f"{cost.seconds:,.1f}" if cost.seconds >= 1 else f"{cost.seconds:.2g}"


def _rounded(count: int) -> str:
    """Write a count with a metric prefix, such as `1.5 M`."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return str(count)


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMES])
    rest = len(names) - _MOST_NAMES
    return f"{shown} and {rest:,} more" if rest > 0 else shown
