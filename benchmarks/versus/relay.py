"""Counting the bytes between devices and their server, whatever protocol they speak."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Devices connect to its `port` in place of the server's."""

    def __init__(self, server_port: int) -> None:
        self._server = "127.0.0.1", server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self.port = self._listener.getsockname()[1]
        self.bytes = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._listener.accept()[0],), daemon=True).start()

    def _join(self, device: socket.socket) -> None:
        with suppress(OSError), device, socket.create_connection(self._server) as server:
            back = threading.Thread(target=self._copy, args=(server, device), daemon=True)
            back.start()
            self._copy(device, server)
            back.join()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                with self._lock:
                    self.bytes += len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
