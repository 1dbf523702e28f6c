"""Each rank's exported program runs on Paddle's CPU kernels, in a process of its own, with gloo on loopback."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func

from ....dialects.dist.ops import COLLECTIVES
from ....dialects.errors import PirkitError
from ....dialects.interface import interface
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.places import place
from ....dialects.ir.program import main_function, ops_in
from ....dialects.types import is_bfloat16, meta_of, product
from ....formats.paddle.rank.program import Exporter, RankProgram, Ring, is_collective
from ....formats.paddle.write.writer import write_paddle
from ...rank import RankResult, Tensors
from ..processes import RankProcesses, require_module, serve
from ..sim import Deadlock, simulate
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
    inputs: Tensors
    state: Tensors
    dtypes: dict[str, np.dtype]
    """Of the fetches."""
    writes: dict[str, np.dtype]
    steps: int
    seed: int


def _for_paddle(x: np.ndarray) -> np.ndarray:
    x = np.array(x, order="C")
    return x.view(np.uint16) if is_bfloat16(x.dtype) else x


def _from_paddle(tensor: Any, dtype: np.dtype) -> np.ndarray:
    x = np.array(tensor)
    return x.view(dtype) if is_bfloat16(dtype) and x.dtype == np.uint16 else x


def _execute(task: _Task) -> RankResult:
    import paddle

    core: Any = paddle.base.core  # pyright: ignore[reportAttributeAccessIssue]
    paddle.enable_static()
    paddle.seed(task.seed % 2**31 + 1)
    store: Any = core.TCPStore(HOST, task.port, False, 1) if task.rings else None
    for ring in task.rings:
        position = ring.ranks.index(task.rank)
        core.CommContextManager.create_gloo_comm_context(store, str(ring.ring_id), position, len(ring.ranks))
    program, path = paddle.static.Program(), os.path.join(sys.argv[1], f"program-{task.rank}.json")
    with open(path, "w", encoding="utf-8") as file:
        file.write(task.program)
    core.deserialize_pir_program(path, program)
    ops = [op for op in program.global_block().ops if op.name() == "pd_op.fetch"]
    fetches = {op.attrs()["name"]: op.operand_source(0) for op in sorted(ops, key=lambda op: op.attrs()["col"])}
    scope, cpu, result = paddle.static.global_scope(), paddle.CPUPlace(), RankResult()
    for name, value in task.state.items():
        scope.var(name).get_tensor().set(_for_paddle(value), cpu)
    executor = paddle.static.Executor(cpu)
    for _ in range(task.steps):
        feed = {name: _for_paddle(value) for name, value in task.inputs.items()}
        values = executor.run(program, feed, list(fetches.values()))
        result.fetches.append({name: _from_paddle(value, task.dtypes[name]) for name, value in zip(fetches, values)})
    result.written = {name: _from_paddle(scope.find_var(name).get_tensor(), t) for name, t in task.writes.items()}
    result.stats = {"state_bytes": sum(x.nbytes for x in (task.state | result.written).values())}
    for ring in task.rings:
        # A rank that leaves closes its connections, even if a peer has yet to read from them.
        store.set(f"finished {task.rank}", "")
        for rank in ring.ranks:
            store.wait(f"finished {rank}")
    return result


def _work(task: _Task) -> RankResult:
    try:
        return _execute(task)
    except Exception as error:  # Paddle maps its errors to most of Python's
        text = re.sub(r"\s+", " ", str(error).rpartition("Error Message Summary:")[2]).strip("- ")
        raise PirkitError(f"{task.label}: Paddle fails: {text[-1000:] or type(error).__name__}") from None


def main() -> None:
    """A rank that `run_on_paddle` started."""
    serve(lambda: int(sys.argv[3]), _work)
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


def _run_exported(
    function: func.FuncOp, inputs: Sequence[Tensors], state: Sequence[Tensors], steps: int, seed: int
) -> list[RankResult]:
    with RankProcesses(len(inputs)) as job, serving_store() as port:
        exporter, variables = Exporter(function), interface(function)
        programs = [exporter.for_rank(rank) for rank in range(job.count)]
        dtypes, writes = (
            {name: p.meta.dtype for name, p in side.items()} for side in (variables.fetches, variables.writes)
        )
        for rank, own in enumerate(programs):
            label, text = f"rank {rank}: " * (job.count > 1) + place(function), write_paddle(own.program)
            task = _Task(label, rank, text, own.rings, port, inputs[rank], state[rank], dtypes, writes, steps, seed)
            job.give(rank, task)
        for rank in range(job.count):
            job.start(f"rank {rank}", [*job.command(__name__), str(rank)], _ENVIRONMENT)
        results: list[RankResult] = job.results()
    for result, own in zip(results, programs):
        result.stats |= {"peak_bytes": None, "collectives": _collectives(own)}
    return results


def run_on_paddle(
    function: func.FuncOp,
    inputs: Sequence[Tensors],
    state: Sequence[Tensors],
    steps: int,
    seed: int,
    load: Sequence[str] = (),
) -> list[RankResult]:
    require_module("paddle", "paddle")
    try:
        return _run_exported(function, inputs, state, steps, seed)
    except PirkitError:
        # Ranks that take different paths only fail in Paddle. The simulator can say where each would wait.
        nested = (op for op in ops_in(function.body.block) if op.parent_op() is not function)
        if any(is_op(op, *COLLECTIVES) for op in nested):
            try:
                simulate(function, inputs, state, steps, seed)
            except Deadlock:
                raise
            except PirkitError:
                pass
        raise
