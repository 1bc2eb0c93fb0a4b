"""Enrolled devices send malformed messages to a running gateway, some of them as answers to its tasks."""

import asyncio
import json
import random
import struct
import sys
import time
from pathlib import Path

import numpy as np

from crowd import Member, secured
from fleets import linear_bundle
from runs import heading, options, row
from tierfed.bundle import Bundle
from tierfed.compression import codec
from tierfed.protocol import messages, upload
from tierfed.protocol.messages import Chunk, Ping, Pull, Report, Task
from tierfed_broker import read_status
from tierfed_broker.state.database import read_state

INPUTS = 100
DEVICES = 50
PARAMETERS = 4 * (INPUTS + 1)
# Neither the rate limit nor quarantine may spare the parsers.
KEYS = (f"round={{devices={DEVICES},quorum=1,deadline=0.5}}", "limits={rate=1e6,strikes=1000000}", "rounds=1")
ODD = ([], [[1]], {}, {"a": 1}, "\0\n" * 250)
"""No field takes any of these."""
OUT_OF_RANGE = ("-1", "1e999", "NaN", "9" * 400)


class Vandal(Member):
    def __init__(self, *given: object) -> None:
        super().__init__(*given)
        self.honest = False
        self.updates = 0
        self._random = random.Random(self.name)

    def update(self, task: Task) -> bytes:
        whole = super().update(task)
        rng = self._random
        if self.honest:
            return whole
        self.updates += 1
        good = upload.unpack(whole)[upload.UPDATE]
        ones = np.ones(PARAMETERS, np.float32)
        sections = [
            good[: rng.randrange(len(good))],
            good + bytes(rng.randrange(1, 4)),
            bytes([rng.randrange(4, 256)]) + good[1:],
            good[:1] + rng.randbytes(3) + b"\1" + good[5:],
            good[:5] + b"\xff" * 5 + good[10:],
            task.coding.encode(1e9 * ones),
            codec.encode(ones, 0.01)[:-4] + struct.pack("<f", rng.choice([np.nan, np.inf])),
        ]
        blobs = [upload.pack({upload.UPDATE: section}) for section in sections]
        return rng.choice([*blobs, whole[:-1], whole + whole, b"\xff" + rng.randbytes(40)])

    def vandalise(self) -> None:
        rng = self._random
        name = "0123456789abcdef"
        good = rng.choice(
            [
                Report(run=self.run, samples=100, battery=0.5, memory=10**9, tier="whole"),
                messages.Result(task=self._task.id if self._task else "1.1", upload=name, size=9, samples=3, steps=1),
                messages.Decline(task="1.1", reason="no"),
                Pull(blob=name, size=64, offset=1, count=2),
            ]
        )
        text = good.encode()
        keys = json.loads(good.encode())
        numbers = [key for key, value in keys.items() if not isinstance(value, str)]
        payloads = [
            text[: rng.randrange(len(text))],
            b"\xff" + rng.randbytes(rng.randrange(300)),
            text + b" " * 2048,
            b'{"run":' + b"[" * 2000,
            json.dumps(keys | {rng.choice(list(keys)): rng.choice(ODD)}).encode(),
            json.dumps([keys]).encode(),
            text[:-1] + f',"{rng.choice(numbers or ["task"])}":{rng.choice(OUT_OF_RANGE)}}}'.encode(),
        ]
        others = [("task", text), (rng.randbytes(8).hex(), text), (Chunk.KIND, rng.randbytes(rng.randrange(13)))]
        self.publish(*rng.choice([*((good.KIND, payload) for payload in payloads), *others]))

    def receive(self, message: messages.Message) -> None:
        if isinstance(message, Ping):
            self.answered.set()
        elif not isinstance(message, messages.Hello) or not self.run:
            super().receive(message)

    async def burst(self, count: int) -> None:
        self.answered = asyncio.Event()
        for _ in range(count):
            self.vandalise()
        self.report()
        self.send(Ping())
        await asyncio.wait_for(self.answered.wait(), 60)


async def measure(bundle: Path, out: Path, count: int) -> bool:
    with secured(bundle, out, DEVICES, False, KEYS) as (broker, _, servers):
        vandals = [Vandal(server, PARAMETERS) for server in servers]
        state = out / "state"
        listeners = []
        for vandal in vandals:
            await vandal.connect()
            listeners.append(asyncio.create_task(vandal.listen()))
        started = time.monotonic()
        for _ in range(count // DEVICES // 10):
            await asyncio.gather(*(vandal.burst(10) for vandal in vandals))
        seconds = time.monotonic() - started
        status = await asyncio.to_thread(read_status, state)
        updates = sum(vandal.updates for vandal in vandals)
        same = np.array_equal(read_state(state).weights, Bundle.load(bundle).weights["main"]) and not status.rounds
        vandals[0].honest = True
        while not (await asyncio.to_thread(read_status, state)).rounds and time.monotonic() < started + seconds + 30:
            await asyncio.sleep(0.2)
        lives = broker.running.poll() is None and read_status(state).rounds == 1
        heading("Malformed messages", "Bad updates", "Refused", "Seconds", "Model unchanged", "Then merges a good one")
        answers = ("yes" if passed else "NO" for passed in (same, lives))
        row(f"{count:,}", f"{updates:,}", f"{status.refused:,}", f"{seconds:.0f}", *answers)
        return same and lives and status.refused >= count


def main() -> None:
    parser = options(__doc__, "malformed")
    parser.add_argument("--messages", type=int, default=100_000)
    given = parser.parse_args()
    out = given.out.resolve()
    sys.exit(not asyncio.run(measure(linear_bundle(out, INPUTS), out / "run", given.messages)))


if __name__ == "__main__":
    main()
