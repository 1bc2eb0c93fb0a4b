"""`tierfed agent`, `tierfed doctor` and `tierfed profile`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from tierfed.cli import Command, add_json, add_service_options, run_as_service, whole_number
from tierfed.errors import UsageError
from tierfed.util import watchdog
from tierfed.util.allocator import tune_allocator
from tierfed.util.lazy import needs_extra


def agent(parser: ArgumentParser) -> Command:
    """Join a fleet, and train on this device's data."""
    _add_agent_options(parser, state_required=True)
    return _agent


def _add_agent_options(parser: ArgumentParser, state_required: bool) -> None:
    """Add the options that `tierfed agent` and `tierfed doctor` share."""
    add = parser.add_argument
    url = os.environ.get("TIERFED_MQTT")
    meaning = "from `tierfed enroll`, with the id, URL and site; by default $TIERFED_CREDENTIALS"
    add("--credentials", type=Path, default=os.environ.get("TIERFED_CREDENTIALS") or None, metavar="FILE", help=meaning)
    add("--mqtt", default=url, metavar="URL", help="the MQTT server; by default $TIERFED_MQTT, or this machine's")
    add("--id", help="this device's name, unique in the fleet")
    add("--data", type=Path, metavar="FILE", help="a .npz or .csv file, or a folder; recorded samples count too")
    add("--state", type=Path, required=state_required, metavar="DIR", help="a folder for what the agent must remember")
    add("--tier", metavar="NAME", help="this device's tier, in place of the widest that it can afford")
    meaning = "decline a job with less protection than this, such as masking, noise=1.5 or masking,epsilon=8"
    add("--require", metavar="PROTECTION", help=meaning)
    meaning = "accept this protection, such as none, though the device has had a stronger one"
    add("--allow", metavar="PROTECTION", help=meaning)
    add("--profile", metavar="BOARD", help="a board's name, or a file from `tierfed profile`")
    add("--battery-file", type=Path, metavar="FILE", help="a file that holds the battery's percentage")
    add("--battery-command", metavar="COMMAND", help="a command that prints the battery's percentage")
    add("--memory", type=whole_number(1, 10**7), metavar="MB", help="keep the whole process within this")
    add("--threads", type=whole_number(1, 256), default=1, metavar="N", help="threads for training; by default 1")
    add("--provider", action="append", metavar="NAME", help="an onnxruntime provider; repeat it, best first")
    add("--keepalive", type=whole_number(1, 65535), default=30, metavar="SECONDS", help="for MQTT; by default 30")
    seconds = partial(add, type=whole_number(1, 10**9), metavar="SECONDS")
    seconds("--awake", help="sleep between wake-ups, and stay connected for at most this long in each")
    seconds("--period", help="with --awake, the least time from one wake-up to the next")
    seconds("--longest-sleep", help="with --awake, the most time between wake-ups; by default a day")
    add("--once", action="store_true", help="with --awake, exit after one wake-up and print the seconds to the next")
    add_service_options(parser)


def _keep_process_small() -> None:
    """Save memory by settings for the whole process, which `Device` leaves to an application that embeds it."""
    import gc

    gc.collect()  # The parser is garbage by now, and later imports can use its place.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread for each core as it loads.
    tune_allocator()


def _agent(given: Namespace) -> None:
    _keep_process_small()
    watchdog.start()
    from tierfed_agent import Device, LinuxHardware

    memory = None if given.memory is None else given.memory * 10**6
    device = Device(
        given.mqtt,
        given.id,
        given.state,
        given.data,
        credentials=given.credentials,
        tier=given.tier,
        hardware=LinuxHardware(given.battery_file, given.battery_command, process_memory=memory),
        profile=given.profile,
        threads=given.threads,
        providers=given.provider or ["CPUExecutionProvider"],
        site=given.site,
        keepalive=given.keepalive,
        require=given.require,
        allow=given.allow,
        awake=given.awake,
        period=given.period,
        longest_sleep=given.longest_sleep,
    )
    run_as_service("tierfed_agent", device.stop)
    if not given.once:
        device.run(given.exit_when_done)
    elif seconds := device.wake_once(given.exit_when_done):
        print(round(seconds))


def doctor(parser: ArgumentParser) -> Command:
    """Prove a round trip from this device to its gateway, or say what is wrong. It takes the agent's options."""
    _add_agent_options(parser, state_required=False)
    meaning = "how long to wait for each answer; by default 10"
    parser.add_argument("--wait", type=whole_number(1, 3600), default=10, metavar="SECONDS", help=meaning)
    add_json(parser)
    return _doctor


def _doctor(given: Namespace) -> None:
    from tierfed_agent import doctor

    stages = doctor(
        given.mqtt,
        given.id,
        given.data,
        credentials=given.credentials,
        site=given.site,
        tier=given.tier,
        wait=given.wait,
        state=given.state,
        require=given.require,
        allow=given.allow,
    )
    findings = []
    for finding in stages:
        findings.append(finding)
        if finding.ok and not given.json:
            print(f"ok  {finding.stage:9} {finding.detail}", flush=True)
    if given.json:
        print(json.dumps({"ok": findings[-1].ok, "stages": [finding._asdict() for finding in findings]}))
    if not findings[-1].ok:
        raise UsageError(f"{findings[-1].stage}: {findings[-1].detail}")


def profile(parser: ArgumentParser) -> Command:
    """Measure this device, and write a profile of it."""
    add = parser.add_argument
    add(
        "bundle", type=Path, metavar="BUNDLE", help="the folder that `tierfed export` wrote; speed depends on the model"
    )
    add(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="a .toml file, for fleet.board and the agent's --profile",
    )
    add("--like", default="pi4", metavar="BOARD", help="supplies what cannot be measured; by default pi4")
    add("--power-file", type=Path, metavar="FILE", help="holds the watts drawn, such as hwmon's power1_input")
    add("--mqtt", metavar="URL", help="measure the link to this MQTT server")
    add("--credentials", type=Path, metavar="FILE", help="this device's, to measure the link to its gateway")
    add("--seconds", type=whole_number(1, 3600), default=10, metavar="N", help="how long to train; by default 10")
    add("--threads", type=whole_number(1, 256), default=1, metavar="N", help="as the agent's; by default 1")
    add("--overwrite", action="store_true", help="replace that file")
    return _profile


def _profile(given: Namespace) -> None:
    with needs_extra("agent"):
        from tierfed.boards import find_board
        from tierfed.util.atomic_write import write_atomically
        from tierfed_agent.cli import profile

    if given.out.suffix.lower() != ".toml":
        raise UsageError(f"--out is {given.out}; a profile's name ends in .toml")
    if given.out.exists() and not given.overwrite:
        raise UsageError(f"{given.out} exists; choose another name, or pass --overwrite")
    like = find_board(given.like)
    watts = partial(profile.watts_in, given.power_file) if given.power_file else None
    # Warming up adds a tenth of the time, and measuring the idle power adds a half.
    duration = given.seconds * (1.6 if watts else 1.1)
    print(f"Measuring for about {duration:.0f} s", file=sys.stderr)
    board = profile.profile(
        given.bundle,
        like,
        seconds=given.seconds,
        threads=given.threads,
        watts=watts,
        mqtt=given.mqtt,
        credentials=given.credentials,
    )
    write_atomically(given.out, board.to_toml().encode())
    print(board.to_toml(), end="")
