"""One rank: its shard of the state, and what its last step did."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects import func

from ..analysis.cost.traffic import kind_of
from ..analysis.liveness import Lifetimes
from ..dialects.define.context import KernelContext
from ..dialects.define.definition import dist
from ..dialects.dist.jobs import is_pipelined
from ..dialects.dist.program import is_local, mesh_of
from .interpreter import Interpreter, Request, Step
from .overlap import expect_waited
from .progress import position
from .stages import Stage, StageStep
from .transfers import Transfer

Tensors = dict[str, np.ndarray]
_RANK_SETTINGS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


@dataclass
class RankResult:
    """A rank's shards of the fetches at each step and of the final state, and the last step's statistics."""

    fetches: list[Tensors] = field(default_factory=list)
    written: Tensors = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)


def launched_rank() -> int | None:
    """This process's rank, if an MPI launcher started it."""
    return next((int(os.environ[key]) for key in _RANK_SETTINGS if os.environ.get(key, "").isdigit()), None)


def collective_stats(request: Request) -> dict[str, Any]:
    over = request.op["over"]
    kind = kind_of(request.op)
    stats = {"kind": kind, "axes": list(over.names), "group_size": over.size, "bytes": request.tensor.nbytes}
    return stats | {"overlapped": True} if request.op.DEFINITION is dist.all_reduce_start else stats


def _transfer_stats(transfer: Transfer, received: np.ndarray | None) -> dict[str, Any]:
    kind, tensor = ("send", transfer.tensor) if received is None else ("recv", received)
    return {"kind": kind, "axes": [transfer.axis], "group_size": 2, "bytes": 0 if tensor is None else tensor.nbytes}


def run_rank(
    function: func.FuncOp,
    lifetimes: Lifetimes,
    rank: int,
    inputs: Mapping[str, np.ndarray],
    state: Mapping[str, np.ndarray],
    steps: int,
    seed: int,
) -> Step:
    """Yields each collective, and returns a `RankResult`."""
    result, coordinates = RankResult(), mesh_of(function).coordinates(rank) if is_local(function) else {}
    stage = Stage(function, rank) if is_pipelined(function) else None
    for step in range(steps):
        position.step, position.steps = step, steps
        interpreter = Interpreter(lifetimes, KernelContext(coordinates, (seed, step)), inputs, state)
        jobs = stage and StageStep(stage, interpreter, step)
        running, collectives, reply = jobs.run() if jobs else interpreter.run(function.body.block), [], None
        while True:
            try:
                request = running.send(reply)  # pyright: ignore[reportArgumentType]
            except StopIteration:
                break
            if isinstance(request, Transfer):
                reply = yield request
                collectives.append(_transfer_stats(request, reply))
                continue
            if request.op.DEFINITION is dist.all_reduce_start:
                expect_waited(request.op)
            if request.op.DEFINITION is not dist.wait:
                collectives.append(collective_stats(request))
            reply = yield request
        state = {**state, **interpreter.written}
        result.fetches.append(interpreter.fetched)
        result.written = interpreter.written
        state_bytes = sum(array.nbytes for array in state.values())
        result.stats = {"state_bytes": state_bytes, "peak_bytes": interpreter.memory.peak, "collectives": collectives}
        result.stats |= {"jobs": jobs.jobs} if jobs else {}
    position.op = None  # or it would keep the program alive
    return result
