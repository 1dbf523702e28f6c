"""Reading users' files, and writing ours so that a failure leaves nothing half-written."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..dialects.errors import PirkitError
from .limits import memory_bytes, show_bytes

STDIN = "<stdin>"


def read_bytes(path: str | os.PathLike[str] | None, limit: int | None = None) -> bytes:
    """The default limit is the machine's memory."""
    limit, name = limit or memory_bytes(), path or STDIN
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
def drafts(*paths: Path, durable: bool = False) -> Iterator[list[Path]]:
    """Files to write in place of `paths`. If the block succeeds they replace them, in order and each atomically.

    With `durable`, that also holds if the machine loses power.
    """
    files = [path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in paths]
    try:
        yield files
        for file, path in zip(files, paths):
            if durable:
                _flush(file, path.parent)
            file.replace(path)
            if durable:
                _flush(path.parent)
    finally:
        for file in files:
            with contextlib.suppress(OSError):
                file.unlink()


def _flush(*paths: Path) -> None:
    if os.name != "posix":
        return
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_files(files: Mapping[Path, bytes], *, durable: bool = False) -> None:
    """Replace the files only once all of them are written."""
    path, regular = None, list[Path]()
    try:
        for path, data in files.items():
            if path.exists() and not path.is_file():
                path.write_bytes(data)  # a device or a pipe; a folder fails here
            else:
                regular.append(path)
        with drafts(*map(Path.resolve, regular), durable=durable) as temporaries:
            for path, temporary in zip(regular, temporaries):
                temporary.write_bytes(files[path])
    except OSError as error:
        raise PirkitError(f"{error.filename2 or path}: cannot write it: {error.strerror}") from None
