"""Ranks as processes of this machine. They talk to their parent through a private folder, and never outlive it."""

import contextlib
import importlib.util
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from ...dialects.errors import PirkitError
from ...formats.files import drafts, write_files

MAX_PROCESSES = 256
LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo"}
"""Keeps MPI to shared memory and the loopback interface."""
_POLL_SECONDS = 0.02
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_held: list[IO[bytes]] = []


def missing_extra(engine: str, cause: str) -> PirkitError:
    return PirkitError(f"the {engine} engine {cause}; install it with: pip install 'pirkit[{engine}]'")


def require_module(engine: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise missing_extra(engine, f"needs the Python package {module}")


def mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise missing_extra("mpi", f"cannot load MPI ({str(error).splitlines()[0]})") from None
    return MPI.COMM_WORLD


def mpich_program(name: str) -> str:
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise missing_extra("mpi", f"needs {name} of the mpich package, unless a launcher has started the ranks")
    return found


def local_launcher(count: int) -> list[str]:
    """MPICH's launcher for one machine talks to its ranks through socket pairs; `mpiexec` opens a port to all.

    It closes a rank's output at the first byte that is not ASCII, so the ranks write past it, to descriptors 3 and 4.
    They keep its pipes open, by which it knows that they are running.
    """
    outside, inside = 'exec "$@" 3>&1 4>&2 5>&1 6>&2', 'exec "$@" 5>&1 6>&2 >&3 2>&4 3>&- 4>&-'
    launcher = [mpich_program("mpiexec.gforker"), "-n", str(count)]
    return ["/bin/sh", "-c", outside, "sh", *launcher, "/bin/sh", "-c", inside, "sh"]


def _store(path: Path, value: Any) -> None:
    """Whoever sees the file sees all of it."""
    write_files({path: lambda stream: pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)})


def _fetch(path: Path) -> Any:
    with path.open("rb") as stream:
        return pickle.load(stream)


def _take(path: Path) -> Any:
    value = _fetch(path)
    path.unlink()
    return value


def _wait_until(is_done: Callable[[], bool]) -> None:
    """Pauses grow with the wait, so that a short step is not held up and a long one costs nothing."""
    start = time.monotonic()
    while not is_done():
        time.sleep(min(2e-4 + (time.monotonic() - start) / 20, _POLL_SECONDS))


class RankProcesses:
    """The parent's side. Leaving the `with` block, in any way, ends every process that it started."""

    def __init__(self, count: int) -> None:
        if count > MAX_PROCESSES:
            raise PirkitError(f"cannot start {count} processes on one machine; the limit is {MAX_PROCESSES}")
        if os.name != "posix":
            raise PirkitError("ranks run as processes only on Linux and macOS; use --engine sim")
        self.count = count
        self._processes: dict[str, subprocess.Popen[Any]] = {}

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="pirkit-"))
        self.sign_of_life = self.folder / "parent"
        self._alive = _lock(self.sign_of_life)
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        self._alive.close()
        for process in self._processes.values():
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def give(self, rank: int, task: Any) -> None:
        _store(self.folder / f"task-{rank}", task)

    def command(self, module: str, function: str = "main") -> list[str]:
        """What runs a module's function on the folder."""
        return [
            sys.executable,
            "-P",
            "-c",
            f"from {module} import {function}; {function}()",
            str(self.folder),
            str(self.count),
        ]

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> None:
        """`streams` are `Popen`'s. By default the output is this process's, and the errors go to `log(name)`."""
        threads = dict.fromkeys(_THREAD_SETTINGS, str(max(1, (os.cpu_count() or 1) // self.count)))
        with (self.folder / f"log-{name}").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env={**threads, **os.environ, **environment},
                start_new_session=True,
                **{"stderr": log, **streams},
            )

    def process(self, name: str) -> subprocess.Popen[Any]:
        return self._processes[name]

    def log(self, name: str) -> str:
        return (self.folder / f"log-{name}").read_text(errors="replace")

    def ask(self, tasks: Sequence[Any]) -> list[Any]:
        """Give each rank a task, and wait for the results. Ranks that `serve_calls` then wait for the next."""
        for rank, task in enumerate(tasks):
            self.give(rank, task)
        _wait_until(self._have_answered)
        return self._take_results()

    def results(self) -> list[Any]:
        """Waits for all ranks. The first one that fails ends the wait, with its error."""
        _wait_until(self._have_answered)
        self._let_finish()
        return self._take_results()

    def poll(self) -> list[Any] | None:
        """As `results`, but None while the ranks are at work."""
        return self.results() if self._have_answered() else None

    def _take_results(self) -> list[Any]:
        return [_take(self.folder / f"result-{rank}") for rank in range(self.count)]

    def _have_answered(self) -> bool:
        codes = {name: process.poll() for name, process in self._processes.items()}
        started = [name for name in os.listdir(self.folder) if name.startswith("alive-")]
        ended = sorted(int(name[6:]) for name in started if not _is_locked(self.folder / name))
        files = os.listdir(self.folder)
        if sum(name.startswith("result-") for name in files) == self.count:
            return True
        # A rank that reports an error stays alive, so a death comes first: it may have caused the errors.
        for rank in ended:
            if f"result-{rank}" not in files:
                raise PirkitError(self._obituary(f"rank {rank}"))
        for name, code in codes.items():
            if code or None not in codes.values():
                raise PirkitError(self._obituary(name))
        if errors := sorted(name for name in files if name.startswith("error-")):
            raise _fetch(self.folder / errors[0])
        return False

    def _let_finish(self) -> None:
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)

    def _obituary(self, name: str) -> str:
        holder, cause = name if name in self._processes else next(iter(self._processes)), "ended without a result"
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._processes[holder].wait(0.5)
            cause = (
                f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"{cause} (status {code})"
            )
        log = self.log(holder).strip()
        return f"{name} {cause}" + f"; the output ends with:\n{log[-1200:]}" * bool(log)


def _lock(path: Path) -> IO[bytes]:
    """A sign of life: the system frees the lock however this process ends."""
    import fcntl

    with drafts(path) as [draft]:
        stream = draft.open("wb")
        fcntl.flock(stream, fcntl.LOCK_EX)
    return stream


def _is_locked(path: Path, wait: bool = False) -> bool:
    import fcntl

    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _end_with_parent(folder: Path) -> None:
    _is_locked(folder / "parent", wait=True)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def as_error(error: Exception, rank: int) -> PirkitError:
    """Any fault as a message that can travel between processes."""
    if isinstance(error, PirkitError):
        return error if type(error).__module__.startswith("pirkit.") else PirkitError(str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return PirkitError(f"rank {rank}: {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}")


def serve(find_rank: Callable[[], int], work: Callable[[Any], Any]) -> None:
    """A rank's side: do the task that the parent gave it."""
    serve_calls(find_rank, work, is_last=lambda task: True)


def serve_calls(
    find_rank: Callable[[], int], work: Callable[[Any], Any], is_last: Callable[[Any], bool] = lambda task: task is None
) -> None:
    """As `serve`, for one task after another."""
    folder = Path(sys.argv[1])
    watcher = threading.Thread(target=_end_with_parent, args=[folder], daemon=True)
    watcher.start()
    for sign in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(sign, signal.SIG_IGN)  # MPI's launcher sends these when a rank dies, and would hide which
    rank = find_rank()
    try:
        _held.append(_lock(folder / f"alive-{rank}"))
        # MPI spins while it waits for the last rank to start, and so delays it.
        while not all((folder / f"alive-{peer}").exists() for peer in range(int(sys.argv[2]))):
            time.sleep(_POLL_SECONDS)
        inbox, has_ended = folder / f"task-{rank}", False
        while not has_ended:
            _wait_until(inbox.exists)
            task = _take(inbox)
            has_ended = is_last(task)
            _store(folder / f"result-{rank}", work(task))
            del task  # it may hold all of the rank's first state
    except Exception as error:
        with contextlib.suppress(PirkitError):
            _store(folder / f"error-{rank:04}", as_error(error, rank))
            watcher.join()  # leaving now would make the others fail too, and hide the cause
        os._exit(1)
