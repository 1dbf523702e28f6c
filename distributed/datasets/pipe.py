"""A file's bytes after a shell command. The command gets the open file as its input, and never sees the name."""

import contextlib
import os
import re
import select
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from typing import IO

from ...dialects.errors import PirkitError

_POLL_MILLISECONDS = 50
_UNZIPS = re.compile(r"\s*(\S*/)?(zcat|gzcat|gunzip|gzip|pigz|unpigz)(\s|\||$)")


def _unreadable(path: str, error: OSError | ValueError) -> PirkitError:
    if path.startswith(("hdfs:", "afs:")):
        return PirkitError(f"{path}: datasets read local files only; copy or mount it first")
    return PirkitError(f"{path}: cannot read it: {getattr(error, 'strerror', error)}")


def expect_files(paths: Iterable[str]) -> None:
    """A mistyped name should not wait until the files before it have been trained on."""
    for path in paths:
        try:
            os.stat(path)
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from None


class _Command:
    """A shell and all that it starts, as one process group."""

    def __init__(self, title: str, command: str, source: IO[bytes]) -> None:
        # With pipefail, a failure early in `a | b` is not hidden by b.
        bash = shutil.which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        self.title, self._log = title, tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*shell, "-c", "--", command],
            bufsize=0,
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        assert self._process.stdout
        self.output = self._process.stdout

    def has_ended(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def failure(self) -> str | None:
        code = self._process.returncode
        if code in (None, 0, -signal.SIGPIPE, 128 + signal.SIGPIPE):  # a later `head` had read enough
            return None
        cause = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"failed with status {code}"
        log = self.last_words().strip()
        return f"{self.title} {cause}" + f"; its error output ends with:\n{log}" * bool(log)

    def last_words(self, size: int = 1200) -> str:
        log = self._log.fileno()
        return os.pread(log, size, max(0, os.fstat(log).st_size - size)).decode(errors="replace")

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()


class Pipe:
    """Leaving the `with` block ends every process that it started. Setting `stop` ends any wait."""

    def __init__(self, path: str, command: str, stop: threading.Event) -> None:
        self._path, self._command, self._stop = path, command, stop
        self._commands: list[_Command] = []
        self.is_filtered = command.strip() not in ("", "cat")

    def __enter__(self) -> "Pipe":
        with contextlib.ExitStack() as stack:
            try:
                self._output: IO[bytes] = stack.enter_context(open(self._path, "rb", buffering=0))
            except (OSError, ValueError) as error:
                raise _unreadable(self._path, error) from None
            if self._path.endswith(".gz") and not _UNZIPS.match(self._command):
                self._add(stack, "unpacking it with gzip", "gzip -dc")
            if self.is_filtered:
                self._add(stack, f"pipe_command {self._command!r}", self._command)
            self._can_stall = not stat.S_ISREG(os.fstat(self._output.fileno()).st_mode)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _add(self, stack: contextlib.ExitStack, title: str, text: str) -> None:
        if os.name != "posix":
            raise PirkitError(f"{self._path}: {title} needs Linux or macOS")
        try:
            command = _Command(title, text, self._output)
        except (OSError, ValueError) as error:
            raise PirkitError(f"{self._path}: {title} could not start: {error}") from None
        stack.callback(command.end)
        self._output.close()  # or the command before would never learn that this one has left
        self._output = stack.enter_context(command.output)
        self._commands.append(command)

    def read(self, size: int) -> bytes:
        """Up to `size` bytes, and fewer if the command pauses. Nothing means the end."""
        chunks: list[bytes] = []
        while size and not self._stop.is_set():
            if self._can_stall and not self._is_ready():
                if chunks:
                    break
                continue
            try:
                chunk = self._output.read(size)
            except OSError as error:
                raise _unreadable(self._path, error) from None
            if not chunk:
                break
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)

    def _is_ready(self) -> bool:
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        return bool(poll.poll(_POLL_MILLISECONDS))

    def finish(self) -> None:
        """Waits for the commands. Raises if one failed, and otherwise passes on their warnings."""
        for command in self._commands:
            while not command.has_ended(_POLL_MILLISECONDS / 1000):
                if self._stop.is_set():
                    return
        self.raise_failure()
        for command in self._commands:
            sys.stderr.write(command.last_words())

    def raise_failure(self, patience: float = 0) -> None:
        for command in self._commands:
            if command.has_ended(patience) and (failure := command.failure()):
                raise PirkitError(f"{self._path}: {failure}")
