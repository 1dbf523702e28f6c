"""The two ways to fail: passes that are run here, and a command. A smaller program must fail in the same way."""

import contextlib
import io
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
import traceback
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xdsl.passes import ModulePass

from ...dialects.errors import PirkitError
from ...formats.files import write_files
from ...formats.plan import Plan
from ...verify.checker import CheckFailed
from ...verify.exact.verifier import NotEqual
from ..compiling import Compilation
from .cases import Case
from .files import data_paths, files_of

_PARTICULARS = re.compile(r"""\S*[/\\]\S*|\S*\d\S*|'[^']*'|"[^"]*"|<\w+>\S*|\ in\ (?=/)""", re.VERBOSE)
_PATIENCE = 10
"""A command may take this many times as long as it first took, and as many seconds more."""


class Failure(NamedTuple):
    message: str
    kind: Hashable
    """What another failure must share to be the same one."""


def _gist(message: str, words: int) -> tuple[str, ...]:
    """Its first words, less the places, names and numbers, which change as the program shrinks."""
    return tuple(re.findall(r"[\w.-]+", _PARTICULARS.sub(" ", message))[:words])


def _kind_of(error: Exception) -> Hashable:
    if isinstance(error, CheckFailed):
        return "results differ" if error.__cause__ is None else "does not run"
    if isinstance(error, NotEqual):
        return error.verdict.outcome
    if isinstance(error, PirkitError):
        return type(error), _gist(str(error), 12)
    raised_at = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), raised_at.filename, raised_at.lineno


@dataclass(frozen=True)
class Passes:
    passes: Sequence[ModulePass]
    check: bool
    verify: bool

    def failure(self, case: Case) -> Failure | None:
        compilation = Compilation(case.module.clone(), Plan(), self.passes, is_reported=False)
        finished: list[None] = []
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                if self.check:
                    compilation.check_with(case.inputs, case.params)
                if self.verify:
                    compilation.verify_each()
                compilation.run(passed=lambda: finished.append(None))
        except Exception as error:  # whatever a faulty pass raises is the failure to keep
            culprit = self.passes[min(len(finished), len(self.passes) - 1)].name
            message = str(error) if isinstance(error, PirkitError) else f"{culprit}: {type(error).__name__}: {error}"
            return Failure(message, (culprit, _kind_of(error)))
        return None


class Command:
    """It fails if its exit status is not 0, as for `mlir-reduce`. `name` is that of the file that it is given."""

    def __init__(self, words: Sequence[str], name: str) -> None:
        self.words = words if any("{}" in word for word in words) else [*words, "{}"]
        self.name = name
        self._seconds: float | None = None

    @property
    def needs_data(self) -> bool:
        return any("{inputs}" in word or "{params}" in word for word in self.words)

    def line_for(self, path: Path) -> list[str]:
        inputs, params = data_paths(path)
        files = {"{}": path, "{inputs}": inputs, "{params}": params}
        return [re.sub(r"\{(inputs|params|)\}", lambda found: str(files[found[0]]), word) for word in self.words]

    def failure(self, case: Case) -> Failure | None:
        if self.needs_data and case.inputs is None:
            return None
        with tempfile.TemporaryDirectory(prefix="pirkit-reduce-") as folder:
            path = Path(folder, self.name)
            try:
                write_files(files_of(case, path))
            except PirkitError:
                if self._seconds is None:
                    raise
                return None
            status, out, err = self._run(self.line_for(path))
        if not status:
            return None
        out, err = (text.replace(folder + os.sep, "") for text in (out, err))
        last_line = err.strip().rpartition("\n")[2]
        return Failure(f"{out}{err}".strip(), (status, _gist(last_line.replace(self.name, ""), 4)))

    def _run(self, line: list[str]) -> tuple[int, str, str]:
        """A command that hangs is ended with all that it started, and counts as not failing."""
        start, pipe = time.monotonic(), subprocess.PIPE
        try:
            process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, process_group=0)
        except OSError as error:
            raise PirkitError(f"--test: cannot run {shlex.quote(line[0])}: {error.strerror}") from None
        with process:
            try:
                out, err = process.communicate(timeout=self._seconds)
            except subprocess.TimeoutExpired:
                return 0, "", ""
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        self._seconds = self._seconds or _PATIENCE * (time.monotonic() - start + 1)
        return process.returncode, out.decode(errors="replace"), err.decode(errors="replace")
