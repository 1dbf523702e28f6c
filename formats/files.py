"""Reading users' files, and writing ours so that a failure leaves nothing half-written."""

import codecs
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from ..dialects.errors import PirkitError

STDIN = "<stdin>"


def read_bytes(path: str | os.PathLike[str] | None) -> bytes:
    try:
        return sys.stdin.buffer.read() if path is None else Path(path).read_bytes()
    except OSError as error:
        raise PirkitError(f"{path or STDIN}: cannot read it: {error.strerror}") from None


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
