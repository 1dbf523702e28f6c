"""Reading users' files, and writing ours so that a failure leaves nothing half-written."""

import codecs
import contextlib
import os
import sys
from collections.abc import Mapping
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
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PirkitError(f"{name}:{line}: this is not UTF-8 text (byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def write_files(files: Mapping[Path, bytes]) -> None:
    """Replace the files only once all of them are written."""
    staged: dict[Path, Path] = {}
    path = None
    try:
        for path, data in files.items():
            if path.exists() and not path.is_file():
                path.write_bytes(data)  # a device or a pipe; a folder fails here
                continue
            target = path.resolve()
            staged[target] = target.with_name(f".{target.name}.{os.getpid()}.tmp")
            staged[target].write_bytes(data)
        for path, temporary in staged.items():
            temporary.replace(path)
    except OSError as error:
        raise PirkitError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        for temporary in staged.values():
            if temporary.exists():
                temporary.unlink()
