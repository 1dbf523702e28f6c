"""Run a program on whole tensors, whatever the passes did to it."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func

from ..dialects.dist.placement import Mesh
from ..dialects.dist.program import has_sub_meshes, is_local, mesh_of, on_whole_mesh
from ..dialects.errors import PirkitError, suggest
from ..dialects.interface import interface
from ..dialects.ir.operation import is_op
from ..dialects.ir.places import describe
from ..dialects.ir.program import main_function, ops_in
from ..dialects.pd_op.collectives import NEEDS_PEERS, RING_OPS
from ..dialects.ps.job import expect_no_job, is_job
from ..dialects.types import Meta, meta_of_type
from ..formats.limits import memory_bytes, show_bytes
from ..formats.programs import AnyProgram, module_of, open_program, weights_with
from .engines.ranks import Ranks
from .engines.sim import SimulatedRanks
from .rank import Tensors
from .shards import assemble, conformed, shards_for

Engine = Callable[[func.FuncOp, Sequence[str]], Ranks]
"""Starts the ranks of a function. Ranks in other processes first import the files of ops."""


def _imported(module: str, name: str) -> Engine:
    """Imported on first use, to keep the start quick."""
    return lambda *job: getattr(importlib.import_module(f"{__package__}.{module}"), name)(*job)


ENGINES: dict[str, Engine] = {
    "sim": SimulatedRanks,
    "mpi": _imported("engines.mpi.engine", "start_mpi"),
    "paddle": _imported("engines.paddle.engine", "start_paddle"),
}
MAX_RANKS = 4096


@dataclass(frozen=True)
class Result:
    """What a run gave."""

    outputs: Tensors
    """Each fetch by name, and `state/<name>` for each persistable that the program writes."""
    ranks: list[dict[str, Any]]
    """For each rank, what its last step did: `state_bytes`, `peak_bytes` and `collectives`."""

    @property
    def state(self) -> Tensors:
        """What the program wrote, under the names that `params` and `Program.weights` use."""
        return {name.removeprefix("state/"): x for name, x in self.outputs.items() if name.startswith("state/")}


def expect_runnable(function: func.FuncOp) -> None:
    """Refuse, before anything is allocated, what no inputs can make run."""
    memory, seen = memory_bytes(), set[Meta | None]([None])
    for op in ops_in(function.body.block):
        if is_op(op, *RING_OPS):
            raise PirkitError(f"{describe(op)}: {NEEDS_PEERS}")
        if op.name == "ps.fake_init":
            continue
        for tensor in {meta_of_type(value.type) for value in op.results} - seen:
            seen.add(tensor)
            if tensor and (size := math.prod(map(abs, tensor.shape)) * tensor.dtype.itemsize) > memory:
                needs = f"{tensor} takes {show_bytes(size)}, but this machine has {show_bytes(memory)}"
                raise PirkitError(f"{describe(op)}: {needs}")


def run(
    program: AnyProgram,
    inputs: Mapping[str, np.ndarray] = {},
    params: Mapping[str, np.ndarray] = {},
    *,
    steps: int | None = None,
    seed: int = 0,
    engine: str = "sim",
    load: Sequence[str] = (),
) -> Result:
    """Run a program, on all of its ranks, with whole tensors in and out.

    With `steps`, the same inputs are fed that many times, and each fetch gains a leading axis.

    `engine` is "sim", "mpi" or "paddle". MPI's ranks first import the Python files in `load`, for their ops.
    A `pir.Program` or a path brings its own weights, which `params` override. The run does not change them.
    """
    program = open_program(program)
    module, params = module_of(program), weights_with(program, params)
    function = main_function(module)
    if engine not in ENGINES:
        raise PirkitError(f"there is no engine {engine!r}{suggest(engine, ENGINES)}")
    if steps is not None and steps < 1:
        raise PirkitError(f"cannot run {steps} steps")
    if engine == "paddle":
        expect_no_job(module, "the paddle engine")
        if has_sub_meshes(function):
            function = on_whole_mesh(function)
    mesh = mesh_of(function) if is_local(function) else Mesh()
    if function.body.block.args:
        raise PirkitError(f"{describe(function)}: to be run, a program takes its inputs from pd_op.data ops")
    if mesh.size > MAX_RANKS:
        raise PirkitError(f"{describe(function)}: cannot run {mesh.size} ranks here; the limit is {MAX_RANKS}")
    expect_runnable(function)
    step_count = steps or 1
    if is_job(module):
        from .ps.running import run_steps

        return _result(*run_steps(module, inputs, params, step_count, seed, engine, load), steps)

    variables = interface(function)
    whole = conformed(variables.inputs, inputs, "input", "inputs")
    whole |= conformed(variables.state, params, "parameter", "params")
    input_shards = [shards_for(rank, mesh, variables.inputs, whole) for rank in range(mesh.size)]
    state_shards = [shards_for(rank, mesh, variables.state, whole) for rank in range(mesh.size)]
    with np.errstate(all="ignore"), ENGINES[engine](function, load) as running:
        running.load(state_shards)
        ranks = running.run(input_shards, seed, range(step_count))
        written = running.read(list(variables.writes))
    fetches = {
        name: [assemble(name, variable, mesh, [rank.fetches[step] for rank in ranks]) for step in range(step_count)]
        for name, variable in variables.fetches.items()
    }
    state = {name: assemble(f"state/{name}", variable, mesh, written) for name, variable in variables.writes.items()}
    return _result(fetches, state, [rank.stats for rank in ranks], steps)


def _result(
    fetches: Mapping[str, Sequence[np.ndarray]], state: Tensors, stats: list[dict[str, Any]], steps: int | None
) -> Result:
    outputs: Tensors = {}
    for name, series in fetches.items():
        if len({value.shape for value in series}) > 1:
            raise PirkitError(f"fetch {name!r} changes shape between steps, so the steps cannot be stacked")
        outputs[name] = np.stack(series) if steps else series[0]
    return Result(outputs | {f"state/{name}": value for name, value in state.items()}, stats)
