import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from support.sockets import free_port
from tierfed_agent import Predictor
from tierfed_broker import read_status

PAGE = Path(__file__).parents[2] / "docs/quickstart.md"


def write_page(folder):
    """Save the page's files, and return its commands after the installation, on ports that are free."""
    _, *blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    for text in (text for language, text in blocks if language != "sh"):
        (folder / text.split()[1]).write_text(text)
    script = "".join(text for language, text in blocks if language == "sh")
    script = script.replace("broker init", f"broker init --port {free_port()} --password-port {free_port()}")
    return script.replace(":3333", f":{free_port()}").replace(":4444", f":{free_port()}")


def test_the_quick_start_runs_as_it_is_written(tmp_path):
    command = ["bash", "-exc", write_page(tmp_path)]
    log = tmp_path / "log"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=tmp_path, env=env, stdout=out, stderr=out, process_group=0) as shell,
    ):
        with suppress(subprocess.TimeoutExpired):
            shell.wait(280)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert (shell.returncode, log.read_text().split()[-1]) == (0, "worn"), log.read_text()
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "job-samples.png").exists()
    status = read_status(tmp_path / "saved")
    assert (status.phase, status.rounds) == ("done", 10)
    assert {name for name, device in status.devices.items() if device.updates >= 5} == {"north", "south", "east"}
    assert min(status.accuracy.values()) > 0.9
    assert Predictor(tmp_path / "north").predict([np.sin(0.5 * np.arange(16)), [10] * 16]).label == "healthy"
