"""The `tierfed data`, `tierfed emulate` and `tierfed compare` commands."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierfed.cli import Command, add_json, add_no_cache, add_settings, collect_seldom, whole_number
from tierfed.errors import RunError, UsageError
from tierfed.util.lazy import collector_paused, needs_extra
from tierfed_broker.cli.tracking_options import add_tracking_options


def _add_workers(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=whole_number(1, 1024), metavar="N", help="processes that train; by default one for each core")
    add("--dask", metavar="ADDRESS", help="train on this Dask cluster, such as tcp://127.0.0.1:8786")


def data(parser: ArgumentParser) -> Command:
    """Show what a job will read, and plot a few samples."""
    add = parser.add_argument
    add("job", type=Path, metavar="JOB", help="the job file")
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf; by default job-samples.png, beside job.toml")
    add_settings(parser)
    return _data


def _data(given: Namespace) -> None:
    from tierfed.job.loader import load_job
    from tierfed_emulator.preview.showing import plot_beside, show_data

    logging.getLogger("tierfed.data.reading").setLevel(logging.ERROR)  # Its remarks are listed in full.
    job = load_job(given.job, given.settings)
    show_data(job, given.plot or plot_beside(given.job, job))


def emulate(parser: ArgumentParser) -> Command:
    """Try a job on an emulated fleet."""
    add = parser.add_argument
    add("job", type=Path, metavar="JOB", help="the job file")
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("--out", type=Path, metavar="RUN", help="a folder for the run and its report; an interrupted one is resumed")
    where("--join", metavar="URL", help="or put the fleet on the MQTT server of a broker that is running")
    add("--transport", choices=("virtual", "mqtt"), help="a virtual clock (the default, without QEMU), or sockets")
    add("--overwrite", action="store_true", help="replace an earlier run in that folder")
    add("--baselines", action="store_true", help="also train on the pooled data, and on each device alone, to compare")
    add("--prefix", default="", help="with --join, the start of every device's id")
    add("--site", default="", help="with --join, the broker's --site")
    add("--credentials", type=Path, metavar="DIR", help="with --join, a folder from `tierfed enroll`")
    add_tracking_options(parser)
    _add_workers(parser)
    add_settings(parser)
    add_no_cache(parser)
    add_json(parser)
    return _emulate


def _emulate(given: Namespace) -> None:
    collect_seldom()
    with needs_extra("emulator"), collector_paused():
        from tierfed.job.loader import load_job
        from tierfed_broker.cli.progress import ProgressLines
        from tierfed_broker.cli.status_table import print_status
        from tierfed_emulator import emulation
        from tierfed_emulator.baselines.results import StatusWithBaselines
        from tierfed_emulator.baselines.summary import print_baselines
        from tierfed_export.cache.results import keeping_results

    with_out = ("dask", "workers", "json", "overwrite", "baselines", "tensorboard", "mlflow")
    other_mode = with_out if given.join else ("prefix", "site", "credentials")
    for option in other_mode:
        if getattr(given, option):
            raise UsageError(f"--{option} goes with {'--out' if given.join else '--join'}")
    job = load_job(given.job, given.settings)
    if given.join:
        logging.getLogger("tierfed_agent").setLevel(logging.INFO)
        emulation.join(job, given.join, prefix=given.prefix, site=given.site, credentials=given.credentials)
        return
    print(f"Reading the data and exporting the tiers of {job.name}", file=sys.stderr)
    logging.getLogger("tierfed_emulator.baselines").setLevel(logging.INFO)
    logging.getLogger("tierfed_export.pretrained").setLevel(logging.INFO)
    with keeping_results(not given.no_cache):
        status = emulation.emulate(
            job,
            given.out,
            transport=given.transport,
            overwrite=given.overwrite,
            baselines=given.baselines,
            workers=given.workers,
            dask=given.dask,
            progress=ProgressLines(),
            tensorboard=given.tensorboard,
            mlflow=given.mlflow,
        )
    if given.json:
        print(status.to_json())
    else:
        print_status(status, given.out)
        if isinstance(status, StatusWithBaselines):
            print_baselines(status.baselines)
        print(f"The report is {given.out / emulation.REPORT}")
    if status.phase == "failed":
        raise RunError(f"the job stopped after {status.rounds} of {status.rounds_planned} rounds: {status.note}")


def compare(parser: ArgumentParser) -> Command:
    """Set runs or policies side by side, over seeds."""
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="JOB_OR_RUN", help="job files to emulate, and folders of runs")
    add(
        "--out",
        type=Path,
        default=Path("comparison"),
        metavar="DIR",
        help="for the page and new runs; by default comparison",
    )
    policy = "a name and its settings, such as --policy oort round.selection=oort; repeat it"
    add("--policy", nargs="+", action="append", default=[], metavar=("NAME", "KEY=VALUE"), help=policy)
    add("--seeds", type=whole_number(1, 100), default=3, metavar="N", help="runs of each job and policy; by default 3")
    add("--target", type=float, metavar="ACCURACY", help="count costs until the widest tier has this, such as 0.85")
    _add_workers(parser)
    add_settings(parser)
    add_no_cache(parser)
    add_json(parser)
    return _compare


def _compare(given: Namespace) -> None:
    collect_seldom()
    with needs_extra("emulator"), collector_paused():
        from tierfed_emulator.comparison import running
        from tierfed_emulator.comparison.showing import PAGE, print_comparison
        from tierfed_export.cache.results import keeping_results

    policies = {words[0]: words[1:] for words in given.policy}
    if len(policies) < len(given.policy):
        raise UsageError("two policies have the same name; give each its own")
    if unnamed := next((name for name in policies if "=" in name), None):
        raise UsageError(f"a policy starts with its name, as in --policy mine {unnamed}")
    with keeping_results(not given.no_cache):
        found = running.compare(
            given.sources,
            given.out,
            policies=policies,
            settings=given.settings,
            seeds=given.seeds,
            target=given.target,
            workers=given.workers,
            dask=given.dask,
            progress=lambda line: print(line, file=sys.stderr),
        )
    if given.json:
        print(json.dumps(found.to_dict()))
    else:
        print_comparison(found)
        print(f"The page is {given.out / PAGE}")
