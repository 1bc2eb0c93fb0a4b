"""Measuring this device, as a profile for the emulator and for its own agent."""

import platform
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from tierfed.boards import FIGURES, Board
from tierfed.card import MAIN, Card, Tier
from tierfed.data import Dataset
from tierfed.digests import digest
from tierfed.errors import RunError, UsageError
from tierfed.link.client import Inbox, Link, Server
from tierfed.link.credentials import Credentials
from tierfed.protocol.events import Packet, Tick
from tierfed.protocol.graph_check import check_graph
from tierfed.protocol.messages import MAX_STEPS, Chunk, Task, rounded
from tierfed.site.accounts import echo_name
from tierfed.training.feeds import labels_held
from tierfed.util.onnx_session import Session
from tierfed_agent.hardware.linux import LinuxHardware
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.meter import Meter
from tierfed_agent.tasks.train import sgd

ECHOES = 5
ECHO_BYTES = 32_000
ECHO_TIMEOUT = 60.0


class _Manifest(msgspec.Struct):
    """A device has no safetensors or pydantic, with which to load a whole bundle."""

    job: dict[str, Any]
    card: Card


def profile(
    bundle: Path | str,
    like: Board,
    *,
    seconds: float = 10.0,
    threads: int = 1,
    watts: Callable[[], float] | None = None,
    mqtt: str | None = None,
    credentials: Path | str | None = None,
) -> Board:
    """Train the bundle's widest tier that fits on random data. What cannot be measured is taken from `like`."""
    hardware = LinuxHardware()
    folder = Path(bundle)
    try:
        manifest = msgspec.json.decode((folder / "bundle.json").read_bytes(), type=_Manifest)
        batch = int(manifest.job["train"]["batch"])
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{folder} is not a bundle; make one with `tierfed export JOB --out FOLDER`") from error
    memory = hardware.read().memory
    tiers = manifest.card.models[MAIN].tiers
    tier = next((one for one in tiers if memory is None or one.ram(batch) <= memory), tiers[-1])
    graph = (folder / "graphs" / MAIN / f"{tier.name}.train.onnx").read_bytes()
    if digest(graph) != tier.graphs["train"].digest:
        raise UsageError(f"the bundle {folder} is damaged; copy or export it again")
    check_graph(graph)
    session = Session(graph, threads)
    found = dict[str, float]()
    if mqtt or credentials:
        server = Server.from_url(mqtt, Credentials.read(credentials) if credentials else None)
        found["link"], found["latency"] = _echo(server.spare())
    if watts:
        found["idle_watts"] = _mean_while(watts, lambda: time.sleep(seconds / 2))
    _train(manifest.card, tier, batch, session, Meter(hardware, -1, seconds / 10))  # Caches and clocks warm up.
    meter = Meter(hardware, -1, seconds)
    active = _mean_while(watts or float, lambda: _train(manifest.card, tier, batch, session, meter))
    found["speed"] = meter.usage.operations / meter.usage.seconds
    if watts:
        found["active_watts"] = max(active, found["idle_watts"])
    measured = f"measured on {platform.machine()}, {date.today()}"
    sources = dict.fromkeys(FIGURES, "an estimate, taken from another board")
    sources |= dict.fromkeys([*found, *["memory"] * (memory is not None)], measured)
    sources["speed"] += f": {tier.parameters:,} parameters, batch {batch}, threads {threads}"
    figures = msgspec.to_builtins(replace(like, sources=sources)) | {
        name: rounded(value) for name, value in found.items()
    }
    return Board(**figures | {"memory": like.memory if memory is None else memory})


def watts_in(path: Path) -> float:
    """Linux gives power in microwatts."""
    scale = 1e-6 if path.resolve().is_relative_to("/sys") else 1.0
    try:
        watts = abs(float(path.read_text(encoding="utf-8-sig").strip().rstrip("Ww").replace(",", "."))) * scale
    except ValueError:
        watts = np.nan
    if not (isfinite(watts) and watts <= 5000):
        raise UsageError(f"{path} must hold one number, the watts drawn; a file in microwatts must be in /sys")
    return watts


def _mean_while(read: Callable[[], float], work: Callable[[], None]) -> float:
    with ThreadPoolExecutor(1) as thread:
        readings = list[float]()
        running = thread.submit(work)
        while not (readings and running.done()):
            time.sleep(0.05)
            readings.append(read())
        running.result()
    return fmean(readings)


def _train(card: Card, tier: Tier, batch: int, session: Session, meter: Meter) -> None:
    """Until the meter stops it, and at a rate of zero, so that nothing can diverge."""
    rng = np.random.default_rng(0)
    schema = card.data
    empty = Dataset.empty(card.data)
    x = rng.random((batch, *empty.x.shape[1:])).astype(empty.x.dtype) * (not schema.has_tokens)
    data = Dataset(x, np.zeros((batch, *empty.y.shape[1:]), empty.y.dtype))
    task = Task(
        id="0",
        kind="train",
        model=MAIN,
        version=0,
        tier=tier.name,
        weights="",
        size=0,
        seconds=1,
        seed=0,
        batch=batch,
        reserve=0,
        steps=MAX_STEPS,
        momentum=0.9,
        clip=1,
    )
    weights = rng.normal(0, 0.05, tier.parameters).astype(np.float32)
    rows = np.arange(batch)
    labels = labels_held(schema, data)
    sgd(TaskContext(task, card.models[MAIN], schema, weights, data, rows, labels, lambda *_: session, meter))


def _echo(server: Server) -> tuple[float, float]:
    """Bytes a second and the one-way delay, from messages to itself on a topic that no gateway reads."""
    name = echo_name(server.credentials.id if server.credentials else secrets.token_hex(4))
    topics = server.topics()
    inbox = Inbox[None]()
    link = Link(server, topics, inbox.put, name=name, subscription=topics.name("down", name, "+"))

    def wait() -> None:
        if isinstance(inbox.next(link, time.monotonic() + ECHO_TIMEOUT), Tick):
            raise RunError(f"{server} did not pass on a message of up to {ECHO_BYTES:,} bytes; leave out --mqtt")

    def trip(size: int) -> float:
        began = time.monotonic()
        link.send("down", Packet(name, Chunk.KIND, bytes(size)))
        wait()
        return time.monotonic() - began

    link.open()
    try:
        wait()
        small, large = (min(trip(size) for _ in range(ECHOES)) for size in (1, ECHO_BYTES))
    finally:
        link.close()
    return 2 * ECHO_BYTES / max(large - small, large / 10), small / 2
