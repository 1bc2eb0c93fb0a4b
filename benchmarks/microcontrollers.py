"""Does the C client learn as the Python agent does? One fleet of microcontrollers runs with each, on the same plans."""

from unittest.mock import patch

from msgspec import structs

from datasets import DATA, require
from runs import files, heading, options, row, run, spread
from tierfed_agent.client.reports import Reporter

SEEDS = range(3)
CLIENTS = {"agent": "The Python agent", "native": "The C client"}


def planned_as_firmware():
    """Have agents say that they run tables, so that they get the C client's plans."""
    read = Reporter.read

    def claiming(self, *arguments, **named):
        return structs.replace(read(self, *arguments, **named), can="train,poll,measure,evaluate,table")

    return patch.object(Reporter, "read", claiming)


def main() -> None:
    out = options(__doc__, "microcontrollers").parse_args().out
    require("bearings")
    heading("Ten STM32F4s run", "Test accuracy, %")
    for client, name in CLIENTS.items():
        keys = [*files(DATA / "bearings"), f"fleet=[{{board='stm32f4',count=10,client='{client}'}}]"]
        with planned_as_firmware():
            ends = [run("bearings/job.toml", [*keys, f"seed={seed}"], out / f"{client}-{seed}") for seed in SEEDS]
        row(name, spread([100 * status.accuracy["small"] for status in ends]))


if __name__ == "__main__":
    main()
