"""Processes that no launcher has joined find each other at an address. They exchange lines of JSON."""

import contextlib
import json
import select
import socket
import time
from collections.abc import Iterator
from typing import Any

from .errors import CollectiveTimeout, CommunicationError

Address = tuple[str, int]
_VERSION = 1
_LONGEST_LINE = 1 << 20
_GREETING_SECONDS = 5


class Line:
    """A connection to one other process, which errors call `name`."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.connection, self.name, self._received = connection, name, b""

    def say(self, **message: Any) -> None:
        """If the other side has gone, the next `hear` tells."""
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps({"pirkit": _VERSION, **message}).encode() + b"\n")

    def hear(self, seconds: float) -> dict[str, Any] | None:
        """The next message, if it comes in time. One with an `error` is raised."""
        deadline = time.monotonic() + seconds
        while b"\n" not in self._received and len(self._received) < _LONGEST_LINE:
            if not select.select([self.connection], [], [], max(0, deadline - time.monotonic()))[0]:
                return None
            more = b""
            with contextlib.suppress(OSError):
                more = self.connection.recv(1 << 16)
            if not more:
                raise CommunicationError(f"{self.name} has left the job")
            self._received += more
        text, _, self._received = self._received.partition(b"\n")
        message = None
        with contextlib.suppress(ValueError, RecursionError):
            message = json.loads(text)
        if not isinstance(message, dict) or message.get("pirkit") != _VERSION:
            raise CommunicationError(f"{self.name} is not part of a pirkit job of this version")
        if "error" in message:
            raise CommunicationError(message["error"])
        return message

    def close(self) -> None:
        self.connection.close()


def listen(address: Address) -> socket.socket:
    try:
        return socket.create_server(address)
    except OSError as error:
        raise CommunicationError(f"cannot listen at {address[0]}:{address[1]}: {error.strerror}") from None


def arrivals(server: socket.socket, seconds: float) -> Iterator[tuple[Line, dict[str, Any]]]:
    """Each process that connects in time, with its first message. Strangers are turned away."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and select.select([server], [], [], left)[0]:
        connection, (host, _) = server.accept()
        line, greeting = Line(connection, host), None
        with contextlib.suppress(CommunicationError):
            greeting = line.hear(_GREETING_SECONDS)
        if greeting:
            yield line, greeting
        else:
            line.close()


def connect(address: Address, name: str, seconds: float) -> Line:
    """Tries until the other side listens."""
    deadline, name = time.monotonic() + seconds, f"{name} at {address[0]}:{address[1]}"
    while True:
        try:
            return Line(socket.create_connection(address, min(seconds, _GREETING_SECONDS)), name)
        except OSError as error:
            if time.monotonic() > deadline:
                cause = error.strerror or error
                raise CollectiveTimeout(f"timed out after {seconds:g} s, waiting for {name}: {cause}") from None
            time.sleep(0.1)
