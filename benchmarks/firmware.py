"""The C client on a Cortex-M4, beside the last release: flash, RAM and instructions. Needs QEMU and Arm's gcc."""

import argparse
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import released
from firmware_sizes import PARTS, core_size
from runs import ROOT, heading, row
from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.job import Job
from tierfed.workload import USEFUL_BATCH
from tierfed_export import export

INSTRUCTIONS_A_TICK = 40
MODELS = {
    "activity small": ("examples/activity/model.py:build", 0.125, (6, 128), 6),
    "activity medium": ("examples/activity/model.py:build", 0.5, (6, 128), 6),
    "bearings small": ("examples/bearings/model.py:build", 0.25, (1, 1024), 9),
    "MLP 64-32-10": ("benchmarks/firmware_models.py:mlp", 1, (64,), 10),
    "8x8 CNN, no norm": ("benchmarks/firmware_models.py:plain_cnn", 1, (1, 8, 8), 10),
    "ResNet-8, width 0.25": ("tierfed_export.zoo:resnet8", 0.25, (3, 32, 32), 10),
    "DS-CNN, width 0.25": ("tierfed_export.zoo:ds_cnn", 0.25, (1, 49, 10), 12),
    "Awkward shapes": ("benchmarks/firmware_models.py:awkward", 1, (3, 150), 5),
}
"""Each has its function, width, input and classes."""
_BUILD = """
import sys
from pathlib import Path
from tierfed_flash import building
sources = [*sorted(building.CORE.glob("*.c")), *sorted(Path(sys.argv[1]).iterdir())]
print(building.for_chip("stm32f4", sources, sys.argv[2:]))
"""


class Counts(NamedTuple):
    """The instructions for one sample: to predict, and to train in each memory plan."""

    predict: float
    lean: float
    with_room: float
    one_at_a_time: float | None = None


def counter(environment: dict[str, str], *flags: str) -> Path:
    """Compile the counting program with the core, and the compiler's flags, that this environment's tierfed has."""
    command = [sys.executable, "-c", _BUILD, Path(__file__).with_name("counter"), *flags]
    return Path(subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.strip())


def instructions(program: Path, bundle: Bundle) -> Counts | None:
    """Run the counting program on a bundle's one tier. Return None if its core cannot read the layer table."""
    (tier,) = bundle.card.models[MAIN].tiers
    table = bundle.graphs[tier.table.blob.digest]
    with tempfile.TemporaryDirectory() as scratch:
        given = struct.pack("<II", USEFUL_BATCH, len(table)) + table + bundle.weights[MAIN].tobytes()
        Path(scratch, "given").write_bytes(given)
        machine = ["qemu-system-arm", "-M", "mps2-an386", "-nodefaults", "-display", "none", "-serial", "stdio"]
        loading = ["-kernel", program, "-device", "loader,file=given,addr=0x21000000"]
        command = [*machine, *loading, "-icount", "shift=0", "-no-reboot"]
        said = subprocess.run(command, cwd=scratch, capture_output=True, check=True, timeout=600).stdout
    if not said:
        return None
    predict, *batches = (int(ticks, 16) * INSTRUCTIONS_A_TICK for ticks in said.split())
    return Counts(predict, *(count / USEFUL_BATCH for count in batches))


def print_flash() -> None:
    heading("Bytes of flash", "Cortex-M4", "Cortex-M0")
    chips = ("stm32f4", "nrf51")
    least = [core_size(chip, parts=()) for chip in chips]
    row("The least core, with the small kernels", *(f"{size:,}" for size in least))
    row("The least core, with the fast kernels", *(f"{core_size(chip, ['TF_FAST']):,}" for chip in chips))
    others = [part for part in PARTS if part != "TF_FAST"]
    row("Every part, with the small kernels", *(f"{core_size(chip, others):,}" for chip in chips))
    row("Every part, with the fast kernels", *(f"{core_size(chip):,}" for chip in chips))
    print("\nOn the Cortex-M4, each part adds:")
    print(", ".join(f"`{part}` {core_size(chips[0], [part]) - least[0]:,}" for part in others))


def print_models(names: list[str]) -> None:
    before, now = released.environments().values()
    programs = counter(before), counter(now, "-DTF_FAST=0"), counter(now)
    print(f"\nThe cells of three figures are {released.COMMIT}, the small kernels and the fast ones.")
    heading(
        *("Model", "Parameters", f"Lean arena at batch {USEFUL_BATCH}: whole, or with accumulation"),
        *("Instructions for each multiply-add, with room", "The same, lean", "One at a time, fast"),
        "Instructions to predict, fast",
    )
    for name in names:
        build, width, input, classes = MODELS[name]
        model = {"build": build, "input": input, "classes": classes}
        bundle = export(Job(name="firmware", model=model, tiers={"only": width}, folder=ROOT))
        (tier,) = bundle.card.models[MAIN].tiers
        multiply_adds = tier.train_operations / 2
        counts = [instructions(program, bundle) for program in programs]
        fast = counts[-1]
        row(
            name,
            f"{tier.parameters:,}",
            f"{tier.arena(USEFUL_BATCH, accumulates=False):,} / {tier.arena(USEFUL_BATCH):,}",
            " / ".join(f"{count.with_room / multiply_adds:.2f}" if count else "none" for count in counts),
            " / ".join(f"{count.lean / multiply_adds:.2f}" if count else "none" for count in counts),
            f"{fast.one_at_a_time / multiply_adds:.2f}" if fast.one_at_a_time else "",
            f"{fast.predict / 1e3:,.0f} k",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["flash", *MODELS], default=["flash", *MODELS])
    given = parser.parse_args()
    if "flash" in given.only:
        print_flash()
    if names := [name for name in given.only if name in MODELS]:
        print_models(names)


if __name__ == "__main__":
    main()
