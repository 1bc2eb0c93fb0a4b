"""A real agent's CPU for each round, while ResNet-18 with a frozen backbone learns from a folder of JPEGs.

Each figure is all that the agent's process spends from the end of one round to the end of the next: downloads,
decoding, hashing, arithmetic, saving and MQTT. The first round's begins once the agent has started.
"""

import shutil
import tarfile
from collections import Counter
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import tierfed
from datasets import DATA, require
from fleets import TIERFED, Process, free_port
from runs import ROOT, heading, options, row
from tierfed.bundle import Bundle
from tierfed_broker import Broker, Status
from tierfed_export import export

CLASSES = {"left": ("airplane", "cat"), "right": ("frog", "ship")}
"""Each device's classes. So skewed a fleet takes gradient rounds, unless the job forbids them."""
MODEL = """
from torch import nn
from resnet import ResNet18

def build():
    model = ResNet18(4)
    model.fc = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 4))
    return model
"""
"""Its head has two layers, since gradient rounds need one that trains before the last."""
JOB = """
name = "frozen"
rounds = {rounds}
[model]
build = "model.py:build"
input = [3, {side}, {side}]
classes = 4
freeze = ["conv1", "bn1", "layer*"]
[data]
train = "../images"
label_from = "folder"
[round]
devices = 2
deadline = 600
"""


def write_images(folder: Path, each: int) -> None:
    """Give each device so many of CIFAR-10's JPEG files."""
    shutil.rmtree(folder, ignore_errors=True)
    owners = {label: device for device, labels in CLASSES.items() for label in labels}
    written = Counter()
    with tarfile.open(DATA / "cifar10/test_jpeg.tar.xz") as archive:
        for member in archive:
            label = Path(member.name).parent.name
            if member.isfile() and label in owners and written[label] < each // 2:
                written[label] += 1
                path = folder / owners[label] / label / Path(member.name).name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())


def bundle_for(folder: Path, side: int, rounds: int) -> Bundle:
    """The weights are random, which makes no difference to the work."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "examples/finetune/model.py", folder / "resnet.py")
    (folder / "model.py").write_text(MODEL)
    (folder / "job.toml").write_text(JOB.format(side=side, rounds=rounds))
    return export(tierfed.load_job(folder / "job.toml"))


def cpu_seconds(process: Process) -> float:
    threads = Path(f"/proc/{process.running.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def measure(bundle: Bundle, images: Path, folder: Path) -> tuple[list[float], float, float]:
    """Return an agent's CPU seconds for each round, its megabytes of features, and its most megabytes of memory."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    address = f"127.0.0.1:{free_port()}"
    agents = []
    spent: dict[int, float] = {}

    def note(status: Status) -> None:
        if len(status.devices) == len(CLASSES):
            spent.setdefault(status.rounds, fmean(map(cpu_seconds, agents)))

    with ExitStack() as stack:
        gateway = Broker(bundle, folder / "gateway", listen=address, wait_for=len(CLASSES), progress=note)
        stack.enter_context(gateway)
        for name in CLASSES:
            command = [*TIERFED, "agent", "--mqtt", f"mqtt://{address}", "--id", name]
            command += ["--state", folder / name, "--data", images / name]
            agents.append(stack.enter_context(closing(Process(folder / f"{name}.log", command))))
        status = gateway.run(exit_when_done=True)
        memory = max(agent.megabytes("VmHWM") for agent in agents)
    assert status.phase == "done" and all(device.updates == status.rounds for device in status.devices.values())
    assert status.gradient_rounds == bundle.job.train.gradient_rounds
    features = sum(file.stat().st_size for file in (folder / "left/features-1").iterdir()) / 1e6
    return [after - before for before, after in pairwise(spent[number] for number in sorted(spent))], features, memory


def main() -> None:
    parser = options(__doc__, "frozen")
    parser.add_argument("--sides", type=int, nargs="+", default=[224, 64], help="the images' sizes at the input")
    parser.add_argument("--images", type=int, default=300, help="for each device")
    parser.add_argument("--rounds", type=int, default=12)
    given = parser.parse_args()
    require("cifar10")
    write_images(given.out / "images", given.images)
    heading("Input", "Rounds", "First, s", "Later, mean s", "Ratio", "Dearest later, s", "Features, MB", "Memory, MB")
    for side in given.sides:
        bundle = bundle_for(given.out / str(side), side, given.rounds)
        for name, setting in (("Local steps", "false"), ("Gradient rounds", "true")):
            varied = bundle.with_settings([f"train.gradient_rounds={setting}"])
            seconds, features, memory = measure(varied, given.out / "images", given.out / str(side) / setting)
            first, *later = seconds
            figures = (f"{first:.2f}", f"{fmean(later):.3f}", f"{first / fmean(later):.0f}", f"{max(later):.3f}")
            row(f"{side} by {side}", name, *figures, f"{features:.1f}", f"{memory:.0f}")


if __name__ == "__main__":
    main()
