"""How long the commands that export take, at first and again, beside the last release.

The job is the one that `tierfed init` writes, a small CNN in three tiers, cut to two rounds.
"""

import resource
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import released
import tierfed

REPEATS = 3
COMMANDS = {
    "export": "export job.toml --out bundle",
    "emulate": "emulate job.toml --out run --overwrite --set rounds=2",
    "compare": "compare job.toml --seeds 1 --set rounds=2",
}
TIMES = ("first", "again")


def timed(command: str, folder: str, environment: dict[str, str]) -> tuple[float, float]:
    """Run a command, and return the seconds that passed and the seconds of CPU that it took."""
    cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start = time.perf_counter()
    line = [sys.executable, "-m", "tierfed", *command.split()]
    subprocess.run(line, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before


def measure() -> dict[tuple[str, str, str], list[tuple[float, float]]]:
    """Time each command in a new project with an empty cache, and then again there. The versions take turns."""
    found = defaultdict(list)
    for _ in range(REPEATS):
        for name, command in COMMANDS.items():
            for version, environment in released.environments().items():
                with TemporaryDirectory() as folder, TemporaryDirectory() as cache:
                    tierfed.init(Path(folder))
                    keeps_nothing = version == released.COMMIT and name != "compare"
                    for when in TIMES[:1] if keeps_nothing else TIMES:
                        seconds = timed(command, folder, environment | {"TIERFED_EXPORT_CACHE": cache})
                        found[name, version, when].append(seconds)
    return found


def main() -> None:
    found = measure()
    print(f"| Seconds, and of CPU | {released.COMMIT} | Now | Now, as a share |\n|---|---|---|---|")
    for name in COMMANDS:
        for when in TIMES:
            old = found.get((name, released.COMMIT, when)) or found[name, released.COMMIT, "first"]
            old_wall, old_cpu = map(median, zip(*old, strict=True))
            wall, cpu = map(median, zip(*found[name, "Now", when], strict=True))
            shares = f"{wall / old_wall:.2f} ({cpu / old_cpu:.2f})"
            print(f"| `{name}`, {when} | {old_wall:.1f} ({old_cpu:.1f}) | {wall:.1f} ({cpu:.1f}) | {shares} |")


if __name__ == "__main__":
    main()
