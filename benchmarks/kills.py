"""`kill -9` for the broker, the MQTT server, agents and C clients, on a link that repeats, delays and drops messages.

Each task adds 1 to three weights of its own, of which an update carries two, so the rest passes through residuals.
At the end, the model and the residuals together must hold each used task's marks once, and no others.
"""

import random
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

import marked_agent
import marked_client
import tierfed
from fleets import TIERFED, Process, free_port, listening, settings, wait_for
from runs import heading, options, row
from tierfed.bundle import Bundle
from tierfed.link.client import Link, Server
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Task, Verdict
from tierfed.protocol.topics import Topics
from tierfed_agent.storage.database import AgentStore
from tierfed_broker.state.database import read_state

AGENTS = ("agent-0", "agent-1")
C_CLIENTS = ("c-0", "c-1")
DEVICES = len(AGENTS + C_CLIENTS)
INPUTS = 32_000
DROP = 0.01
REPEAT = 0.05
DELAY = 0.03
KEYS = (
    f"round={{devices={DEVICES},quorum={DEVICES},deadline=8,report_every=0.5,report_slowdown=1,masked_rows=false}}",
    "round.weighting=equal",
    "compress={density=1e-9,min_values=2,bits=32,download_bits=32,adapt=false}",
)
MODEL = f"""
from torch import nn
def build():
    model = nn.Linear({INPUTS}, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model
"""
JOB = f"""
name = "marks"
model = {{ build = "model.py:build", input = [{INPUTS}], task = "regression", pretrained = false }}
tiers = {{ whole = 1.0 }}
train = {{ steps = 1, lr = 0.5, momentum = 0, weight_decay = 0, clip = 0 }}
"""
"""A step at this rate removes the whole error of 1 from each marked weight."""


class Meddler:
    """The gateway and the devices use different topics, and this carries messages between them, badly."""

    def __init__(self, port: int, seed: int) -> None:
        self.counts = Counter()
        self.trained = set()
        self.verdicts = {True: set(), False: set()}
        self._random = random.Random(seed)
        self._links = {}
        for site, direction in (("devices", "up"), ("gateway", "down")):
            topics = Topics(site)
            take = partial(self._take, direction)
            wanted = topics.name(direction, "+", "+")
            self._links[direction] = Link(Server("127.0.0.1", port), topics, take, name="_meddler", subscription=wanted)
        for link in self._links.values():
            link.open()

    def _take(self, direction: str, packet: object) -> None:
        if not isinstance(packet, Packet) or packet.device.startswith("_"):
            return
        if packet.kind == Task.KIND and (task := Task.decode(packet.payload)).kind == "train":
            self.trained.add(task.id)
        elif packet.kind == Verdict.KIND:
            verdict = Verdict.decode(packet.payload)
            self.verdicts[verdict.used].add(verdict.task)
        fate = self._random.choices(("dropped", "repeated", "delayed", "passed"), (DROP, REPEAT, DELAY, 0.91))[0]
        self.counts[fate] += 1
        if packet.kind not in ("report", "hello"):
            self.counts["of tasks"] += 1
        send = self._links["down" if direction == "up" else "up"].send
        if fate in ("passed", "repeated"):
            send(direction, packet)
        if fate in ("repeated", "delayed"):
            late = threading.Timer(self._random.uniform(0, 2), send, (direction, packet))
            late.daemon = True
            late.start()

    def close(self) -> None:
        for link in self._links.values():
            link.close()


def marks_bundle(out: Path) -> Path:
    """Export the job, with the agents' `data.npz` beside it."""
    from tierfed_export import export

    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    (out / "model.py").write_text(MODEL)
    (out / "job.toml").write_text(JOB)
    np.savez(out / "data.npz", x=np.zeros((12, INPUTS), np.float32), y=np.ones((12, 1), np.float32))
    export(tierfed.load_job(out / "job.toml")).save(out / "bundle")
    return out / "bundle"


def one_run(bundle: Path, client: Path, out: Path, seed: int, kills: int) -> Counter:
    """Even seeds use Mosquitto, and odd ones the embedded server, which dies with its broker."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    rng = random.Random(seed)
    port = free_port()
    counts = Counter()
    url = f"mqtt://127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(name: str, *command: object) -> Process:
            return stack.enter_context(closing(Process(out / f"{name}.log", command)))

        server = ("--listen", f"127.0.0.1:{port}") if seed % 2 else ("--mqtt", url)
        serve = [*TIERFED, "broker", bundle, "--state", out / "state", "--site", "gateway", *server, *settings(*KEYS)]
        victims = {} if seed % 2 else {"MQTT server": [start("mosquitto", "mosquitto", "-p", port)]}
        wait_for(lambda: seed % 2 or listening(port))
        broker = start("broker", *serve, *settings("forever=true", "rounds=3"))
        wait_for(lambda: listening(port))
        meddler = stack.enter_context(closing(Meddler(port, seed)))
        agent = (sys.executable, marked_agent.__file__, url)
        agents = [start(name, *agent, name, out / name, bundle.parent / "data.npz") for name in AGENTS]
        clients = [start(name, *marked_client.command(client, url, out / name)) for name in C_CLIENTS]
        victims |= {"Broker": [broker], "Agent": agents, "C client": clients}

        def tend() -> None:
            """As systemd would. What finds no server as it starts exits with 2; anything else is a crash."""
            for process in (broker, *agents, *clients):
                if process.running.poll() not in (None, 0):
                    assert process.running.returncode == 2, f"{process.command} crashed; see {out}"
                    process.start()

        for number in range(kills):
            due = meddler.counts["of tasks"] + rng.randrange(1, 150)
            wait_for(lambda due=due: tend() or meddler.counts["of tasks"] >= due)
            time.sleep(rng.uniform(0, 0.02))
            kind = list(victims)[number % len(victims)]
            (victim := rng.choice(victims[kind])).close()
            victim.start()
            counts[kind] += 1
        wait_for(lambda: tend() or len(meddler.verdicts[True]) >= DEVICES)
        broker.close()
        rounds = read_state(out / "state", model=False).record.rounds + 2
        broker.command = [*map(str, serve), *settings(f"rounds={rounds}", "forever=false"), "--exit-when-done"]
        broker.start()
        wait_for(lambda: tend() or broker.running.poll() == 0)
    return counts + meddler.counts + audit(bundle, out, meddler, rounds)


def audit(bundle: Path, out: Path, meddler: Meddler, rounds: int) -> Counter:
    state = read_state(out / "state")
    assert (state.record.phase, state.record.rounds) == ("done", rounds)
    found = DEVICES * (state.weights - Bundle.load(bundle).weights["main"])
    for name in AGENTS:
        with closing(AgentStore(out / name)) as store:
            kept = store.load()
        was_used = bool(kept.pending) and kept.pending.result.task == state.record.devices[name].last_used
        residual = kept.settled(was_used).residual
        found[residual.coordinates] += residual.values
    for name in C_CLIENTS:
        found += marked_client.residual(out / name, state.record.devices[name].last_used, INPUTS)
    assert np.allclose(found, found.round(), atol=1e-3)
    times = {task: found[marked_agent.marks(task)].round() for task in meddler.trained}
    counted = {task for task, marks in times.items() if marks.any()}
    lost = {task for task in counted | (meddler.verdicts[True] & meddler.trained) if times[task].min() < 1}
    doubled = sum(1 for marks in times.values() if marks.max() > 1) + max(0, len(counted) - DEVICES * rounds)
    return Counter(updates=len(counted), lost=len(lost) + max(0, DEVICES * rounds - len(counted)), doubled=doubled)


def main() -> None:
    parser = options(__doc__, "kills")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--kills", type=int, default=20, help="in each run")
    parser.add_argument("--at-once", type=int, default=5, help="runs side by side, since each mostly waits")
    given = parser.parse_args()
    out = given.out.resolve()
    total = Counter()
    bundle = marks_bundle(out / "job")
    client = marked_client.build(INPUTS)
    with ThreadPoolExecutor(given.at_once) as pool:
        runs = [pool.submit(one_run, bundle, client, out / str(seed), seed, given.kills) for seed in range(given.runs)]
        for seed, run in enumerate(runs):
            total += run.result()
            print(seed, dict(run.result()), file=sys.stderr)
    keys = (
        "Broker",
        "MQTT server",
        "Agent",
        "C client",
        "repeated",
        "delayed",
        "dropped",
        "updates",
        "lost",
        "doubled",
    )
    heading("Runs finished", *(f"{key} killed" if key[0].isupper() else key.capitalize() for key in keys))
    row(given.runs, *(f"{total[key]:,}" for key in keys))
    sys.exit(bool(total["lost"] or total["doubled"]))


if __name__ == "__main__":
    main()
