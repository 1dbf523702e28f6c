"""Ranks as MPI processes: started here on one machine, or already running under a cluster's launcher."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp

from ..dialects.errors import PirkitError
from ..dialects.kinds import python_value
from ..dialects.program import describe, location, main_function, mesh_of
from ..dialects.site import Site, enter_site
from ..formats.mlir import new_context, parse_mlir, print_mlir
from . import mpi_collectives
from .interpreter import Lifetimes, Request
from .mpi_meetings import Meetings
from .overlap import Stream
from .processes import Job, missing_extra, require_module, serve
from .rank import RankResult, Tensors, launched_rank, run_rank
from .simulation import blame, expect_local, signature, waiting_at
from .transfers import Transfer
from .user_files import import_file

_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo"}


def _world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise missing_extra("mpi", f"cannot load MPI ({str(error).splitlines()[0]})") from None
    return MPI.COMM_WORLD


class _Rank:
    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.mesh, self.world = function, mesh_of(function), _world()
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
        expect_local(self.function, request)
        members = self.mesh.group(rank, op["over"])
        shapes = self.meetings.meet(members, signature(request), request.tensor.shape, lambda: waiting_at(request))
        group = mpi_collectives.Group(self.communicator(members), op["over"], shapes)
        enter_site(Site(self.mesh.coordinates(rank)))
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

    def run(self, inputs: Tensors, state: Tensors, steps: int, seed: int) -> RankResult:
        lifetimes, reply = Lifetimes().of(self.function.body.block), None
        running = run_rank(self.function, lifetimes, self.world.rank, inputs, state, steps, seed)
        while True:
            try:
                request = running.send(reply)  # pyright: ignore[reportArgumentType]
            except StopIteration as end:
                self.stream.drain()
                self.meetings.finish()
                for communicator in self.communicators.values():
                    communicator.Free()
                return end.value
            except PirkitError as error:
                raise blame(error, self.world.rank, self.world.size) from None
            reply = self.transfer(request) if isinstance(request, Transfer) else self.stream.answer(request)


@dataclass(frozen=True)
class _Portable:
    """A function for another process: its text, and where each op came from, which errors name."""

    text: str
    places: list[tuple[str, int, int] | None]
    load: list[str]

    @staticmethod
    def of(function: func.FuncOp, load: Sequence[str]) -> "_Portable":
        module = ModuleOp([function.clone()])
        origins = [op.location for op in (function.parent_op() or function, *function.walk())]
        places = [
            (python_value(at.filename), at.line.data, at.column.data) if isinstance(at, FileLineColLoc) else None
            for at in origins
        ]
        return _Portable(print_mlir(module), places, [os.path.abspath(path) for path in load])

    def function(self) -> func.FuncOp:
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
        return main_function(module)


def main() -> None:
    """A rank that `run_on_mpi` started."""
    with np.errstate(all="ignore"):
        serve(lambda: launched_rank() or 0, lambda task: _Rank(task[0].function()).run(*task[1:]))


def _launcher(count: int) -> list[str]:
    """MPICH's launcher for one machine talks to its ranks through socket pairs; `mpiexec` opens a port to all."""
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    found = shutil.which("mpiexec.gforker", path=os.pathsep.join(folders))
    if found is None:
        raise missing_extra("mpi", "needs the launcher of the mpich package, unless mpiexec starts pirkit-run")
    return [found, "-n", str(count)]


def _join_ranks(function: func.FuncOp, inputs: Sequence[Tensors], state: Sequence[Tensors], *options: int) -> list[Any]:
    world = _world()
    from mpi4py.run import set_abort_status
    from mpi4py.util.pkl5 import Intracomm

    if world.size != len(inputs):
        count = len(inputs)
        raise PirkitError(f"the launcher started {world.size} ranks, but the program has {count}; use -n {count}")
    try:
        return Intracomm(world).allgather(_Rank(function).run(inputs[world.rank], state[world.rank], *options))
    except BaseException:
        set_abort_status(1)  # once this process has shown the error, its exit ends the others
        raise


def run_on_mpi(
    function: func.FuncOp,
    inputs: Sequence[Tensors],
    state: Sequence[Tensors],
    steps: int,
    seed: int,
    load: Sequence[str] = (),
) -> list[RankResult]:
    require_module("mpi", "mpi4py")
    if launched_rank() is not None:
        return _join_ranks(function, inputs, state, steps, seed)
    launcher, portable = _launcher(len(inputs)), _Portable.of(function, load)
    with Job(len(inputs)) as job:
        for rank in range(job.count):
            job.give(rank, (portable, inputs[rank], state[rank], steps, seed))
        job.start("the MPI job", [*launcher, *job.command("mpi_engine")], _LOOPBACK)
        return job.results()
