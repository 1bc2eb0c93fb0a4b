"""Cortex-M4 images in QEMU train examples/bearings/split.toml, whose weights are many times their RAM."""

from datasets import DATA
from runs import files, heading, options, row, run

RAM = 128 * 1024
FLEETS = {"Boards and agents": [], "The boards alone": [f"round.exclude={[f'pi4-{at}' for at in range(8)]}"]}


def main() -> None:
    out = options(__doc__, "split").parse_args().out
    heading("Fleet", "Weights, times the chip's RAM", "The boards' updates", "Accuracy, %", "Exchanged for each, kB")
    for name, keys in FLEETS.items():
        status = run("bearings/split.toml", [*files(DATA / "bearings"), *keys], out / name)
        updates = sum(device.updates for device in status.devices.values() if device.split)
        size = 4 * status.tiers["whole"].parameters / RAM
        accuracy = 100 * status.accuracy["whole"]
        row(name, f"{size:.1f}", updates, f"{accuracy:.1f}", f"{status.traffic.activations / updates / 1e3:.0f}")


if __name__ == "__main__":
    main()
