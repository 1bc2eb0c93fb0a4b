"""The C core under AddressSanitizer and UBSan, driven through tests/firmware/core/probe.c."""

import struct
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from tierfed_flash.bridge.peer import Peer
from tierfed_flash.building import CORE, compiled

SANITIZED = ("-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
KERNELS = {"fast": (), "small": ("-DTF_FAST=0",)}
"""The flags that choose each set of kernels."""


@cache
def program(*flags):
    own = Path(__file__).parents[1] / "firmware" / "core"
    return compiled("cc", [*sorted(CORE.glob("*.c")), *sorted(own.glob("*.c"))], (*SANITIZED, *flags), "probe")


def _framed(argument):
    if isinstance(argument, int | float):
        argument = struct.pack("<I" if isinstance(argument, int) else "<d", argument)
    data = argument if isinstance(argument, bytes) else np.ascontiguousarray(argument, "<f4").tobytes()
    return struct.pack("<I", len(data)) + data


def run(command, *calls, flags=()):
    given = b"".join(_framed(argument) for call in calls for argument in call)
    words = [program(*flags), command, str(len(calls[0]))]
    done = subprocess.run(words, input=given, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr[-4000:].decode(errors="replace")
    return done


def probe(command, *calls, flags=()):
    """All the arrays that the calls gave. An int goes as a uint32, a float as a float64, and an array as float32."""
    out = run(command, *calls, flags=flags).stdout
    arrays = []
    at = 0
    while at < len(out):
        (size,) = struct.unpack_from("<I", out, at)
        arrays.append(out[at + 4 : (at := at + 4 + size)])
    return arrays


def recording(client):
    """Return a list that grows by all that a hosted client reads from now on."""
    script = []
    step = client.run

    def recorded(unread, milliseconds, readings):
        left, written = step(unread, milliseconds, readings)
        script.append(struct.pack("<II", milliseconds, len(unread) - len(left)) + unread.removesuffix(left))
        return left, written

    client.run = recorded
    return script


def replay(script, x, y, arena, mutations):
    """Give a recording to the sanitized client, and return the packets that it sent."""
    return Peer().hear(run("replay", (b"".join(script), x, y, arena, mutations)).stderr)


def replayed(rig, arena, mutations):
    """Finish the rig, and replay all that its mcu-0 read."""
    device = rig.devices["mcu-0"]
    script = recording(device.client)
    rig.finish()
    return replay(script, device.data.x, device.data.y, arena, mutations)
