"""Reading users' files, and writing ours so that a failure leaves nothing half-written."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from ..dialects.errors import PirkitError
from .claims import expect_no_input, is_input, note_inputs
from .limits import memory_bytes, show_bytes

STDIN = "<stdin>"
Content = bytes | Callable[[BinaryIO], None]
"""A file's bytes, or a function that writes them."""
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


def read_bytes(path: str | os.PathLike[str] | None, limit: int | None = None) -> bytes:
    """The default limit is the machine's memory."""
    limit, name = limit or memory_bytes(), path or STDIN
    note_inputs(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path is None else open(path, "rb") as file:
            size, chunks = os.path.getsize(path) if path else 0, list[bytes]()
            if 0 < size <= limit:
                return file.read()
            while size <= limit and (chunk := file.read(1 << 24)):  # a pipe has no size
                chunks.append(chunk)
                size += len(chunk)
    except OSError as error:
        raise PirkitError(f"{name}: cannot read it: {error.strerror}") from None
    if size > limit:
        raise PirkitError(f"{name}: the file is larger than the limit of {show_bytes(limit)}")
    return b"".join(chunks)


def decode(data: bytes, name: str) -> str:
    """Text as editors save it: with or without a byte-order mark, and with any line ending."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PirkitError(f"{name}:{line}: this is not UTF-8 text (byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@contextlib.contextmanager
def _handling(signals: Sequence[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can handle a signal, and only a handler that Python knows can be put back."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in signals if is_main and signal.getsignal(number) is not None]
    before = {number: signal.signal(number, lambda number, frame: handler(number)) for number in taken}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def _removing(files: Sequence[Path]) -> Iterator[None]:
    """The files go when the block ends, even if a signal ends the process."""

    def remove() -> None:
        for file in files:
            with contextlib.suppress(OSError):
                file.unlink()

    def end(number: int) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with _handling([number for number in _ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL], end):
        try:
            yield
        finally:
            remove()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal waits until the block has ended."""
    waiting: list[int] = []
    try:
        with _handling([*_ENDING_SIGNALS, signal.SIGINT], waiting.append):
            yield
    finally:
        for number in waiting:
            signal.raise_signal(number)


@contextlib.contextmanager
def drafts(*paths: Path, durable: bool = False) -> Iterator[list[Path]]:
    """Files to write in place of `paths`. If the block succeeds they replace them, in order and each atomically.

    A replaced file keeps its mode and owner. With `durable`, the order also holds if the machine loses power.
    """
    # A name that is near the system's limit has no room for more.
    files = [path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}.tmp") for path in paths]
    with _removing(files):
        replaced = {file: path for file, path in zip(files, paths) if path.is_file()}
        for file in replaced:
            file.touch(0o600)  # private until it has the mode of the file that it replaces
        yield files
        for file, path in replaced.items():
            _inherit(file, path)
        with _uninterrupted():
            for file, path in zip(files, paths):
                if durable:
                    _flush(file, path.parent)
                file.replace(path)
                if durable:
                    _flush(path.parent)


def _inherit(file: Path, original: Path) -> None:
    """Some file systems keep no owner or mode, and only root may give a file away."""
    with contextlib.suppress(OSError, AttributeError):
        os.chown(file, -1, original.stat().st_gid)
        os.chown(file, original.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(original, file)


def _flush(*paths: Path) -> None:
    if os.name != "posix":
        return
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _write(path: Path, content: Content) -> None:
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    with path.open("wb") as stream:
        content(stream)


def write_files(files: Mapping[Path, Content], *, durable: bool = False) -> None:
    """Replace the files only once all of them are written. An input of the command may only stay as it is."""
    path, regular = None, list[Path]()
    try:
        unchanged = {path for path in files if is_input(path) and path.read_bytes() == files[path]}
        for path in files.keys() - unchanged:
            expect_no_input(path)
        for path, content in files.items():
            if path.exists() and not path.is_file():
                _write(path, content)  # a device or a pipe; a folder fails here
            elif path not in unchanged:
                regular.append(path)
        with drafts(*map(Path.resolve, regular), durable=durable) as temporaries:
            for path, temporary in zip(regular, temporaries):
                _write(temporary, files[path])
    except OSError as error:
        raise PirkitError(f"{error.filename2 or path}: cannot write it: {error.strerror}") from None
