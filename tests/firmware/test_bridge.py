"""The bridge, with a pseudo-terminal or a socket standing in for a board."""

import logging
import os
import select
import signal
import socket
import subprocess
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random

import pytest

from support.certificates import self_signed
from support.sockets import TIERFED, Embedded, Mosquitto, tierfed, wait_for
from support.watching import Watcher
from tierfed.errors import UsageError
from tierfed.link.client import Server
from tierfed_flash.bridge.bridge import Bridge
from tierfed_flash.bridge.framing import Connect, Framer, Noise, Packet
from tierfed_flash.bridge.lines import SerialLine
from tierfed_flash.bridge.relay import HANG_UP

CONNACK = b"\x20\x02\x00\x00"
PING = b"\xc0\x00"
PONG = b"\xd0\x00"


def packet(kind, body):
    digits = []
    length = len(body)
    while length > 127:
        length, digit = divmod(length, 128)
        digits.append(digit | 128)
    return bytes([kind, *digits, length]) + body


def string(text):
    return len(text).to_bytes(2) + text.encode()


def connect(keepalive=30, password=None):
    strings = ["pump", "tierfed/v1/up/pump/offline", "{}", *(["pump", password] if password else [])]
    flags = bytes([4, 0xCE if password else 0x0E]) + keepalive.to_bytes(2)
    return packet(0x10, string("MQTT") + flags + b"".join(map(string, strings)))


def publish(payload, kind="report"):
    return packet(0x30, string(f"tierfed/v1/up/pump/{kind}") + payload)


def pieces(data, step):
    framer = Framer()
    return [piece for at in range(0, len(data), step) for piece in framer.feed(data[at : at + step])]


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
def test_packets_are_found_however_the_bytes_arrive(step):
    packets = [packet(0x32, bytes(size)) for size in (0, 127, 128, 16_383, 16_384)] + [PING]
    first = connect(password="x" * 150)
    found = [piece for piece in pieces(b"".join([first, *packets]), step) if not isinstance(piece, Noise)]
    assert found == [Connect(first), *map(Packet, packets)]
    assert (Connect(first).client, Connect(first).keepalive) == ("pump", 30)


@pytest.mark.parametrize("step", [1, 1000])
def test_a_connect_is_found_after_a_reset_at_any_byte(step):
    before = connect(10) + publish(b"{}") + PING + publish(bytes(130))
    for cut in range(len(before) + 1):
        found = pieces(before[:cut] + connect() + PING, step)
        assert found[-2:] == [Connect(connect()), Packet(PING)], cut


def test_a_connect_is_found_after_any_noise():
    random = Random(0)
    for _ in range(500):
        noise = bytes(random.choices(b"\x00\x02\x04\x10\x30\x40\x82\xc0\xff", k=random.randrange(30)))
        found = pieces(connect() + noise + connect(20) + PING, random.randint(1, 50))
        assert found[-2:] == [Connect(connect(20)), Packet(PING)]


@pytest.mark.parametrize("noise", [b"\0", b"\x36\0", b"\xc0\x01\0", b"\x30\xff\xff\xff\xff"])
def test_nothing_passes_between_noise_and_the_next_connect(noise):
    assert pieces(connect() + noise + PING, 1000) == [Connect(connect()), Noise(noise + PING)]


class Cable:
    """A board's end of a pseudo-terminal, whose other end has a name that lasts when it is replugged."""

    def __init__(self, path):
        self.path = path
        self.plug()

    def plug(self):
        self._board, self._port = os.openpty()
        tty.setraw(self._port)
        self.path.symlink_to(os.ttyname(self._port))

    def close(self):
        self.path.unlink()
        os.close(self._board)
        os.close(self._port)

    def send(self, data):
        os.write(self._board, data)

    def expect(self, wanted):
        received = b""
        while not received.endswith(wanted):
            assert select.select([self._board], [], [], 30)[0], received
            received += os.read(self._board, 1)

    def join(self, **options):
        self.send(connect(**options))
        self.expect(CONNACK)


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def mqtt(tmp_path, stack):
    return stack.enter_context(closing(Mosquitto(tmp_path)))


@pytest.fixture
def bridged(tmp_path, stack, caplog):
    caplog.set_level(logging.INFO, "tierfed_flash")

    def start(url, **options):
        cable = stack.enter_context(closing(Cable(tmp_path / "tty")))
        bridge = Bridge(Server.from_url(url), **options)
        running = stack.enter_context(ThreadPoolExecutor(1)).submit(bridge.run, lambda: SerialLine(str(cable.path)))
        stack.callback(running.result, 30)
        stack.callback(bridge.stop)
        cable.expect(HANG_UP)
        return cable

    return start


def test_noise_and_resets_end_a_connection_and_leak_nothing(bridged, stack, caplog):
    mqtt = stack.enter_context(closing(Embedded()))
    cable = bridged(mqtt.url)
    watcher = stack.enter_context(Watcher(mqtt.url))
    cable.join()
    cable.send(publish(b'{"n": 1}'))
    assert watcher.message("pump", "report") == {"n": 1}
    cable.send(publish(bytes(500))[:100])
    cable.join()
    assert watcher.next().kind == "offline"
    cable.send(connect(password="hunter2\n")[1:] + b"tierfed: no settings\r\n" * 2 + publish(b'{"n": 2}'))
    cable.expect(HANG_UP)
    assert watcher.next().kind == "offline"
    cable.join()
    cable.send(publish(b'{"n": 3}'))
    assert watcher.message("pump", "report") == {"n": 3}
    assert caplog.text.count("The board says: no settings") == 1 and "hunter2" not in caplog.text


def test_the_will_goes_out_when_the_port_or_the_board_goes(mqtt, bridged, stack, caplog):
    cable = bridged(mqtt.url)
    watcher = stack.enter_context(Watcher(mqtt.url))
    cable.join()
    cable.close()
    assert watcher.next().kind == "offline"
    cable.plug()
    cable.expect(HANG_UP)
    cable.join(keepalive=1)
    assert watcher.next().kind == "offline"
    assert "Lost the serial port" in caplog.text


def test_a_board_is_told_of_a_lost_server_and_its_connect_waits_for_the_next(mqtt, bridged, caplog):
    cable = bridged(mqtt.url)
    cable.join()
    mqtt.close()
    cable.expect(HANG_UP)
    cable.send(connect())
    wait_for(lambda: "cannot reach an MQTT server" in caplog.text, 30)
    mqtt.start()
    cable.expect(CONNACK)
    cable.send(PING)
    cable.expect(PONG)


def test_a_refusal_is_passed_on_and_explained(bridged, stack, tmp_path, caplog):
    cable = bridged(stack.enter_context(closing(Mosquitto(tmp_path, "allow_anonymous false"))).url)
    cable.send(connect(password="hunter2"))
    cable.expect(b"\x20\x02\x00\x05")
    assert "refused pump (code 5)" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("trusted", [True, False])
def test_the_bridge_adds_tls_and_checks_the_certificate(bridged, stack, tmp_path, caplog, trusted):
    certificate, key = self_signed(tmp_path)
    lines = ("allow_anonymous true", f"certfile {certificate}", f"keyfile {key}")
    port = stack.enter_context(closing(Mosquitto(tmp_path, *lines))).port
    cable = bridged(f"mqtts://127.0.0.1:{port}", ca=certificate if trusted else None)
    cable.send(connect() + PING)
    if trusted:
        cable.expect(CONNACK + PONG)
    else:
        wait_for(lambda: "certificate verify failed" in caplog.text, 30)


def test_the_command_carries_a_url_and_stops_cleanly(mqtt, stack):
    listener, watcher = map(stack.enter_context, (socket.create_server(("127.0.0.1", 0)), Watcher(mqtt.url)))
    listener.settimeout(30)
    command = [*TIERFED, "bridge", f"socket://127.0.0.1:{listener.getsockname()[1]}", "--mqtt", mqtt.url]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    board = stack.enter_context(listener.accept()[0])
    board.settimeout(30)
    assert board.recv(1) == HANG_UP
    payload = Random(0).randbytes(20_000)
    board.sendall(connect() + publish(payload, "chunk"))
    assert watcher.next().payload == payload
    assert board.recv(4) == CONNACK
    process.send_signal(signal.SIGTERM)
    assert watcher.next().kind == "offline"
    assert "pump is connected" in process.communicate(timeout=30)[1] and process.returncode == 0


def test_mistakes_are_named(tmp_path, stack):
    done = tierfed("bridge", tmp_path / "ttyUSB9", "--mqtt", "mqtt://127.0.0.1:1")
    assert done.returncode == 2 and "ttyUSB9: it does not exist" in done.stderr
    port = str(stack.enter_context(closing(Cable(tmp_path / "tty"))).path)
    with closing(SerialLine(port)), pytest.raises(UsageError, match="another program has it open"):
        SerialLine(port)
    with pytest.raises(UsageError, match="protocol 'tcp' not known"):
        SerialLine("tcp://127.0.0.1:1")
    with pytest.raises(UsageError, match="--ca is for an mqtts:// server"):
        Bridge(Server("127.0.0.1", 1), ca=tmp_path / "ca.pem")
    with pytest.raises(UsageError, match="cannot read"):
        Bridge(Server("127.0.0.1", 1, tls=True), ca=tmp_path / "ca.pem")
