"""One rank: its piece of the state, and what its last step did."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects import func

from ..dialects.program import is_local, mesh_of
from ..dialects.site import Site
from .interpreter import Interpreter, Lifetimes, Request, Step

Tensors = dict[str, np.ndarray]
_RANK_SETTINGS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


@dataclass
class RankResult:
    """A rank's pieces of the fetches at each step and of the final state, and the last step's statistics."""

    fetches: list[Tensors] = field(default_factory=list)
    written: Tensors = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)


def launched_rank() -> int | None:
    """This process's rank, if an MPI launcher started it."""
    return next((int(os.environ[key]) for key in _RANK_SETTINGS if os.environ.get(key, "").isdigit()), None)


def collective_stats(request: Request) -> dict[str, Any]:
    over = request.op["over"]
    kind = request.op.DEFINITION.short_name
    return {"kind": kind, "axes": list(over.names), "group_size": over.size, "bytes": request.tensor.nbytes}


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
    for step in range(steps):
        interpreter = Interpreter(lifetimes, Site(coordinates, (seed, step)), inputs, state)
        running, collectives, reply = interpreter.run(function.body.block), [], None
        while True:
            try:
                request = running.send(reply)  # pyright: ignore[reportArgumentType]
            except StopIteration:
                break
            collectives.append(collective_stats(request))
            reply = yield request
        state = {**state, **interpreter.written}
        result.fetches.append(interpreter.fetched)
        result.written = interpreter.written
        state_bytes = sum(array.nbytes for array in state.values())
        result.stats = {"state_bytes": state_bytes, "peak_bytes": interpreter.memory.peak, "collectives": collectives}
    return result
