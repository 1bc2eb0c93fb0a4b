"""Reading a job's data as the emulator would, and printing what is in it."""

from pathlib import Path

from tierfed.card import MAIN
from tierfed.data import Dataset, infer_schema, read_data
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.schema import Schema
from tierfed.util.lazy import install_line
from tierfed.util.names import printable
from tierfed_emulator.preview.counts import by_owner, holder_table
from tierfed_emulator.preview.ranges import range_table
from tierfed_emulator.preview.sentences import describe_samples, list_remarks
from tierfed_emulator.shares import data_path, device_ids, fleet_entries, share_out

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def show_data(job: Job, plot: Path) -> None:
    """Print what the job reads, and save a plot of a few samples. A group with data of its own gets the same."""
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"cannot draw {plot}; end its name with one of {', '.join(_PLOT_SUFFIXES)}")
    apart = [name for name, group in job.groups.items() if group.data]
    shares: dict[str, Dataset] = {}
    for group in (MAIN, *apart):
        own = job.for_group(group)
        keys = ["train"] if own.data.test is None else ["test"] if own.data.train is None else ["train", "test"]
        paths = {key: data_path(own, key) for key in keys}
        schema = infer_schema(own)
        parts = {key: read_data(path, schema) for key, path in paths.items()}
        if group != MAIN:
            _print([f"The group {group} has data of its own."])
        _print(describe_samples(schema))
        if group == MAIN and "train" in parts:
            shares = _shares(job, parts["train"])
        held = {name: share for name, share in shares.items() if _source_of(name, job) == group}
        for key, part in parts.items():
            _show_part(f"{key}: {paths[key]}", part, held if key == "train" else {}, schema)
        _plot(parts[keys[0]], schema, plot if group == MAIN else plot.with_stem(f"{plot.stem}-{group}"))


def plot_beside(file: Path, job: Job) -> Path:
    """Name a plot after a job's file. Within the data's own folder it is an SVG, which no reader takes for a sample."""
    sources = [job.locate(path).resolve() for path in (job.data.train, job.data.test) if path]
    is_among_data = any(map(file.resolve().is_relative_to, sources))
    return file.with_name(f"{file.stem}-samples.{'svg' if is_among_data else 'png'}")


def _shares(job: Job, data: Dataset) -> dict[str, Dataset]:
    """Share the data out as the emulator would. If that fails, say why, since the rest is still worth seeing."""
    try:
        return share_out(job, data, device_ids(job, fleet_entries(job, data)))
    except UsageError as error:
        _print([f"The emulator cannot share this data out: {error}."])
        return {}


def _source_of(device: str, job: Job) -> str:
    """Name the group from whose data a device takes its share."""
    group = job.group_of(device)
    return group if group != MAIN and job.groups[group].data else MAIN


def _show_part(title: str, data: Dataset, shares: dict[str, Dataset], schema: Schema) -> None:
    unlabelled = f", and {data.count_unlabelled():,} with no label" if data.unlabelled else ""
    _print([f"{title} has {len(data):,} samples{unlabelled}."])
    _print(holder_table("Device" if shares else "Owner", shares or by_owner(data), data, schema))
    _print(range_table(data, schema))
    _print(list_remarks(data.remarks, schema))


def _plot(data: Dataset, schema: Schema, file: Path) -> None:
    shown = data if len(data) else data.unlabelled
    if not shown:
        _print(["There are no samples to plot."])
        return
    try:
        from tierfed_emulator.preview.plots import save_plot
    except ModuleNotFoundError as error:
        _print([f"There is no plot: {install_line(error.name, 'emulator')}"])
        return
    try:
        save_plot(shown, schema, file, is_labelled=shown is data)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}; name another file with --plot") from error
    print(printable(f"A few samples are plotted in {file}"))


def _print(paragraph: list[str]) -> None:
    if paragraph:
        print(*map(printable, paragraph), "", sep="\n")
