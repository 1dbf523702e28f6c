"""Each rank's exported program runs on Paddle's CPU kernels, in a process of its own, with gloo on loopback."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from xdsl.dialects import func

from ....dialects.dist.ops import COLLECTIVES
from ....dialects.errors import PirkitError
from ....dialects.interface import interface
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.places import place
from ....dialects.ir.program import main_function, ops_in
from ....dialects.ps.job import ranks_of
from ....dialects.types import is_bfloat16, meta_of, product
from ....formats.paddle.rank.program import Exporter, RankProgram, Ring, is_collective
from ....formats.paddle.write.writer import write_paddle
from ...rank import RankResult, Tensors
from ..processes import RankProcesses, require_module
from ..ranks import Rank, Ranks, Shards, StartedRanks, serve_rank
from ..sim import Deadlock, SimulatedRanks
from .store import HOST, serving_store

_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "GLOG_minloglevel": "2"}


@dataclass(frozen=True)
class _Task:
    label: str
    """How errors name the rank and the program."""
    rank: int
    program: str
    rings: Sequence[Ring]
    port: int
    dtypes: dict[str, np.dtype]
    """Of the fetches."""
    state_dtypes: dict[str, np.dtype]


def _for_paddle(x: np.ndarray) -> np.ndarray:
    x = np.array(x, order="C")
    return x.view(np.uint16) if is_bfloat16(x.dtype) else x


def _from_paddle(tensor: Any, dtype: np.dtype) -> np.ndarray:
    x = np.array(tensor)
    return x.view(dtype) if is_bfloat16(dtype) and x.dtype == np.uint16 else x


@contextlib.contextmanager
def _blaming_paddle(label: str) -> Iterator[None]:
    try:
        yield
    except PirkitError:
        raise
    except Exception as error:  # Paddle maps its errors to most of Python's
        text = re.sub(r"\s+", " ", str(error).rpartition("Error Message Summary:")[2]).strip("- ")
        raise PirkitError(f"{label}: Paddle fails: {text[-1000:] or type(error).__name__}") from None


class _PaddleRank:
    def __init__(self, task: _Task) -> None:
        import paddle

        self.task, self.paddle = task, cast(Any, paddle)
        self.sizes: dict[str, int] = {}
        """The bytes of each tensor in the scope."""
        with _blaming_paddle(task.label):
            self._start()

    def _start(self) -> None:
        task, paddle, core = self.task, self.paddle, self.paddle.base.core
        paddle.enable_static()
        self.store: Any = core.TCPStore(HOST, task.port, False, 1) if task.rings else None
        for ring in task.rings:
            position = ring.ranks.index(task.rank)
            core.CommContextManager.create_gloo_comm_context(self.store, str(ring.ring_id), position, len(ring.ranks))
        self.program, path = paddle.static.Program(), os.path.join(sys.argv[1], f"program-{task.rank}.json")
        with open(path, "w", encoding="utf-8") as file:
            file.write(task.program)
        core.deserialize_pir_program(path, self.program)
        ops = [op for op in self.program.global_block().ops if op.name() == "pd_op.fetch"]
        ops.sort(key=lambda op: op.attrs()["col"])
        self.fetches = {op.attrs()["name"]: op.operand_source(0) for op in ops}
        self.scope, self.executor = paddle.static.global_scope(), paddle.static.Executor(paddle.CPUPlace())

    def load(self, state: Shards) -> None:
        for name, shard in state.items():
            value = _for_paddle(np.asarray(shard))
            with _blaming_paddle(self.task.label):
                self.scope.var(name).get_tensor().set(value, self.paddle.CPUPlace())
            self.sizes[name] = value.nbytes

    def run(self, inputs: Tensors, seed: int, steps: range) -> RankResult:
        result = RankResult()
        for step in steps:
            self.paddle.seed((seed * 1_000_003 + step) % (2**31 - 1) + 1)
            feed = {name: _for_paddle(value) for name, value in inputs.items()}
            with _blaming_paddle(self.task.label):
                values = self.executor.run(self.program, feed, list(self.fetches.values()))
            result.fetches.append(
                {name: _from_paddle(x, self.task.dtypes[name]) for name, x in zip(self.fetches, values)}
            )
        made = self.read([name for name in self.task.state_dtypes if name not in self.sizes])
        self.sizes |= {name: x.nbytes for name, x in made.items()}
        result.stats = {"state_bytes": sum(self.sizes.values())}
        return result

    def read(self, names: Sequence[str]) -> Tensors:
        held = {name: variable for name in names if (variable := self.scope.find_var(name))}
        return {name: _from_paddle(x.get_tensor(), self.task.state_dtypes[name]) for name, x in held.items()}

    def close(self) -> None:
        """A rank that leaves closes its connections, even if a peer has yet to read from them."""
        for ring in self.task.rings:
            self.store.set(f"finished {self.task.rank}", "")
            for rank in ring.ranks:
                self.store.wait(f"finished {rank}")


def main() -> None:
    """A rank that `start_paddle` started."""
    serve_rank(lambda: int(sys.argv[3]))
    os._exit(0)  # Paddle takes a second to shut down


def _collectives(own: RankProgram) -> list[dict[str, Any]] | None:
    """Paddle keeps no record, so this is known only if each collective runs once, on a tensor of static shape."""
    block, rings, found = main_function(own.program).body.block, {ring.ring_id: ring for ring in own.rings}, []
    for op in ops_in(block):
        if isinstance(op, DefinedOp) and is_collective(op):
            tensor, ring = meta_of(op["x"]), rings[op["ring_id"]]
            if op.parent is not block or not tensor.is_static:
                return None
            kind, size = op.DEFINITION.short_name, product(tensor.shape) * tensor.dtype.itemsize
            found.append({"kind": kind, "axes": list(ring.axes), "group_size": len(ring.ranks), "bytes": size})
    return found


class _PaddleRanks(StartedRanks):
    def __init__(self, function: func.FuncOp) -> None:
        self._function = function
        nested = (op for op in ops_in(function.body.block) if op.parent_op() is not function)
        self._may_part = any(is_op(op, *COLLECTIVES) for op in nested)
        exporter, variables = Exporter(function), interface(function)
        dtypes = {name: variable.meta.dtype for name, variable in variables.fetches.items()}
        state_dtypes = {name: variable.meta.dtype for name, variable in (variables.writes | variables.state).items()}
        with contextlib.ExitStack() as cleanup:
            job = cleanup.enter_context(RankProcesses(ranks_of(function)))
            port = cleanup.enter_context(serving_store())
            self._programs = [exporter.for_rank(rank) for rank in range(job.count)]
            makers: list[Callable[[], Rank]] = []
            for rank, own in enumerate(self._programs):
                label, text = f"rank {rank}: " * (job.count > 1) + place(function), write_paddle(own.program)
                makers.append(partial(_PaddleRank, _Task(label, rank, text, own.rings, port, dtypes, state_dtypes)))
            for rank in range(job.count):
                job.start(f"rank {rank}", [*job.command(__name__), str(rank)], _ENVIRONMENT)
            super().__init__(job, makers, cleanup.pop_all().close)

    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        state = self.read(list(interface(self._function).state)) if self._may_part else None
        try:
            results = super().run(inputs, seed, steps)
        except PirkitError:
            if state is not None:
                _expect_no_deadlock(self._function, state, inputs, seed, steps)
            raise
        for result, own in zip(results, self._programs):
            result.stats |= {"peak_bytes": None, "collectives": _collectives(own)}
        return results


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
    return _PaddleRanks(function)
