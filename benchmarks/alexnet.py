"""HeteRo-Select's published AlexNet run, once, on the lossy copy of CIFAR-10. It takes hours, and resumes.

Polling 100 devices in every round would more than double the arithmetic, so each device's last loss stands.
"""

from protocol import ALEXNET, setup
from runs import heading, options, row
from scenarios import BUNDLES
from tierfed_broker import read_status
from tierfed_broker.cli.progress import ProgressLines
from tierfed_emulator import emulate
from tierfed_emulator.emulation import expected_origin
from tierfed_emulator.runs.origin import read_origin

TARGET = 0.7


def main() -> None:
    out = options(__doc__, "alexnet").parse_args().out
    found = setup(out, 0, [*ALEXNET, "score.poll=0"], "cifar10")
    folder = out / expected_origin(found.job, BUNDLES, found.boards).name
    if not read_origin(folder) or read_status(folder).phase == "stopped":
        emulate(found.job, folder, bundles=BUNDLES, boards=found.boards, progress=ProgressLines())
    history = read_status(folder).history
    scores = [entry.accuracy["whole"] for entry in history]
    reached = next((entry.round for entry, score in zip(history, scores, strict=True) if score >= TARGET), "never")
    heading("Last round, %", "Peak, %", f"Rounds to {TARGET:.0%}")
    row(f"{100 * scores[-1]:.2f}", f"{100 * max(scores):.2f}", reached)


if __name__ == "__main__":
    main()
