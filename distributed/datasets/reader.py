"""Files to samples, a thread for each open file. The order never depends on timing."""

import atexit
import codecs
import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterator, Sequence

from ...dialects.errors import PirkitError
from .parser import BadLine, SlotFormat
from .pipe import Pipe, expect_files
from .slots import Samples, regroup

CHUNK_BYTES = 1 << 19
"""Small enough for the arrays made of it to stay in the cache."""
_MANY_SLOTS = 64
"""A ragged slot costs a few calls in each chunk, so beyond this many the chunks are twice as large."""
LINE_LIMIT = 1 << 24
TURN = 1024
_CHUNKS_AHEAD = 2


def read_file(path: str, command: str, form: SlotFormat, stop: threading.Event) -> Generator[Samples]:
    """The samples of a file, a chunk at a time. If `stop` is set, they end early."""
    with Pipe(path, command, stop) as pipe:
        line, unfinished = 1, b""
        size = CHUNK_BYTES if len(form.slots) <= _MANY_SLOTS else 2 * CHUNK_BYTES
        try:
            while chunk := pipe.read(size):
                end = chunk.rfind(b"\n")
                if end >= 0:
                    samples, lines = form.parse(_without_marks(unfinished + memoryview(chunk)[:end]))
                    yield samples
                    line, unfinished = line + lines, b""
                unfinished += chunk[end + 1 :]
                if len(unfinished) > LINE_LIMIT:
                    raise BadLine(0, f"the line is longer than {LINE_LIMIT >> 20} MiB")
            pipe.finish()
            if unfinished and not stop.is_set():
                yield form.parse(_without_marks(unfinished))[0]
        except BadLine as error:
            pipe.raise_failure(patience=0.5)  # a failing command is the likelier cause
            origin = f" (the line is counted in the output of pipe_command {command!r})" * pipe.is_filtered
            raise PirkitError(f"{path}:{line + error.index}: {error}{origin}") from None


def _without_marks(text: bytes) -> bytes:
    """Files that were joined have byte-order marks at the start of later lines too."""
    return text if text.isascii() else text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


class Workers:
    """Threads that share a signal to stop. Those still running at exit get it, so no command outlives us."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._threads: list[threading.Thread] = []
        atexit.register(self.close)

    def start(self, thread: threading.Thread) -> None:
        thread.daemon = True
        thread.start()
        self._threads = [other for other in self._threads if other.is_alive()] + [thread]

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close us from any thread
                thread.join()

    def close(self) -> None:
        self.stop.set()
        self.join()
        atexit.unregister(self.close)


def stream(paths: Sequence[str], command: str, form: SlotFormat, threads: int) -> Generator[Samples]:
    """Holds a few chunks of each open file. The open files take turns of `TURN` samples."""
    expect_files(paths)
    with contextlib.closing(Workers()) as workers:
        files = (_read_ahead(read_file(path, command, form, workers.stop), workers) for path in paths)
        if min(threads, len(paths)) == 1:
            yield from itertools.chain.from_iterable(files)
            return
        turns = (regroup(file, TURN) for file in files)
        active = collections.deque(itertools.islice(turns, threads))
        while active:
            file = active.popleft()
            if (samples := next(file, None)) is None:
                active.extend(itertools.islice(turns, 1))
            else:
                yield samples
                active.append(file)


def _read_ahead(chunks: Generator[Samples], workers: Workers) -> Iterator[Samples]:
    ready = queue.Queue[Samples | Exception | None](_CHUNKS_AHEAD)

    def put(item: Samples | Exception | None) -> None:
        while not workers.stop.is_set():
            with contextlib.suppress(queue.Full):
                return ready.put(item, timeout=0.05)

    def produce() -> None:
        try:
            for samples in chunks:
                put(samples)
            put(None)
        except Exception as error:
            put(error)

    def consume() -> Iterator[Samples]:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    workers.start(threading.Thread(target=produce))
    return consume()


class Loading:
    """Reads whole files in the background."""

    def __init__(self, paths: Sequence[str], command: str, form: SlotFormat, threads: int) -> None:
        expect_files(paths)
        self._command, self._form = command, form
        self._waiting = collections.deque(enumerate(paths))
        self._parts: list[list[Samples]] = [[] for _ in paths]
        self._errors: list[Exception] = []
        self._workers = Workers()
        for _ in range(min(threads, len(paths))):
            self._workers.start(threading.Thread(target=self._work))

    def _work(self) -> None:
        stop = self._workers.stop
        while not stop.is_set():
            try:
                index, path = self._waiting.popleft()
            except IndexError:
                return
            try:
                chunks = read_file(path, self._command, self._form, stop)
                self._parts[index].extend(samples.without_zeros() for samples in chunks)
            except Exception as error:
                self._errors.append(error)
                stop.set()

    def result(self) -> Samples:
        """Waits. The samples are in the order of the files."""
        with contextlib.closing(self._workers):
            self._workers.join()
        parts, self._parts = self._parts, []
        if self._errors:
            raise self._errors[0]
        return Samples.join([Samples.none(self._form.slots), *itertools.chain.from_iterable(parts)])

    def cancel(self) -> None:
        self._workers.close()
