"""Fleets that sleep, against the same fleets always on: accuracy, fairness, days, joules and wear."""

import sys
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import msgspec

import tierfed
from datasets import DATA, require
from runs import BUNDLES, ROOT, files, heading, options, row, side_by_side, spread
from tierfed.protocol.events import Event, Packet
from tierfed.util.time_of_day import DAY
from tierfed_broker import Status, read_status
from tierfed_emulator import emulation
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.runs.origin import read_origin
from tierfed_emulator.transports.virtual import VirtualNetwork

DUTY_CYCLE = "awake=10,period=1600"
"""With the 6 s that an ESP32-S3 takes to boot and connect, a whole wake-up is at most 1% of the period."""
SENSORS = "board='esp32-s3',battery=0.9,tier='small'"
JOB = ("rounds=40", "round.evaluate_every=10")
"""The example's job is shortened, so that all runs take under ten minutes."""
CLIENTS = {"native": "C client", "agent": "Agent"}
SPLITS = {"iid": "IID", "labels:2": "Two classes each"}
HOUR = 3600


class Seen(msgspec.Struct):
    """What was observed of a run on its virtual clock, apart from what its status says."""

    wake_ups: dict[str, list[tuple[float, float]]]
    """For each device, when each wake-up began to boot, and when it ended."""
    first_model: dict[str, float]
    """When the gateway first knew each device to hold a model."""


@dataclass
class Outcome:
    """A finished run."""

    status: Status
    seen: Seen

    @property
    def sensors(self) -> list[str]:
        return [name for name in self.status.devices if name.startswith("esp32")]

    def accuracy(self, tier: str) -> float:
        return 100 * (self.status.accuracy[tier] or 0)

    def least_share(self) -> float:
        """Return the fewest updates of any sensor, in percent of the mean over all devices."""
        devices = self.status.devices
        return 100 * min(devices[name].updates for name in self.sensors) / fmean(d.updates for d in devices.values())

    def overlaps(self) -> int:
        """Count the wake-ups that began before the one before them had ended."""
        spans = sorted(span for spans in self.seen.wake_ups.values() for span in spans)
        return sum(later[0] < earlier[1] for earlier, later in pairwise(spans))

    def most_awake(self) -> float:
        """Return the greatest share of its time for which any sensor was awake, in percent."""
        return 100 * max(self.status.devices[name].daily.awake for name in self.sensors)

    def daily(self, figure: str) -> float:
        return fmean(getattr(self.status.devices[name].daily, figure) or 0 for name in self.sensors)

    def all_have_a_model(self) -> float:
        """Return the hours until the last sensor had its first model."""
        return max(self.seen.first_model[name] for name in self.sensors) / HOUR


def watching(seen: Seen) -> type[VirtualNetwork]:
    """Return a virtual network that notes wake-ups and first models in `seen`."""

    class Watched(VirtualNetwork):
        """The virtual network, with an observer."""

        def _fall_asleep(self, device: EmulatedDevice, seconds: float) -> None:
            began = device.hardware.state.asleep_until - device.slots.connecting
            seen.wake_ups.setdefault(device.id, []).append((began, self.now + device.wire.sending_for(self.now)))
            super()._fall_asleep(device, seconds)

        def _feed_gateway(self, event: Event) -> None:
            super()._feed_gateway(event)
            known = self._gateway.record.devices.get(event.device) if isinstance(event, Packet) else None
            if known and known.model:
                seen.first_model.setdefault(event.device, self.now)

    return Watched


def run(settings: list[str], out: Path) -> Outcome:
    """Run the activity example, unless `out` already holds that very run."""
    job = tierfed.load_job(ROOT / "examples/activity/job.toml", [*files(DATA / "har"), *JOB, *settings])
    notes = out / "seen.json"
    if not notes.exists() or read_origin(out) != emulation.expected_origin(job, BUNDLES):
        print(f"Running {out}", file=sys.stderr)
        notes.unlink(missing_ok=True)
        seen = Seen({}, {})
        with patch.object(emulation, "VirtualNetwork", watching(seen)):
            status = emulation.emulate(job, out, bundles=BUNDLES, overwrite=True, workers=1, report=False)
        if status.phase != "done":
            sys.exit(f"{out}: {status.note}")
        notes.write_bytes(msgspec.json.encode(seen))
    return Outcome(read_status(out), msgspec.json.decode(notes.read_bytes(), type=Seen))


def pair(pool: Executor, name: str, fleet: str, settings: list[str], out: Path, seeds: int) -> list[list[Future]]:
    """Start a fleet always on, and then asleep, with each seed. In `fleet`, @ stands for the sensors' keys."""
    sides = {"on": fleet.replace("@", SENSORS), "asleep": fleet.replace("@", f"{SENSORS},{DUTY_CYCLE}")}
    return [
        [
            pool.submit(run, [*settings, f"fleet=[{entries}]", f"seed={seed}"], out / f"{name}-{side}-{seed}")
            for seed in range(seeds)
        ]
        for side, entries in sides.items()
    ]


def print_tables(pairs: dict[str, list[list[Outcome]]]) -> None:
    heading("Fleet", "Tier", "Always on, %", "Asleep, %", "Difference", "Least share, %: always on", "Asleep")
    for name, (on, asleep) in pairs.items():
        least_on, least_asleep = (f"{min(outcome.least_share() for outcome in side):.0f}" for side in (on, asleep))
        for tier in on[0].status.tiers:
            theirs, ours = ([outcome.accuracy(tier) for outcome in side] for side in (on, asleep))
            row(name, tier, spread(theirs), spread(ours), f"{fmean(ours) - fmean(theirs):+.1f}", least_on, least_asleep)
    costs = ("Joules a day: always on", "Asleep", "Wake-ups a day", "Erases a day")
    heading("Fleet", "Most awake, %", "Overlaps", "Days", "Hours until all have a model", *costs)
    for name, (on, asleep) in pairs.items():
        erases = fmean(outcome.daily("erases") for outcome in asleep)
        row(
            name,
            f"{max(outcome.most_awake() for outcome in asleep):.2f}",
            sum(outcome.overlaps() for outcome in asleep),
            f"{fmean(outcome.status.seconds for outcome in asleep) / DAY:.2f}",
            f"{fmean(outcome.all_have_a_model() for outcome in asleep):.1f}",
            *(f"{fmean(outcome.daily('joules') for outcome in side):,.0f}" for side in (on, asleep)),
            f"{fmean(outcome.daily('wake_ups') for outcome in asleep):.0f}",
            f"{erases:.0f}" if erases else "-",
        )


def main() -> None:
    parser = options(__doc__, "sleep")
    parser.add_argument("--seeds", type=int, default=3, help="for the fleets of 20 C clients; the others have one")
    given = parser.parse_args()
    require("har")
    pairs = {}
    with side_by_side() as pool:
        for client in CLIENTS:
            seeds = given.seeds if client == "native" else 1
            for split, title in SPLITS.items():
                settings = ["tiers={small=0.125}", f"data.split={split}", "round.devices=5"]
                name = f"{client}-{split.replace(':', '')}"
                fleet = f"{{@,count=20,client='{client}'}}"
                pairs[f"{CLIENTS[client]}, {title}"] = pair(pool, name, fleet, settings, given.out, seeds)
        settings = ["tiers={medium=0.5,small=0.125}", "data.split=iid", "round.devices=10"]
        fleet = "{@,count=40,client='native'},{board='pi-zero2',count=10}"
        pairs["40 C clients and 10 Pi Zeros"] = pair(pool, "mixed", fleet, settings, given.out, 1)
    print_tables({name: [[each.result() for each in side] for side in sides] for name, sides in pairs.items()})


if __name__ == "__main__":
    main()
