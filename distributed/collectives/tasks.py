"""Calls that go on while their rank computes."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from ..errors import CollectiveTimeout


def seconds_of(timeout: timedelta | float) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)


class Task:
    """What a collective or a transfer returns. This one has completed already."""

    def is_completed(self) -> bool:
        """Whether the results are in place. Raises the call's error, if it has failed."""
        return True

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Returns once the results are in place. If `timeout` passes first, it raises, and the call goes on."""
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_sync(self) -> bool:
        return type(self) is Task


class _Queued(Task):
    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self.name, self._work = name, work
        self._done = threading.Event()
        self._error: BaseException | None = None
        self.is_settled = False
        """Whether the caller has learnt how it ended."""

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._error = error
        del self._work  # it holds the tensors
        self._done.set()

    def is_completed(self) -> bool:
        return self._done.is_set() and self.wait()

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        seconds = seconds_of(timeout) if timeout else None
        if not self._done.wait(seconds):
            raise CollectiveTimeout(f"{self.name} timed out after {seconds:g} s")
        self.is_settled = True
        if self._error:
            raise self._error
        return True


class Worker:
    """Runs one group's calls in order. A pool would keep a failing rank alive until its last call timed out."""

    def __init__(self) -> None:
        self._queue = queue.SimpleQueue[_Queued | None]()
        self._thread: threading.Thread | None = None
        self._started = deque[_Queued]()

    def start(self, name: str, work: Callable[[], None]) -> Task:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="pirkit collectives", daemon=True)
            self._thread.start()
        while self._started and self._started[0].is_settled:
            self._started.popleft()
        self._started.append(task := _Queued(name, work))
        self._queue.put(task)
        return task

    def drain(self) -> None:
        """Waits for every call, and raises an error that nobody has waited for."""
        while self._started:
            if not (task := self._started.popleft()).is_settled:
                task.wait()

    def stop(self) -> None:
        self.drain()
        self._queue.put(None)

    def _serve(self) -> None:
        while task := self._queue.get():
            task.run()
