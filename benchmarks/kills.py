"""`kill -9` for the broker, the MQTT server and agents, on a link that repeats, delays and drops messages.

Each task adds 1 to three weights of its own, of which an update carries two, so the rest passes through residuals.
At the end, the model and the residuals together must hold each used task's marks once, and no others.
"""

import random
import shutil
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

import marked_agent
from fleets import TIERFED, Process, free_port, linear_bundle, listening, settings, wait_for
from runs import heading, options, row
from tierfed.bundle import Bundle
from tierfed.link.client import Link, Server
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Task, Verdict
from tierfed.protocol.topics import Topics
from tierfed_agent.storage.database import AgentStore
from tierfed_broker.state.database import read_state

AGENTS = 4
INPUTS = 16_000
DROP = 0.01
REPEAT = 0.05
DELAY = 0.03
KEYS = (
    f"round={{devices={AGENTS},quorum={AGENTS},deadline=8,report_every=0.5,report_slowdown=1,masked_rows=false}}",
    "round.weighting=equal",
    "compress={density=1e-9,min_values=2,bits=32,download_bits=32,adapt=false}",
)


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


def one_run(bundle: Path, out: Path, seed: int, kills: int) -> Counter:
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
        agents = [start(f"d{n}", *agent, f"d{n}", out / f"d{n}", bundle.parent / "data.npz") for n in range(AGENTS)]
        victims |= {"Broker": [broker], "Agent": agents}

        def tend() -> None:
            """As systemd would. What finds no server as it starts exits with 2; anything else is a crash."""
            for process in (broker, *agents):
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
        wait_for(lambda: tend() or len(meddler.verdicts[True]) >= AGENTS)
        broker.close()
        rounds = read_state(out / "state", model=False).record.rounds + 2
        broker.command = [*map(str, serve), *settings(f"rounds={rounds}", "forever=false"), "--exit-when-done"]
        broker.start()
        wait_for(lambda: tend() or broker.running.poll() == 0)
    return counts + meddler.counts + audit(bundle, out, meddler, rounds)


def audit(bundle: Path, out: Path, meddler: Meddler, rounds: int) -> Counter:
    state = read_state(out / "state")
    assert (state.record.phase, state.record.rounds) == ("done", rounds)
    found = AGENTS * (state.weights - Bundle.load(bundle).weights["main"])
    for name, device in state.record.devices.items():
        with closing(AgentStore(out / name)) as store:
            kept = store.load()
        residual = kept.settled(bool(kept.pending) and kept.pending.result.task == device.last_used).residual
        found[residual.coordinates] += residual.values
    assert np.allclose(found, found.round(), atol=1e-3)
    times = {task: found[marked_agent.marks(task)].round() for task in meddler.trained}
    counted = {task for task, marks in times.items() if marks.any()}
    lost = {task for task in counted | (meddler.verdicts[True] & meddler.trained) if times[task].min() < 1}
    doubled = sum(1 for marks in times.values() if marks.max() > 1) + max(0, len(counted) - AGENTS * rounds)
    return Counter(updates=len(counted), lost=len(lost) + max(0, AGENTS * rounds - len(counted)), doubled=doubled)


def main() -> None:
    parser = options(__doc__, "kills")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--kills", type=int, default=20, help="in each run")
    given = parser.parse_args()
    out = given.out.resolve()
    total = Counter()
    bundle = linear_bundle(out, INPUTS)
    for seed in range(given.runs):
        total += (counts := one_run(bundle, out / str(seed), seed, given.kills))
        print(seed, dict(counts), file=sys.stderr)
    keys = ("Broker", "MQTT server", "Agent", "repeated", "delayed", "dropped", "updates", "lost", "doubled")
    heading("Runs finished", *(f"{key} killed" if key[0].isupper() else key.capitalize() for key in keys))
    row(given.runs, *(f"{total[key]:,}" for key in keys))
    sys.exit(bool(total["lost"] or total["doubled"]))


if __name__ == "__main__":
    main()
