"""Run a function on several ranks of this machine."""

import contextlib
import multiprocessing.spawn
import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..dialects.errors import PirkitError, suggest
from ..runtime.engines.processes import LOOPBACK, RankProcesses, local_launcher, require_module, serve
from ..runtime.launcher import launched_rank
from .collectives import session
from .errors import RankFailed
from .launch.supervisor import rank_environment

_OPTIONS = ("backend", "start_method", "print_config", "gpus", "xpus")
"""Paddle's options that change nothing for MPI ranks on CPUs."""


class SpawnContext:
    """A job that `spawn` started. Once it has ended, `results` holds what the function returned on each rank."""

    def __init__(self, job: RankProcesses, cleanup: contextlib.ExitStack, daemon: bool) -> None:
        self.results: list[Any] = []
        self.return_queues = [queue.SimpleQueue[Any]() for _ in range(job.count)]
        self._error: BaseException | None = None
        self._stop, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, args=[job, cleanup], name="pirkit spawn", daemon=daemon).start()

    def _watch(self, job: RankProcesses, cleanup: contextlib.ExitStack) -> None:
        try:
            with cleanup:
                while (results := job.poll()) is None:
                    if self._stop.wait(0.02):
                        raise RankFailed("the job was terminated")
            self.results = [pickle.loads(result) for result in results]
            for returned, result in zip(self.return_queues, self.results):
                returned.put(result)
        except Exception as error:
            self._error = RankFailed(str(error)) if type(error) is PirkitError else error
        finally:
            self._ended.set()

    def join(self, timeout: float | None = None) -> bool:
        """Whether the job has ended in time. Raises `RankFailed` if a rank has failed."""
        if self._ended.wait(timeout) and self._error:
            raise self._error
        return self._ended.is_set()

    def terminate(self) -> None:
        """End the ranks now."""
        self._stop.set()
        self._ended.wait()


def spawn(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> SpawnContext:
    """Call `func(*args)` on `nprocs` new processes; by default one for each CPU. Each first imports the main script.

    With `join=False` the job goes on in the background. This process waits for it at its end, unless `daemon` is set.
    """
    for name in (name for name in options if name not in _OPTIONS):
        hint = "; for several nodes, use launch" if name == "ips" else suggest(name, _OPTIONS)
        raise PirkitError(f"spawn: there is no option {name!r}{hint}")
    if launched_rank() is not None:
        raise PirkitError('spawn: this process is a rank already; call spawn under `if __name__ == "__main__":`')
    if not isinstance(nprocs, int) or (nprocs < 1 and nprocs != -1):
        raise PirkitError(f"spawn: nprocs must be a positive number or -1, not {nprocs!r}")
    if not callable(func) or not isinstance(args, list | tuple):
        raise PirkitError("spawn takes a function, and a tuple of its arguments")
    try:
        task = _parent_settings(), pickle.dumps((func, args), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        need = "the function must be at the top of a module, and its arguments must pickle"
        raise PirkitError(f"spawn: {need}: {error}") from None
    require_module("mpi", "mpi4py")
    with contextlib.ExitStack() as cleanup:
        job = cleanup.enter_context(RankProcesses(os.cpu_count() or 1 if nprocs == -1 else nprocs))
        for rank in range(job.count):
            job.give(rank, task)
        command = [*local_launcher(job.count), *job.command(__name__)]
        job.start("the job", command, {**LOOPBACK, "PYTHONUNBUFFERED": "1"}, stderr=None)
        context = SpawnContext(job, cleanup.pop_all(), daemon)
    if join:
        try:
            context.join()
        finally:
            context.terminate()
    return context


def _parent_settings() -> dict[str, Any]:
    """What `multiprocessing` would tell a child. Its own function for this also fixes the start method."""
    script, settings = sys.modules["__main__"], dict[str, Any](sys_path=sys.path, sys_argv=sys.argv)
    if name := getattr(getattr(script, "__spec__", None), "name", None):
        settings["init_main_from_name"] = name
    elif os.path.isfile(path := getattr(script, "__file__", "")):
        settings["init_main_from_path"] = os.path.abspath(path)
    return settings


def _work(task: tuple[dict[str, Any], bytes]) -> bytes:
    rank, count, result = launched_rank() or 0, int(sys.argv[2]), None
    os.environ.update(rank_environment(rank, count, ["127.0.0.1"]))
    try:
        session.world()  # MPI's start needs every rank, even one whose function never talks
        try:
            multiprocessing.spawn.prepare(task[0])
            func, args = pickle.loads(task[1])
            result = func(*args)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        session.finish()
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        frames = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        lines = traceback.format_exception(type(error), error, frames)
        raise RankFailed(f"rank {rank} failed:\n{''.join(lines).rstrip()}") from None


def main() -> None:
    """A rank that `spawn` started."""
    serve(lambda: launched_rank() or 0, _work)
