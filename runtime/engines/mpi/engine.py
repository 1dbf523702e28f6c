"""Ranks as MPI processes: started here on one machine, or already running under a cluster's launcher."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from ....formats.mlir.text import new_context, parse_mlir, print_mlir
from ...interpreter import Request, Step
from ...overlap import Stream
from ...rank import RankResult, Tensors, launched_rank, run_rank
from ...transfers import Mail, Note, Transfer
from ...user_files import import_file
from ..processes import LOOPBACK, RankProcesses, local_launcher, mpi_world, require_module, serve
from ..sim import blame, group_of, signature, waiting_at
from . import collectives as mpi_collectives
from .meetings import Meetings

Start = Callable[[ModuleOp, int, Any], Step]
"""A module's function, which gives a rank's generator from the program, the rank and its task."""
_NOTES, _POLL_SECONDS = "notes", 0.02


class _Rank:
    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.world = function, mpi_world()
        self.meetings = Meetings(self.world)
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
        reply = None
        while True:
            try:
                request = running.send(reply)
            except StopIteration as end:
                self.stream.drain()
                self.meetings.finish()
                for communicator in self.communicators.values():
                    communicator.Free()
                return end.value
            except PirkitError as error:
                raise blame(error, self.world.rank, self.world.size) from None
            reply = services.get(type(request), self.stream.answer)(request)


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
    rank = _Rank(main_function(module))
    return rank.run(start(module, rank.world.rank, task), on_note)


def main() -> None:
    """A rank that `run_ranks` started."""
    with np.errstate(all="ignore"):
        serve(lambda: launched_rank() or 0, lambda task: _run_rank(task[0].module(), task[1], task[2], _leave_note))


def _join_ranks(module: ModuleOp, start: Start, tasks: Sequence[Any], on_note: Callable[[Any], None]) -> list[Any]:
    world, count = mpi_world(), len(tasks)
    from mpi4py.run import set_abort_status
    from mpi4py.util.pkl5 import Intracomm

    if world.size != count:
        raise PirkitError(f"the launcher started {world.size} ranks, but the program has {count}; use -n {count}")
    try:
        return Intracomm(world).allgather(_run_rank(module, start, tasks[world.rank], on_note))
    except BaseException:
        set_abort_status(1)  # once this process has shown the error, its exit ends the others
        raise


def run_ranks(
    module: ModuleOp,
    start: Start,
    tasks: Sequence[Any],
    load: Sequence[str] = (),
    on_note: Callable[[Any], None] = lambda note: None,
) -> list[Any]:
    """Run a rank for each task, and give what each returns."""
    require_module("mpi", "mpi4py")
    if launched_rank() is not None:
        return _join_ranks(module, start, tasks, on_note)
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


def _start_step(module: ModuleOp, rank: int, task: tuple[Tensors, Tensors, int, int]) -> Step:
    function = main_function(module)
    return run_rank(function, Lifetimes(function.body.block), rank, *task)


def run_on_mpi(
    function: func.FuncOp,
    inputs: Sequence[Tensors],
    state: Sequence[Tensors],
    steps: int,
    seed: int,
    load: Sequence[str] = (),
) -> list[RankResult]:
    module = ModuleOp([function.clone()])
    for copy, op in zip(module.walk(), (function.parent_op() or function, *function.walk())):
        copy.location = op.location
    return run_ranks(module, _start_step, [(*own, steps, seed) for own in zip(inputs, state)], load)
