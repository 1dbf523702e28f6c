"""Ranks as MPI processes: started here on one machine, or already running under a cluster's launcher."""

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp

from ....analysis.liveness import Lifetimes
from ....dialects.define.context import KernelContext, enter_context
from ....dialects.define.kinds import python_value
from ....dialects.errors import PirkitError
from ....dialects.ir.places import describe
from ....dialects.ir.program import main_function
from ....dialects.ir.xdsl_internals import location
from ....dialects.ps.job import ranks_of
from ....formats.mlir.text import new_context, parse_mlir, print_mlir
from ...interpreter import Request, Step
from ...launcher import launched_rank, launched_size
from ...overlap import Stream
from ...rank import InterpretedRank, RankResult, Tensors
from ...transfers import Mail, Note, Transfer
from ...user_files import import_file
from ..processes import LOOPBACK, RankProcesses, local_launcher, mpi_world, require_module, serve
from ..ranks import LaunchedRanks, Ranks, Shards, StartedRanks, serve_rank
from ..sim import blame, group_of, signature, waiting_at
from . import collectives as mpi_collectives
from .meetings import Meetings

Start = Callable[[ModuleOp, int, Any], Step]
"""A module's function, which gives a rank's generator from the program, the rank and its task."""
_NOTES, _POLL_SECONDS = "notes", 0.02


class _Services:
    """Serves what one rank's generator asks for."""

    meetings: Meetings

    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.world = function, mpi_world()
        if self.world.size != (launched_size() or self.world.size):
            cause = "mpi4py has loaded another MPI library than MPICH, whose launcher pirkit uses"
            raise PirkitError(f"the ranks cannot find each other: {cause}; start them with that library's mpiexec")
        self.communicators: dict[tuple[int, ...], Any] = {}
        from mpi4py import MPI

        self.stream = Stream(self.serve, has_threads=MPI.Query_thread() >= MPI.THREAD_SERIALIZED)

    def communicator(self, members: tuple[int, ...]) -> Any:
        if members not in self.communicators:
            self.communicators[members] = self.world.Create_group(self.world.group.Incl(members))
        return self.communicators[members]

    def serve(self, request: Request) -> np.ndarray:
        op, rank = request.op, self.world.rank
        members = group_of(self.function, rank, request)
        shapes = self.meetings.meet(members, signature(request), request.tensor.shape, lambda: waiting_at(request))
        group = mpi_collectives.Group(self.communicator(members), op["over"], shapes)
        enter_context(KernelContext(op["over"].coordinates(members.index(rank))))
        try:
            return mpi_collectives.serve(op.DEFINITION, request.tensor, group, dict(op.call.attributes))
        except ValueError as error:
            raise PirkitError(f"{describe(op)}: {error}") from None

    def transfer(self, transfer: Transfer) -> np.ndarray | None:
        self.stream.drain()
        if transfer.tensor is None:
            return self.meetings.collect(transfer.peer, transfer.key, transfer.description)
        self.meetings.post(transfer.peer, transfer.key, transfer.tensor)
        return None

    def mail(self, mail: Mail) -> Any:
        self.stream.drain()
        if mail.body is None or mail.peer is None:
            return self.meetings.collect_mail(mail.peer, mail.description)
        return self.meetings.post(mail.peer, None, mail.body)

    def run(self, running: Step, on_note: Callable[[Any], None]) -> Any:
        services = {Transfer: self.transfer, Mail: self.mail, Note: lambda note: on_note(note.value)}
        self.meetings, reply = Meetings(self.world), None
        while True:
            try:
                request = running.send(reply)
            except StopIteration as end:
                self.stream.drain()
                self.meetings.finish()
                return end.value
            except PirkitError as error:
                raise blame(error, self.world.rank, self.world.size) from None
            reply = services.get(type(request), self.stream.answer)(request)

    def close(self) -> None:
        while self.communicators:
            self.communicators.popitem()[1].Free()


@dataclass(frozen=True)
class _Portable:
    """A program for another process: its text, and where each op came from, which errors name."""

    text: str
    places: list[tuple[str, int, int] | None]
    load: list[str]

    @staticmethod
    def of(module: ModuleOp, load: Sequence[str]) -> "_Portable":
        places = [
            (python_value(at.filename), at.line.data, at.column.data) if isinstance(at, FileLineColLoc) else None
            for at in (op.location for op in module.walk())
        ]
        return _Portable(print_mlir(module), places, [os.path.abspath(path) for path in load])

    def module(self) -> ModuleOp:
        for index, path in enumerate(self.load):
            import_file(path, index)
        try:
            module = parse_mlir(self.text, "<program>", new_context(allow_unregistered=True))
        except PirkitError as error:
            raise PirkitError(
                f"the ranks cannot read the program; `load` must name each file of ops: {error}"
            ) from None
        for op, at in zip(module.walk(), self.places):
            op.location = location(*(at or self.places[0] or ("<program>", 0, 0)))
        return module


def _leave_note(value: Any) -> None:
    with Path(sys.argv[1], _NOTES).open("ab") as stream:
        pickle.dump(value, stream)


def _pass_on_notes(path: Path, offset: int, on_note: Callable[[Any], None]) -> int:
    """Those that are whole, from the offset on. Gives the offset after them."""
    with path.open("rb") as stream:
        stream.seek(offset)
        while True:
            try:
                value = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):
                return offset
            offset = stream.tell()
            on_note(value)


def _run_rank(module: ModuleOp, start: Start, task: Any, on_note: Callable[[Any], None]) -> Any:
    services = _Services(main_function(module))
    result = services.run(start(module, services.world.rank, task), on_note)
    services.close()
    return result


def main() -> None:
    """A rank that `run_ranks` started."""
    with np.errstate(all="ignore"):
        serve(lambda: launched_rank() or 0, lambda task: _run_rank(task[0].module(), task[1], task[2], _leave_note))


def launched_world(count: int) -> Any:
    """The launcher's ranks, as a communicator for objects of any size."""
    world = mpi_world()
    from mpi4py.util.pkl5 import Intracomm

    if world.size == 1 and (launched_size() or 1) > 1:
        cause = "this MPI library cannot talk to it; under Slurm, try srun --mpi=pmix or --mpi=pmi2"
        raise PirkitError(f"the launcher started {launched_size()} ranks, but {cause}")
    if world.size != count:
        raise PirkitError(f"the launcher started {world.size} ranks, but the program has {count}; use -n {count}")
    return Intracomm(world)


@contextlib.contextmanager
def _aborting() -> Iterator[None]:
    """Once this process has shown its error, its exit ends the others."""
    from mpi4py.run import set_abort_status

    try:
        yield
    except BaseException:
        set_abort_status(1)
        raise


def run_ranks(
    module: ModuleOp,
    start: Start,
    tasks: Sequence[Any],
    load: Sequence[str] = (),
    on_note: Callable[[Any], None] = lambda note: None,
) -> list[Any]:
    """Run a rank of a parameter-server job for each task, and give what each returns."""
    require_module("mpi", "mpi4py")
    if launched_rank() is not None:
        world = launched_world(len(tasks))
        with _aborting():
            return world.allgather(_run_rank(module, start, tasks[world.rank], on_note))
    launcher, portable = local_launcher(len(tasks)), _Portable.of(module, load)
    with RankProcesses(len(tasks)) as job:
        for rank, task in enumerate(tasks):
            try:
                job.give(rank, (portable, start, task))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise PirkitError(f"what rank {rank} is given cannot be sent to another process: {error}") from None
        (notes := job.folder / _NOTES).touch()
        job.start("the MPI job", [*launcher, *job.command(__name__)], LOOPBACK)
        results, offset = None, 0
        while results is None:
            time.sleep(_POLL_SECONDS)
            results = job.poll()
            offset = _pass_on_notes(notes, offset, on_note)
        return results


class _MpiRank:
    def __init__(self, program: func.FuncOp | _Portable) -> None:
        function = main_function(program.module()) if isinstance(program, _Portable) else program
        self._services = _Services(function)
        self._rank = InterpretedRank(function, Lifetimes(function.body.block), self._services.world.rank)

    def load(self, state: Shards) -> None:
        self._rank.state = self._rank.state | {name: np.asarray(shard) for name, shard in state.items()}

    def run(self, inputs: Tensors, seed: int, steps: range) -> RankResult:
        return self._services.run(self._rank.steps(inputs, seed, steps), lambda note: None)

    def read(self, names: Sequence[str]) -> Tensors:
        return self._rank.read(names)

    def close(self) -> None:
        self._services.close()


class _LaunchedMpiRanks(LaunchedRanks):
    def abandon(self) -> None:
        from mpi4py.run import set_abort_status

        super().abandon()
        set_abort_status(1)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        with _aborting():
            return super().call(method, arguments)


def start_mpi(function: func.FuncOp, load: Sequence[str] = ()) -> Ranks:
    require_module("mpi", "mpi4py")
    count = ranks_of(function)
    if launched_rank() is not None:
        world = launched_world(count)
        return _LaunchedMpiRanks(_MpiRank(function), world.rank, count, world.allgather)
    module = ModuleOp([function.clone()])
    for copy, op in zip(module.walk(), (function.parent_op() or function, *function.walk())):
        copy.location = op.location
    launcher, make = local_launcher(count), partial(_MpiRank, _Portable.of(module, load))
    with contextlib.ExitStack() as cleanup:
        job = cleanup.enter_context(RankProcesses(count))
        job.start("the MPI job", [*launcher, *job.command(__name__, "main_of_step")], LOOPBACK)
        return StartedRanks(job, [make] * count, cleanup.pop_all().close)


def main_of_step() -> None:
    """A rank that `start_mpi` started."""
    serve_rank(lambda: launched_rank() or 0)
