"""A secured gateway and an agent run a job on Debian's aarch64 Python under QEMU, beside the same job on this machine.

It needs apt and pip, and installs nothing outside its own folder.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import tierfed
from runs import ROOT, heading, options, row
from tierfed_broker import Status, read_status
from tierfed_export import export

SETTINGS = ["rounds=1", "round.devices=1", "round.deadline=900", "slicing.finish=0"]
SECONDS = 1200
CORE = "processor : {}\nCPU implementer : 0x41\nCPU architecture: 8\nCPU part : 0xd08\n\n"
"""A Pi 4's entry in /proc/cpuinfo. QEMU 7 shows the host's, on which onnxruntime crashes as it loads."""


def unpack_debian(out: Path) -> list[str]:
    """The command that starts an aarch64 Python. Installing QEMU would register it with the kernel."""
    apt = out / "apt"
    root = out / "root"
    if not root.is_dir():
        for folder in ("lists/partial", "archives/partial"):
            (apt / folder).mkdir(parents=True, exist_ok=True)
        keys = ["APT::Architecture=arm64", "APT::Architectures=arm64", "Dir::State::status=/dev/null"]
        get = [
            "apt-get",
            "-qq",
            *(f"-o{key}" for key in (*keys, f"Dir::State::Lists={apt}/lists", f"Dir::Cache={apt}")),
        ]
        subprocess.run(["apt-get", "-qq", "download", "qemu-user-static"], cwd=apt / "archives", check=True)
        subprocess.run([*get, "update"], check=True)
        subprocess.run([*get, "install", "-dy", "--no-install-recommends", "python3", "libstdc++6"], check=True)
        for package in (apt / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, apt / "root"], check=True)
        (apt / "root").rename(root)
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(map(CORE.format, range(os.cpu_count()))))
    return [f"{root}/usr/bin/qemu-aarch64-static", "-cpu", "cortex-a72", "-L", str(root), f"{root}/usr/bin/python3"]


def install(python: list[str], extra: str, folder: Path) -> list[str]:
    """The `tierfed` command, with that extra's aarch64 wheels and nothing else."""
    version = subprocess.check_output([*python, "-V"], text=True).split()[1]
    tags = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35)))
    wanted = [f"--python-version={version}", "--only-binary=:all:", *(f"--platform={tag}_aarch64" for tag in tags)]
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts", f"--target={folder}"]
    subprocess.run([*pip, *wanted, f"{ROOT}[{extra}]"], check=True)
    return ["env", f"PYTHONPATH={folder}", *python, "-S", "-m", "tierfed"]


def run(broker: list[str], agent: list[str], project: Path, out: Path) -> Status:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [f"--port={first.getsockname()[1]}", f"--password-port={second.getsockname()[1]}"]
    state = f"--state={out}/state"
    subprocess.run([*broker, "broker", "init", state, "--host=127.0.0.1", "--bind=127.0.0.1", *ports], check=True)
    subprocess.run([*broker, "enroll", "pi", state, f"--out={out}"], check=True)
    serve = ["broker", f"{project}/bundle", state, f"--test={project}/test.npz", "--exit-when-done"]
    train = ["agent", f"--credentials={out}/pi.pem", f"--data={project}/train.npz", f"--state={out}/pi"]
    with subprocess.Popen(["timeout", str(SECONDS), *broker, *serve]) as gateway:
        try:
            while not (out / "state/endpoints.json").exists() and gateway.poll() is None:
                time.sleep(0.1)
            subprocess.run([*agent, *train, "--exit-when-done"], check=True, timeout=SECONDS)
            gateway.wait()
        finally:
            gateway.terminate()
    return read_status(out / "state")


def main() -> None:
    out = options(__doc__, "aarch64").parse_args().out.resolve()
    python = unpack_debian(out)
    work = out / "work"
    arm = [install(python, extra, out / extra) for extra in ("broker", "agent")]
    shutil.rmtree(work, ignore_errors=True)
    export(tierfed.load_job(tierfed.init(work), SETTINGS)).save(work / "bundle")
    here = [sys.executable, "-m", "tierfed"]
    found = {"aarch64": run(*arm, work, work / "arm"), "This machine": run(here, here, work, work / "here")}
    heading("Gateway and agent on", "Ended", "Rounds", "Training loss", "Accuracy, %")
    for name, status in found.items():
        row(name, status.phase, status.rounds, f"{status.history[0].loss:.4f}", f"{100 * status.accuracy['large']:.1f}")


if __name__ == "__main__":
    main()
