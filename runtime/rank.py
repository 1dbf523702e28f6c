"""One rank: its shard of the state, and what its last step did."""

from collections.abc import Mapping, Sequence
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


@dataclass
class RankResult:
    """A rank's shards of the fetches at each step, and the last step's statistics."""

    fetches: list[Tensors] = field(default_factory=list)
    stats: dict[str, Any] = field(default_factory=dict)


def collective_stats(request: Request) -> dict[str, Any]:
    over = request.op["over"]
    kind = kind_of(request.op)
    stats = {"kind": kind, "axes": list(over.names), "group_size": over.size, "bytes": request.tensor.nbytes}
    return stats | {"overlapped": True} if request.op.DEFINITION is dist.all_reduce_start else stats


def _transfer_stats(transfer: Transfer, received: np.ndarray | None) -> dict[str, Any]:
    kind, tensor = ("send", transfer.tensor) if received is None else ("recv", received)
    return {"kind": kind, "axes": [transfer.axis], "group_size": 2, "bytes": 0 if tensor is None else tensor.nbytes}


class InterpretedRank:
    """A rank on NumPy's kernels. Its engine serves the collectives."""

    def __init__(self, function: func.FuncOp, lifetimes: Lifetimes, rank: int) -> None:
        self.function, self.lifetimes, self.rank = function, lifetimes, rank
        self.stage = Stage(function, rank) if is_pipelined(function) else None
        self.state: Tensors = {}
        """It is replaced, and never changed in place."""

    def read(self, names: Sequence[str]) -> Tensors:
        return {name: self.state[name] for name in names if name in self.state}

    def steps(self, inputs: Mapping[str, np.ndarray], seed: int, steps: range) -> Step:
        """Yields each collective, and returns a `RankResult`."""
        result = RankResult()
        for step in steps:
            position.step, position.steps = step - steps.start, len(steps)
            fetched, result.stats = yield from self._step(inputs, seed, step)
            result.fetches.append(fetched)
        position.op = None  # or it would keep the program alive
        return result

    def _step(self, inputs: Mapping[str, np.ndarray], seed: int, step: int) -> Step:
        coordinates = mesh_of(self.function).coordinates(self.rank) if is_local(self.function) else {}
        interpreter = Interpreter(self.lifetimes, KernelContext(coordinates, (seed, step)), inputs, self.state)
        jobs = self.stage and StageStep(self.stage, interpreter, step)
        running = jobs.run() if jobs else interpreter.run(self.function.body.block)
        collectives, reply = [], None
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
        self.state = self.state | interpreter.written
        state_bytes = sum(array.nbytes for array in self.state.values())
        stats = {"state_bytes": state_bytes, "peak_bytes": interpreter.memory.peak, "collectives": collectives}
        return interpreter.fetched, stats | ({"jobs": jobs.jobs} if jobs else {})
