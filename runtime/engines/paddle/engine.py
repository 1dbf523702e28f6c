"""A job's programs run on Paddle's executor, a process for each rank: those of a job's folder, or else new ones."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from xdsl.dialects import func
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp

from ....dialects.define.targets import CPU
from ....dialects.dist.ops import COLLECTIVES
from ....dialects.errors import PirkitError
from ....dialects.interface import interface
from ....dialects.ir.control_flow import IfOp, WhileOp
from ....dialects.ir.operation import is_op
from ....dialects.ir.places import place
from ....dialects.ir.program import ops_in
from ....dialects.ps.job import ranks_of
from ....formats.files import read_bytes
from ....formats.locating import JOB_FILE, JOB_SOURCE
from ....formats.mlir.text import print_mlir
from ....formats.paddle.files import warn_of
from ....formats.paddle.job.description import PaddleJob, expect_files, read_job
from ....formats.paddle.job.roles import write_job
from ....formats.programs import load as load_program
from ...launcher import paddle_launch
from ...rank import RankResult, Tensors
from ..processes import RankProcesses, require_module
from ..ranks import Ranks, Shards, StartedRanks, serve_rank
from ..sim import Deadlock, SimulatedRanks
from .launched import JoinedRanks
from .rank import ON_LOOPBACK, Assignment, PaddleRank
from .store import HOST, serving_store


def main() -> None:
    """A rank that `start_paddle` started."""
    serve_rank(lambda: int(sys.argv[3]))
    os._exit(0)  # Paddle takes a second to shut down


def _label(function: func.FuncOp, rank: int) -> str:
    return f"rank {rank}: " * (ranks_of(function) > 1) + place(function)


def _folder_of(function: func.FuncOp) -> Path | None:
    """The job that the function was read from, unless it has been changed since."""
    module, location = function.parent_op(), function.location
    if not isinstance(module, ModuleOp) or not isinstance(location, FileLineColLoc):
        return None
    source = Path(location.filename.data)
    if source.name != JOB_SOURCE or not source.with_name(JOB_FILE).is_file():
        return None
    text = print_mlir(module)
    return source.parent if text.encode() == read_bytes(source) or text == print_mlir(load_program(source)) else None


def _job_in(
    function: func.FuncOp, folder: Path | None, cleanup: contextlib.ExitStack, within: Path | None = None
) -> tuple[PaddleJob, Path]:
    """The job of the folder; without one, a new job for the CPU."""
    if folder:
        return read_job(folder), folder
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pirkit-", dir=within)))
    job, programs, notes = write_job(function, CPU)
    (folder / "programs").mkdir()
    for name, text in programs.items():
        (folder / name).write_text(text, encoding="utf-8")
    warn_of(notes, place(function))
    return job, folder


class _OwnRanks(StartedRanks):
    """Processes of this machine."""

    def __init__(self, function: func.FuncOp, folder: Path | None) -> None:
        self._function = function
        nested = (op for op in ops_in(function.body.block) if isinstance(op.parent_op(), IfOp | WhileOp))
        self._may_part = any(is_op(op, *COLLECTIVES) for op in nested)
        with contextlib.ExitStack() as cleanup:
            processes = cleanup.enter_context(RankProcesses(ranks_of(function)))
            store = HOST, cleanup.enter_context(serving_store())
            job, folder = _job_in(function, folder, cleanup, processes.folder)
            given = [
                Assignment(_label(function, rank), folder, job, rank, rank, store) for rank in range(job.mesh.size)
            ]
            for rank in range(processes.count):
                processes.start(f"rank {rank}", [*processes.command(__name__), str(rank)], ON_LOOPBACK)
            super().__init__(processes, [partial(PaddleRank, own) for own in given], cleanup.pop_all().close)

    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        state = self.read(list(interface(self._function).state)) if self._may_part else None
        try:
            return super().run(inputs, seed, steps)
        except PirkitError:
            if state is not None:
                _expect_no_deadlock(self._function, state, inputs, seed, steps)
            raise


def _expect_no_deadlock(
    function: func.FuncOp, state: Sequence[Shards], inputs: Sequence[Tensors], seed: int, steps: range
) -> None:
    """Ranks that take different paths only fail in Paddle. The simulator can say where each would wait."""
    with SimulatedRanks(function) as ranks:
        ranks.load(state)
        try:
            ranks.run(inputs, seed, steps)
        except Deadlock:
            raise
        except PirkitError:
            pass


def start_paddle(function: func.FuncOp, load: Sequence[str] = ()) -> Ranks:
    require_module("paddle", "paddle")
    folder, count, launch = _folder_of(function), ranks_of(function), paddle_launch()
    if folder:
        expect_files(folder, read_job(folder))
    if launch is None or (count == 1 and not folder):
        return _OwnRanks(function, folder)
    if launch.size not in (None, count) or launch.rank >= count:
        started = launch.size or f"more than {launch.rank}"
        raise PirkitError(f"{folder or place(function)}: the launcher started {started} ranks, but the job has {count}")
    return JoinedRanks(_label(function, launch.rank), launch, partial(_job_in, function, folder))
