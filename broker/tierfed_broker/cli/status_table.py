"""A status as a person reads it: progress while a job runs, and tables afterwards."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from tierfed.scoring import Score
from tierfed.scoring.figures import HEADINGS, class_rows, figures
from tierfed_broker.gateway.job_changes import describe
from tierfed_broker.state.privacy_ledger_file import how_to_recover
from tierfed_broker.status import DeviceStatus, Forecast, Status, TierStatus

MOST_DEVICES = 200
MOST_CHANGES = 10
_CONSEQUENCES = {
    "not pooled": ". It trains, but does not count in norm statistics or thresholds",
    "kept out": ". It is kept out until that is mended",
    "overruled": ". It counts in full, by an order",
}
log = logging.getLogger(__name__)


def _console(stderr: bool = False) -> Console:
    """Names and reasons come from users and devices, and stay plain text."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


class ProgressLines:
    """Prints a line to standard error for each round, and whenever the gateway waits or turns to other work."""

    def __init__(self, logged: bool = False) -> None:
        """If `logged`, the lines go to the log instead, with their figures beside them."""
        self._console = None if logged else _console(stderr=True)
        self._rounds: int | None = None
        self._version: int | None = None
        self._note: str | None = None

    def __call__(self, status: Status) -> None:
        if self._rounds is None and status.rounds:
            self._print(f"Resuming after round {status.rounds}")
        elif self._rounds is not None and status.rounds > self._rounds:
            last = status.history[-1]
            total = str(status.rounds_planned)
            loss = "" if last.loss is None else f"  loss {last.loss:.3f}"
            scores = "".join(f"  {tier} {score}" for tier in status.tiers if (score := _brief(status, tier)))
            if scores and status.measure.name not in ("accuracy", "rmse"):
                scores = f"  {status.measure.title}:{scores}"
            count = last.round if status.forever or status.parent else f"{last.round:>{len(total)}}/{total}"
            line = f"round {count}  {len(last.devices)} devices"
            facts = {"round": last.round, "devices": len(last.devices), "loss": last.loss, "accuracy": status.accuracy}
            spent = f"  epsilon {status.privacy.epsilon:.3g}" if status.privacy else ""
            self._print(line + loss + scores + spent, **facts)
        if status.phase not in ("done", "failed") and status.note and status.note != self._note:
            self._print(status.note[0].upper() + status.note[1:])
        if status.versions and self._version not in (None, status.versions[-1].round):
            promoted = [name for name, one in status.versions[-1].tiers.items() if not one.held_back]
            for line in [f"Promoted {', '.join(promoted)}"] * bool(promoted and status.forever) + _held_back(status):
                self._print(line)
        self._version = status.versions[-1].round if status.versions else 0
        if status.phase == "done" and self._note != "done":
            self._print("The job is done")
        self._rounds = status.rounds
        self._note = "done" if status.phase == "done" else status.note

    def _print(self, line: str, **facts: object) -> None:
        if self._console:
            self._console.print(line, soft_wrap=True)
        else:
            log.info("%s", line, extra={"facts": facts})


def print_status(status: Status, folder: Path) -> None:
    console = _console()
    traffic = status.traffic
    planned = "" if status.forever or status.parent else f" of {status.rounds_planned}"
    lines = [f"{status.name}: {status.phase}, {status.rounds}{planned} rounds"]
    lines += [status.note] if status.note else []
    energy = "" if status.joules is None else f", {status.joules:,.1f} J"
    lines.append(f"{status.seconds:,.1f} s{energy}, {decimal(status.bytes_up)} up, {decimal(status.bytes_down)} down")
    if status.battery_joules:
        lines.append(f"Training and radio took {status.battery_joules:,.1f} J from batteries")
    if reached := status.entry(status.reached or 0):
        lines.append(f"Round {reached.round} reached the target, after {reached.seconds:,.1f} s")
    if parent := status.parent:
        alone = f", {parent.alone} rounds alone" * bool(parent.alone)
        lines.append(f"A child of {parent.server}: {'in touch' if parent.online else 'out of touch'}{alone}")
    if status.forecast and status.phase != "failed":
        lines.append(f"To go{' in this cycle' * status.forever}: about {_to_go(status.forecast)}")
    if traffic.updates:
        ratio = traffic.updates_float32 / traffic.updates
        lines.append(f"Updates took {decimal(traffic.updates)}" + f", 1/{ratio:.0f} of float32" * (ratio >= 2))
    if traffic.activations:
        lines.append(f"Split learning exchanged {decimal(traffic.activations)}")
    if traffic.keys:
        lines.append(f"Secure aggregation's keys and shares took {decimal(traffic.keys)}")
    if spent := status.privacy:
        terms = f", with noise {spent.noise:g} and a bound of {spent.clip:g}" if spent.noise else ""
        lines.append(f"Privacy: epsilon {spent.epsilon:.3g} of {spent.budget:g} spent at delta {spent.delta:g}{terms}")
        if spent.lost:
            lines.append(f"More may have been spent: {how_to_recover(folder)}")
    lines += describe(status.settings.changes[-MOST_CHANGES:], status.settings.in_force)
    if status.scored_by:
        lines.append(
            "Scores are on "
            + ("the test data" if status.scored_by == "gateway" else "samples held out on the devices")
            + f", and models are compared by {status.measure.title}"
        )
    if status.refused or status.rounds_failed:
        lines.append(f"Messages refused: {status.refused}. Attempts without a quorum: {status.rounds_failed}")
    if status.dropped or status.clipped:
        lines.append(f"Messages dropped unread: {status.dropped}. Updates clipped: {status.clipped}")
    lines += [f"{name} is in quarantine: {one.quarantine}" for name, one in status.devices.items() if one.quarantine]
    lines += suspicions(status)
    if len(status.versions) > 1:
        lines.append(f"Versions kept: rounds {', '.join(str(one.round) for one in status.versions)}")
    lines += _held_back(status)
    console.print("\n".join(lines), soft_wrap=True)
    console.print(_tiers(status, folder))
    _print_classes(console, status)
    if len(status.devices) > MOST_DEVICES:
        console.print(f"The first {MOST_DEVICES} of {len(status.devices):,} devices; --json has them all")
    if status.devices:
        console.print(_devices(status))
    for name, device in list(status.devices.items())[:MOST_DEVICES]:
        if device.report.problem:  # In full, since the table would fold a path or an option that must be copied.
            console.print(f"{name} cannot train: {device.report.problem}", soft_wrap=True)
        if device.error and device.error not in (device.reason, device.report.problem):
            console.print(f"{name}'s last error: {device.error}", soft_wrap=True)


def print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row.values())
    _console().print(table)


def _held_back(status: Status) -> list[str]:
    tiers = status.versions[-1].tiers.items() if status.versions else ()
    return [f"{name} of round {one.round} is not handed out: {one.held_back}" for name, one in tiers if one.held_back]


def _to_go(forecast: Forecast) -> str:
    energy = "" if forecast.joules is None else f", {forecast.joules:,.0f} J"
    return f"{forecast.rounds} rounds, {forecast.seconds:,.0f} s{energy}"


def _table(*headings: str, numbers: tuple[int, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        last = index == len(headings) - 1
        table.add_column(heading, justify="right" if index in numbers else "left", no_wrap=not last, overflow="fold")
    return table


def score_of_file(tier: TierStatus) -> Score:
    """Return the score of the tier's model in `models/`, or while there is none that of its newest."""
    return tier.score if tier.promoted is None else tier.promoted_score


def _brief(status: Status, tier: str) -> str:
    score = status.tiers[tier].score
    metric = status.measure
    value = metric.value(score)
    return next(iter(figures(score).values()), "") if value is None else metric.show(value)


def _tiers(status: Status, folder: Path) -> Table:
    rows = [(name, *row) for name in status.tiers for row in _models_of(status, name, folder)]
    known = {heading for _, score, _ in rows for heading in figures(score)} - {"Baseline"}
    shown = [heading for heading in HEADINGS if heading in known] or ["Accuracy"]
    table = _table("Tier", "Width", "Parameters", *shown, "Model", numbers=tuple(range(1, 3 + len(shown))))
    for name, score, model in rows:
        tier = status.tiers[name]
        cells = (figures(score).get(heading, "-") for heading in shown)
        table.add_row(name, f"{tier.width:g}", f"{tier.parameters:,}", *cells, model)
    return table


def _models_of(status: Status, name: str, folder: Path) -> list[tuple[Score, str]]:
    """Return each of a tier's models that is worth a row, with its own score."""
    tier = status.tiers[name]
    file = str(folder / "models" / f"{name}.onnx")
    if status.personal:
        rows = [(tier.score, "each device keeps its own")]
    elif tier.promoted is not None:
        rows = [(tier.promoted_score, file if tier.promoted == status.rounds else f"{file} (round {tier.promoted})")]
        if tier.scored and tier.scored > tier.promoted:
            rows.append((tier.score, f"round {tier.scored}, not promoted"))
    elif status.phase not in ("done", "failed"):
        rows = [(tier.score, f"written when the {'cycle' if status.forever else 'job'} ends")]
    elif tier.version:
        rows = [(tier.score if tier.scored == tier.version else Score(), f"{file}, not handed out")]
    else:
        rows = [(Score(), "none: no device of this width or wider gave norm statistics" if status.rounds else "none")]
    if tier.first_score and tier.scored:
        rows.append((tier.first_score, "the checkpoint, before round 1"))
    return rows


def _print_classes(console: Console, status: Status) -> None:
    name, tier = next(iter(status.tiers.items()))
    score = score_of_file(tier)
    if score.baseline is not None:
        console.print(f"Always giving the commonest answer would have an accuracy of {score.baseline:.1%}")
    if status.classes and (rows := class_rows(score, status.classes)):
        console.print(f"By class, for {name}:")
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in rows[0]:
            table.add_column(heading, justify="left" if heading == "Class" else "right", overflow="fold")
        for row in rows:
            table.add_row(*row.values())
        console.print(table)


def suspicions(status: Status) -> list[str]:
    """Return a sentence for each device that looks wrong."""
    suspects = [(name, device) for name, device in status.devices.items() if device.suspect and not device.quarantine]
    return [f"{name} is suspect: {device.suspect}{consequence(device)}" for name, device in suspects[:MOST_DEVICES]]


def consequence(device: DeviceStatus) -> str:
    """Return what follows from the doubt about a device, as the end of a sentence."""
    return _CONSEQUENCES.get(device.suspicion_effect or "", "")


def in_number_order(name: str) -> tuple[str, int, str]:
    return name.rstrip("0123456789"), len(name), name


def _devices(status: Status) -> Table:
    table = _table("Device", "Tier", "Power", "Samples", "Updates", "Model", "Last passed over", numbers=(3, 4))
    for name in sorted(status.devices, key=in_number_order)[:MOST_DEVICES]:
        device = status.devices[name]
        gone = not device.online and status.phase not in ("done", "failed", "stopped")
        table.add_row(
            name + (" (asleep)" if device.wakes else " (offline)") * gone,
            (device.tier or "-") + ", split" * device.split + (f", {device.group}" if device.group else ""),
            _power(device),
            f"{device.report.samples:,}",
            str(device.updates),
            next(iter(figures(device.own).values()), "own") if device.own else device.model or "-",
            f"round {device.reason_round}: {device.reason}" if device.reason else "",
        )
    return table


def _power(device: DeviceStatus) -> str:
    report = device.report
    charge = "" if report.battery is None else f"{report.battery:.0%}"
    return f"{charge} {'charging' if report.charging else 'mains' if report.mains else ''}".strip() or "unknown"
