"""Serial lines, as a bridge uses them."""

import errno
import socket
from typing import Protocol

from tierfed.errors import UsageError

BAUD = 115_200
READ_TIMEOUT = 0.1
_WRITE_TIMEOUT = 30
_READ_SIZE = 4096


class Line(Protocol):
    """A serial line to a board.

    One thread may read while another writes. Both raise `OSError` once the line has gone.
    """

    def read(self) -> bytes:
        """Return what has arrived, or nothing after about `READ_TIMEOUT` seconds."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class SerialLine:
    """A real serial port: a device such as /dev/ttyUSB0 or COM3, or one of pyserial's URLs."""

    def __init__(self, port: str, baud: int = BAUD) -> None:
        import serial

        try:
            self._port = serial.serial_for_url(
                port,
                baud,
                timeout=READ_TIMEOUT,
                write_timeout=None if "rfc2217:" in port else _WRITE_TIMEOUT,
                exclusive=True,
            )
        except Exception as error:  # pyserial lets out whatever its back ends raise.
            raise UsageError(f"cannot open the serial port {port}: {_remedy(error)}") from error

    def read(self) -> bytes:
        data = self._port.read(1)
        while data and len(data) < _READ_SIZE:
            waiting = self._port.in_waiting
            if not waiting:
                break
            data += self._port.read(waiting)
        return data

    def write(self, data: bytes) -> None:
        self._port.write(data)

    def close(self) -> None:
        self._port.close()


class SocketLine:
    """An emulator's UART. A write waits for as long as a debugger holds the board."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.settimeout(READ_TIMEOUT)

    def read(self) -> bytes:
        try:
            data = self._socket.recv(_READ_SIZE)
        except TimeoutError:
            return b""
        if not data:
            raise ConnectionResetError("the emulator has ended")
        return data

    def write(self, data: bytes) -> None:
        while data:
            try:
                data = data[self._socket.send(data) :]
            except TimeoutError:
                continue

    def close(self) -> None:
        self._socket.close()


def _remedy(error: Exception) -> str:
    """Say why a port did not open, and what to do about it."""
    from serial.tools.list_ports import comports

    match getattr(error, "errno", None):
        case errno.ENOENT:
            known = ", ".join(f"{port.device} ({port.description})" for port in sorted(comports())) or "none"
            return f"it does not exist. Check that the cable carries data; this machine's ports are: {known}"
        case errno.EACCES:
            return "permission denied. On Debian, run `sudo usermod -aG dialout $USER` and log in again"
        case errno.EAGAIN | errno.EBUSY:
            return "another program has it open"
    return str(error)
