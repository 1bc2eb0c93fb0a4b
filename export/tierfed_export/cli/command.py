"""The `tierfed export` command, which writes a bundle or finds what fits a board."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierfed.boards import BOARDS
from tierfed.cli import Command, add_no_cache, add_settings, collect_seldom, whole_number
from tierfed.errors import RunError, UsageError
from tierfed.util.lazy import collector_paused, needs_extra


def export(parser: ArgumentParser) -> Command:
    """Cut the job's model into tiers, and write a bundle for the gateway."""
    parser.add_argument("job", type=Path, metavar="JOB", help="the job file")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--out", type=Path, metavar="BUNDLE", help="the bundle's folder")
    goal.add_argument("--fit", choices=BOARDS, metavar="BOARD", help="find the widest model for one of: %(choices)s")
    parser.add_argument("--seconds", type=float, metavar="S", help="with --fit, the time that a round may take")
    parser.add_argument("--samples", type=whole_number(1, 10**7), metavar="N", help="with --fit, a device's samples")
    add_settings(parser)
    add_no_cache(parser)
    return _run


def _run(given: Namespace) -> None:
    collect_seldom()
    if given.fit:
        _fit(given)
    else:
        _export(given)


def _fit(given: Namespace) -> None:
    with needs_extra("export"), collector_paused():
        from tierfed.job.loader import load_job

        loaded = load_job(given.job, given.settings)

        from tierfed_export.cli.summary import print_fit
        from tierfed_export.fit import fit_board

    found = fit_board(loaded, given.fit, seconds=given.seconds, samples=given.samples)
    print_fit(found, given.fit)
    if not found.widest:
        raise RunError(f"no width of this model fits {given.fit}")


def _export(given: Namespace) -> None:
    if given.seconds is not None or given.samples:
        raise UsageError("--seconds and --samples go with --fit BOARD")
    with needs_extra("export"), collector_paused():
        from tierfed.bundle import check_destination
        from tierfed.job.loader import load_job
        from tierfed_export.cache.exports import bundle_of, schema_of
        from tierfed_export.cache.results import keeping_results
        from tierfed_export.cli.summary import print_summary

    job = load_job(given.job, given.settings)
    check_destination(given.out)
    with keeping_results(not given.no_cache):
        bundle = bundle_of(job, schema_of(job), lambda step: print(step, file=sys.stderr))
    bundle.save(given.out)
    print_summary(bundle)
    print(f"Wrote {given.out}")
