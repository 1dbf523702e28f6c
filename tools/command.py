"""What the commands share: users' files of definitions, and errors without tracebacks."""

import contextlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.passes import ModulePass

from ..dialects.collector import collector_paused
from ..dialects.errors import PirkitError, PirkitWarning
from ..drr.language import Pattern
from ..formats.claims import note_inputs, one_command
from ..passes.base import PatternPass
from ..passes.registry import find_pass, register_pass
from ..runtime.user_files import import_file

_loaded: set[str] = set()


def load_definitions(paths: Sequence[str]) -> None:
    """Import users' files. Their ops and rules register themselves; each pass and pattern gets a pass name."""
    for index, path in enumerate(paths):
        note_inputs(path)
        _loaded.add(os.path.abspath(path))
        module = import_file(path, index)
        found = list(vars(module).values())
        for item in found:
            is_own_pass = isinstance(item, type) and issubclass(item, ModulePass) and item.__module__ == module.__name__
            if is_own_pass and isinstance(name := vars(item).get("name"), str):
                register_pass(name)(item)
        for item in found:
            if isinstance(item, Pattern) and find_pass(item.name) is None:
                register_pass(item.name)(type(item.name, (PatternPass,), {"patterns": (item,), "__doc__": item.doc}))


def _in_users_file(error: BaseException) -> str | None:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if os.path.abspath(frame.filename) in _loaded
    ]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None


def _drop_output() -> None:
    """Or Python would try to write the rest as it exits, and report that too."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_command(name: str, body: Callable[[], None]) -> int:
    """Bad input, and faults in a loaded file, are one message. A fault of ours keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as in files, whatever the locale
    show = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, PirkitWarning):
            print(f"{name}: warning: {message}", file=sys.stderr)
        else:
            show(message, category, *rest)

    try:
        with one_command(), collector_paused(), warnings.catch_warnings():
            warnings.showwarning = show_warning
            body()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _drop_output()
        return 141
    except Exception as error:
        where, message = _in_users_file(error), str(error)
        if isinstance(error, MemoryError):
            message = f"out of memory: {message}"
        elif isinstance(error, OSError) and error.strerror and where is None:
            message = f"{error.filename or 'cannot write the output'}: {error.strerror}"
            if error.filename is None:
                _drop_output()
        elif not isinstance(error, PirkitError):
            if where is None:
                raise
            message = f"{type(error).__name__}: {message}"
        prefix = f"{where}: " if where and not message.startswith(where.rpartition(":")[0]) else ""
        print(f"{name}: error: {prefix}{message[:3000]}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    return 0
