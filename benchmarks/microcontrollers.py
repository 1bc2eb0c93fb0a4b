"""Fleets with the C client: the bearings example, 64 KB and 16 KB of RAM, and the same fleets in Python."""

import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from msgspec import structs

import tierfed
from datasets import DATA
from firmware_sizes import variables_size
from runs import ROOT, files, heading, options, row, run, spread
from tierfed.card import MAIN
from tierfed.data import read_data
from tierfed.link.client import Server
from tierfed_agent.client.reports import Reporter
from tierfed_broker import Broker, Options
from tierfed_broker.models.evaluation import Evaluator
from tierfed_emulator.splits import split
from tierfed_export import export
from tierfed_flash import building, samples, settings
from tierfed_flash.bare_metal import TARGETS
from tierfed_flash.chips import KB
from tierfed_flash.order import Order
from tierfed_flash.qemu import Board

SEEDS = range(5)
PAIRS = {
    "bearings, as in the example": ("bearings", "bearings", "{board='pi4',count=8},{board='stm32f4',count=2,@}"),
    "bearings, microcontrollers only": ("bearings", "bearings", "{board='stm32f4',count=10,@}"),
    "activity, a third on ESP32s": (
        "activity",
        "har",
        "{board='pi5',count=7,tier='large'},{board='pi4',count=7,tier='medium'},{board='esp32',count=7,@}",
    ),
}
DENSE = """
from torch import nn
def build():
    return nn.Sequential(nn.AvgPool1d(32), nn.Flatten(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 6))
"""


def planned_as_firmware():
    """Agents on microcontroller boards then say that they run tables, and so get the C client's plans."""
    read = Reporter.read

    def claiming(self, *arguments, **named):
        report = read(self, *arguments, **named)
        return structs.replace(report, can="train,poll,measure,evaluate,table") if report.memory < 1e6 else report

    return patch.object(Reporter, "read", claiming)


def agreement(out: Path) -> None:
    heading("Fleet", "Tier", "Python, %", "C client, %", "Difference of the means")
    for number, (name, (example, data, fleet)) in enumerate(PAIRS.items()):
        ends = {}
        for client in ("agent", "native"):
            keys = [*files(DATA / data), f"fleet=[{fleet.replace('@', f'client={client!r}')}]"]
            with planned_as_firmware():
                ends[client] = [
                    run(f"{example}/job.toml", [*keys, f"seed={seed}"], out / f"{number}-{client}-{seed}").accuracy
                    for seed in SEEDS
                ]
        for tier in (tier for tier, accuracy in ends["native"][0].items() if accuracy is not None):
            theirs, ours = ([100 * accuracy[tier] for accuracy in side] for side in ends.values())
            row(name, tier, spread(theirs), spread(ours), f"{fmean(ours) - fmean(theirs):+.1f}")


def within(chip: str, ram: int, keys: list[str], count: int, out: Path) -> None:
    """Three images in QEMU, whose stack, variables and arena take `ram` bytes together. Each has `count` samples."""
    bundle = export(tierfed.load_job(ROOT / "examples/activity/job.toml", [*files(DATA / "har"), *keys]))
    schema = bundle.card.data
    (tier,) = bundle.card.models[MAIN].tiers
    stack = TARGETS[chip].stack
    variables = variables_size(building.image(chip))
    image = building.image(chip, arena=(ram - stack - variables) // 8 * 8)
    train, test = (read_data(DATA / "har" / f"{part}.npz", schema) for part in ("train", "test"))
    shares = [share.take(slice(None, None, -(-len(share) // count))) for share in split(train, "iid", 3, 0)]
    choices = Options(wait_for=len(shares), evaluate=Evaluator(bundle, test))
    with ExitStack() as running:
        broker = running.enter_context(Broker(bundle, out / str(time.time_ns()), listen="127.0.0.1:0", options=choices))
        server = Server.from_url(broker.endpoints["mqtt"])
        boards = []
        for index, share in enumerate(shares):
            flash = {"settings": settings.encode(Order(f"b{index}", server)), "samples": samples.encode(schema, share)}
            boards.append(running.enter_context(Board(chip, image, server, **flash)))
        broker.run(exit_when_done=True)
        status = broker.gateway.status
        used = max(board.stack_used() for board in boards)
    sizes = (tier.parameters, ram, status.devices["b0"].report.memory, variables, stack, used)
    row(chip, *(f"{size:,}" for size in sizes), status.rounds, f"{100 * status.accuracy[tier.name]:.1f}")


def memory(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "dense.py").write_text(DENSE)
    keys = ["rounds=20", "round={devices=3}", "fleet=[]"]
    heading("Chip", "Parameters", "RAM", "Arena", "Variables", "Stack", "Of which used", "Rounds", "Accuracy, %")
    within("stm32f4", 64 * KB, [*keys, "tiers={small=0.125}", "train.lr=0.1"], 400, out)
    within("nrf51", 16 * KB, [*keys, "tiers={dense=1.0}", f"model.build='{out / 'dense.py'}:build'"], 100, out)


def example(out: Path) -> None:
    status = run("bearings/job.toml", files(DATA / "bearings"), out / "example")
    heading("Large, %", "Small, %", "Rounds with firmware and agents", "Updates from firmware", "Seconds")
    mixed = sum(len({name.partition("-")[0] for name in entry.devices}) == 2 for entry in status.history)
    updates = sum(device.updates for name, device in status.devices.items() if name.startswith("stm32f4"))
    scores = (f"{100 * accuracy:.1f}" for accuracy in status.accuracy.values())
    row(*scores, f"{mixed} of {status.rounds}", updates, f"{status.seconds:.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (example, memory, agreement)}
    parser = options(__doc__, "microcontrollers")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    for name in given.only:
        parts[name](given.out.resolve())


if __name__ == "__main__":
    main()
