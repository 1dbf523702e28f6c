"""The table through which Paddle's ranks find each other.

Paddle's own server listens on every address of the machine. This one speaks its protocol on loopback alone.
"""

import contextlib
import socketserver
import struct
import threading
from collections.abc import Iterator

HOST = "127.0.0.1"
_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAITING, _READY, _NOT_READY = 1, 2, 3


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Client)
        self.table: dict[bytes, bytes] = {}
        self.changed, self.is_closed = threading.Condition(), False


class _Client(socketserver.StreamRequestHandler):
    server: _Server  # pyright: ignore[reportIncompatibleVariableOverride]
    disable_nagle_algorithm = True

    def number(self, layout: str) -> int:
        return struct.unpack(layout, self.rfile.read(struct.calcsize(layout)))[0]

    def text(self) -> bytes:
        return self.rfile.read(min(self.number("N"), 1 << 20))

    def handle(self) -> None:
        with contextlib.suppress(struct.error, OSError, KeyError, ValueError):  # the rank has gone
            while True:
                self.wfile.write(self.answer(self.number("i"), self.text()))

    def answer(self, command: int, key: bytes) -> bytes:
        server, table = self.server, self.server.table
        value, amount = self.text() if command == _SET else b"", self.number("q") if command == _ADD else 0
        with server.changed:
            if command in (_SET, _ADD):
                table[key] = value if command == _SET else b"%d" % (int(table.get(key, b"0")) + amount)
                server.changed.notify_all()
                return b"" if command == _SET else struct.pack("q", int(table[key]))
            if command == _CHECK:
                return struct.pack("i", _READY if key in table else _NOT_READY)
            server.changed.wait_for(lambda: key in table or server.is_closed)
            found = table[key]
        return struct.pack("i", _STOP_WAITING) if command == _WAIT else struct.pack("N", len(found)) + found


@contextlib.contextmanager
def serving_store() -> Iterator[int]:
    """Gives the port."""
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            with server.changed:
                server.is_closed = True
                server.changed.notify_all()
