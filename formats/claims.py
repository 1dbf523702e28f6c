"""The files of one command, so that no output destroys an input or another output.

Readers note each file, so a command only has to claim its outputs before its work. Outside a command this does nothing.
"""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from ..dialects.errors import PirkitError

PathLike = str | os.PathLike[str]


@dataclass
class _Files:
    inputs: set[Hashable] = field(default_factory=set)
    outputs: dict[Hashable, str] = field(default_factory=dict)
    """With the option that names each."""
    replaceable: set[Hashable] = field(default_factory=set)


_files: ContextVar[_Files | None] = ContextVar("files_of_command", default=None)


@contextlib.contextmanager
def one_command() -> Iterator[None]:
    token = _files.set(_Files())
    try:
        yield
    finally:
        _files.reset(token)


def _identity(path: PathLike) -> Hashable:
    """The same for every spelling of a file. None for a device or a pipe, which keeps nothing."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return os.path.realpath(path)
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def note_inputs(*paths: PathLike | None) -> None:
    if (files := _files.get()) is None:
        return
    for path in filter(None, paths):
        if os.path.isfile(path):
            files.inputs.add(_identity(path))
            if _identity(path) in files.outputs:
                expect_no_input(path)


def allow_replacing(*paths: PathLike | None) -> None:
    """These inputs are rewritten in place, with nothing lost."""
    if (files := _files.get()) is not None:
        files.replaceable.update(map(_identity, filter(None, paths)))


def is_same_file(a: PathLike | None, b: PathLike | None) -> bool:
    return bool(a and b and _identity(a) is not None and _identity(a) == _identity(b))


def is_input(path: PathLike) -> bool:
    files, key = _files.get(), _identity(path)
    return files is not None and key in files.inputs and key not in files.replaceable


def expect_no_input(path: PathLike) -> None:
    files = _files.get()
    if files is not None and is_input(path):
        writer = files.outputs.get(_identity(path), "an output")
        raise PirkitError(f"{path}: {writer} would overwrite this input of the command; choose another name")


def claim_output(option: str, path: PathLike | None) -> None:
    """Refuse now what writing would refuse after the work."""
    files = _files.get()
    if not path:
        return
    if files is not None and (key := _identity(path)) is not None:
        if files.outputs.setdefault(key, option) != option:
            raise PirkitError(f"{path}: {files.outputs[key]} and {option} would both write this file")
        expect_no_input(path)
    expect_writable(path)


def expect_writable(path: PathLike) -> None:
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if _identity(path) is not None:
            tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise PirkitError(f"{path}: cannot write it: {error.strerror}") from None
