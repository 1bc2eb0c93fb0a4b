"""A gateway's memory and disk with thousands of connected devices, over 2,000 rounds of a job without end."""

import asyncio
import time
from pathlib import Path

from crowd import Member, secured
from fleets import bytes_written, cpu_seconds, linear_bundle
from runs import heading, options, row
from tierfed_broker import read_status

INPUTS = 5000
PARAMETERS = 4 * (INPUTS + 1)
FLEETS = {"Mosquitto": 5000, "embedded": 1000}
KEYS = ("forever=true", "rounds=50", "round.deadline=300")
REPORT_EVERY = 30.0


async def measure(name: str, bundle: Path, out: Path, count: int, rounds: int) -> None:
    with secured(bundle, out, count, name == "Mosquitto", KEYS) as (broker, server, servers):
        members = [Member(server, PARAMETERS) for server in servers]
        listeners = []
        state = out / "state"

        async def join(member: Member) -> None:
            await member.connect()
            listeners.append(asyncio.create_task(member.listen()))

        async def report() -> None:
            while True:
                for start in range(100):
                    for member in members[start::100]:
                        member.report()
                    await asyncio.sleep(REPORT_EVERY / 100)

        for start in range(0, count, 50):
            await asyncio.gather(*map(join, members[start : start + 50]))
        listeners.append(asyncio.create_task(report()))
        last = (0, bytes_written(broker.running.pid) / 1e6, cpu_seconds(broker.running.pid))
        pid = broker.running.pid
        for mark in (rounds // 4, rounds // 2, 3 * rounds // 4, rounds):
            ends = time.monotonic() + 3600
            while f"round {mark} " not in (out / "broker.log").read_text():
                assert broker.running.poll() is None and time.monotonic() < ends, f"see {out}"
                assert not any(listener.done() for listener in listeners), "a device lost its connection"
                await asyncio.sleep(0.5)
            disk = sum(path.stat().st_size for path in state.rglob("*") if path.is_file()) / 1e6
            memory = broker.megabytes()
            now = (mark, bytes_written(pid) / 1e6, cpu_seconds(pid))
            online = sum(device.online for device in (await asyncio.to_thread(read_status, state)).devices.values())
            each = [(new - old) / (mark - last[0]) for new, old in zip(now[1:], last[1:], strict=True)]
            figures = (
                f"{memory:.0f}",
                f"{broker.megabytes('VmHWM'):.0f}",
                f"{server.megabytes():.0f}" if server else "",
            )
            row(
                name,
                f"{online:,}",
                f"{mark:,}",
                *figures,
                f"{disk:.1f}",
                f"{1e3 * each[0]:.0f}",
                f"{1e3 * each[1]:.0f}",
            )
            last = now
        for listener in listeners:
            listener.cancel()


def main() -> None:
    parser = options(__doc__, "scale")
    parser.add_argument("--only", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--rounds", type=int, default=2000)
    given = parser.parse_args()
    out = given.out.resolve()
    bundle = linear_bundle(out, INPUTS)
    heading(
        *("Server", "Online", "Round", "Broker, MB", "Its peak", "Mosquitto, MB", "State folder, MB"),
        *("Written a round, kB", "CPU a round, ms"),
    )
    for name in given.only:
        asyncio.run(measure(name, bundle, out / name, FLEETS[name], given.rounds))


if __name__ == "__main__":
    main()
