"""Real servers, threads and processes on loopback. Each is ended by the test that started it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tierfed_agent import Device
from tierfed_broker import Broker, Options
from tierfed_broker.mqtt.server.embedded import EmbeddedServer

TIERFED = (sys.executable, "-m", "tierfed")


def wait_for(condition, seconds=90):
    ends = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < ends, "timed out"
        time.sleep(0.02)
    return found


def tierfed(*arguments, command=TIERFED, cwd=None):
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=200, cwd=cwd)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def start_mosquitto(config, port):
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "install Debian's mosquitto, or run `make test`"
    process = subprocess.Popen([program, "-c", config], stderr=subprocess.DEVNULL)
    wait_for(lambda: process.poll() is not None or is_listening(port))
    assert process.poll() is None, f"mosquitto did not start on {config}"
    return process


class Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.start()

    def restart(self):
        self.close()
        self.start()


class Mosquitto(Server):
    def __init__(self, folder, *lines):
        self._config = folder / "mosquitto.conf"
        self._lines = lines or ("allow_anonymous true",)
        super().__init__()

    def start(self):
        user = ["user root"] * (os.geteuid() == 0)  # It would otherwise lose the right to read the test's files.
        lines = (f"listener {self.port} 127.0.0.1", "set_tcp_nodelay true", *user, *self._lines)
        self._config.write_text("\n".join(lines) + "\n")
        self._process = start_mosquitto(self._config, self.port)

    def close(self):
        self._process.kill()
        self._process.wait()


class Embedded(Server):
    def start(self):
        self._server = EmbeddedServer(socket.create_server(("127.0.0.1", self.port), backlog=1024))

    def close(self):
        self._server.close()


class Site(ExitStack):
    """A broker and devices, as threads or as processes."""

    def __init__(self, project, folder):
        super().__init__()
        self.project = project
        self.folder = folder
        self.state = folder / "state"
        self._threads = self.enter_context(ThreadPoolExecutor(16))

    def broker(self, url, devices, *settings):
        bundle = self.project.bundle(f"round.devices={devices}", *settings)
        broker = self.enter_context(Broker(bundle, self.state, mqtt=url, options=Options(wait_for=devices)))
        return self._run(broker)

    def device(self, url, index, **options):
        options.setdefault("data", self.project.shard(self.folder, index))
        device = Device(url, f"d{index}", self.folder / f"d{index}", **options)
        device.running = self._run(device)
        return device

    def _run(self, service):
        running = self._threads.submit(service.run, exit_when_done=True)
        self.callback(running.exception, 30)
        self.callback(service.stop)
        return running

    def process(self, *arguments, command=TIERFED):
        log = self.enter_context((self.folder / "processes.log").open("a"))
        process = subprocess.Popen([*command, *map(str, arguments)], stdout=log, stderr=log, cwd=self.folder)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def broker_process(self, *arguments, bundle=None, command=TIERFED):
        (self.state / "endpoints.json").unlink(missing_ok=True)
        bundle = bundle or self.project.folder / "bundle"
        process = self.process("broker", bundle, "--state", self.state, "--exit-when-done", *arguments, command=command)
        wait_for(lambda: (self.state / "endpoints.json").exists() or process.poll() is not None)
        assert process.poll() is None, (self.folder / "processes.log").read_text()
        return process, json.loads((self.state / "endpoints.json").read_text())

    def agent_process(self, url, index, *arguments, data=None, command=TIERFED):
        data = data or self.project.shard(self.folder, index)
        options = ("--mqtt", url, "--id", f"d{index}", "--data", data, "--state", self.folder / f"d{index}")
        return self.process("agent", *options, "--exit-when-done", *arguments, command=command)
