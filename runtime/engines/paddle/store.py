"""The table through which Paddle's ranks find each other. It imports nothing of ours, so that it starts at once.

Paddle's own server listens on every address of the machine. This one speaks its protocol on one address. It also
gives groups that share a ring id their own keys, and ends every wait when a rank dies.
"""

import contextlib
import socketserver
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator

HOST = "127.0.0.1"
ENTER, FORGET, LEAVE = "@enter", "@forget", "@leave"
"""Keys that a rank sets: to use the named table from now on, to drop a table, and to say that it ends on purpose."""
_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAITING, _READY, _NOT_READY = 1, 2, 3
_CHUNK = 1 << 24


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 4096

    def __init__(self, host: str, port: int) -> None:
        super().__init__((host, port), _Client)
        self.tables = defaultdict[bytes, dict[bytes, bytes]](dict)
        self.lock, self.is_closed = threading.Lock(), False
        self.waiting = defaultdict[tuple[bytes, bytes], threading.Event](threading.Event)

    def end_waits(self) -> None:
        with self.lock:
            self.is_closed = True
            for event in self.waiting.values():
                event.set()


class _Client(socketserver.StreamRequestHandler):
    server: _Server  # pyright: ignore[reportIncompatibleVariableOverride]
    disable_nagle_algorithm = True
    table_name, is_rank = b"", False

    def number(self, layout: str) -> int:
        return struct.unpack(layout, self.rfile.read(struct.calcsize(layout)))[0]

    def text(self) -> bytes:
        left, chunks = self.number("N"), list[bytes]()
        while left and (chunk := self.rfile.read(min(left, _CHUNK))):
            chunks.append(chunk)
            left -= len(chunk)
        return b"".join(chunks)

    def handle(self) -> None:
        with contextlib.suppress(struct.error, OSError, KeyError, ValueError):  # the rank has gone
            while True:
                self.wfile.write(self.answer(self.number("i"), self.text().removeprefix(b"/")))
        if self.is_rank:
            self.server.end_waits()

    def answer(self, command: int, key: bytes) -> bytes:
        table = self.server.tables[self.table_name]
        if command == _SET:
            self.set(key, self.text())
            return b""
        if command == _ADD:
            amount = self.number("q")
            with self.server.lock:
                total = int(table.get(key, b"0")) + amount
                table[key] = b"%d" % total
            self.wake(key)
            return struct.pack("q", total)
        if command == _CHECK:
            return struct.pack("i", _READY if key in table else _NOT_READY)
        with self.server.lock:
            event = None if key in table or self.server.is_closed else self.server.waiting[self.table_name, key]
        if event:
            event.wait()
        found = table[key]
        return struct.pack("i", _STOP_WAITING) if command == _WAIT else struct.pack("N", len(found)) + found

    def set(self, key: bytes, value: bytes) -> None:
        if key == ENTER.encode():
            self.table_name, self.is_rank = value, True
        elif key == FORGET.encode():
            self.server.tables.pop(value, None)
        elif key == LEAVE.encode():
            self.is_rank = False
        else:
            self.server.tables[self.table_name][key] = value
            self.wake(key)

    def wake(self, key: bytes) -> None:
        with self.server.lock:
            if event := self.server.waiting.pop((self.table_name, key), None):
                event.set()


@contextlib.contextmanager
def serving_store(host: str = HOST, port: int = 0) -> Iterator[int]:
    """Gives the port."""
    with _Server(host, port) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            server.end_waits()


@contextlib.contextmanager
def serving_store_apart(host: str, port: int) -> Iterator[int]:
    """In another process, for a rank, whose Python stands still in some of Paddle's calls. It ends with this one."""
    command = [sys.executable, "-I", __file__, host, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        answer = process.stdout.readline().strip()
        if not answer.isdecimal():
            raise OSError(answer)
        yield int(answer)


def _main(host: str, port: str) -> None:
    try:
        with serving_store(host, int(port)) as taken:
            print(taken, flush=True)
            sys.stdin.read()
    except (OSError, OverflowError) as error:
        print(error, flush=True)
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    _main(*sys.argv[1:])
