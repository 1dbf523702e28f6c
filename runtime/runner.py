"""Run a program on whole tensors, whatever the passes did to it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..dialects.errors import PirkitError
from ..dialects.ir.program import main_function
from ..dialects.ps.job import is_job
from ..formats.programs import AnyProgram, module_of, open_program, weights_with
from ..formats.weights.checkpoint import SEED, STEP
from ..formats.weights.names import STATE
from .live import LiveProgram, counts_steps, expect_engine, expect_runnable, whole_number
from .rank import Tensors
from .shards import conformed


@dataclass(frozen=True)
class Result:
    """What a run gave."""

    outputs: Tensors
    """Each fetch by name, and `state/<name>` for each persistable that the program writes."""
    ranks: list[dict[str, Any]]
    """For each rank, what its last step did: `state_bytes`, `peak_bytes` and `collectives`."""
    _position: Tensors = field(default_factory=dict, repr=False)

    @property
    def state(self) -> Tensors:
        """What the next step needs, under the names that `params` and `Program.weights` use.

        That is what the program wrote, and if it trains with random ops, the number of steps so far as `@STEP`.
        """
        written = {name.removeprefix(STATE): x for name, x in self.outputs.items() if name.startswith(STATE)}
        return written | self._position


def run(
    program: AnyProgram,
    inputs: Mapping[str, np.ndarray] = {},
    params: Mapping[str, np.ndarray] | str | os.PathLike[str] | None = {},  # noqa: B006
    *,
    steps: int | None = None,
    seed: int = 0,
    engine: str = "sim",
    load: Sequence[str] = (),
) -> Result:
    """Run a program, on all of its ranks, with whole tensors in and out.

    With `steps`, the same inputs are fed that many times, and each fetch gains a leading axis.

    `engine` is "sim", "mpi", "paddle" or "xla". MPI's ranks first import the Python files in `load`, for their ops.
    A `pir.Program` or a path brings its own weights, which `params`, or their file, override. It changes neither.
    """
    program = open_program(program)
    module, params = module_of(program), weights_with(program, params)
    count = step_count(steps)
    if is_job(module):
        from .ps.running import run_steps

        expect_engine(module, engine)
        expect_runnable(main_function(module))
        first, seed = whole_number(params, STEP, 0, "params"), seed or whole_number(params, SEED, 0, "params")
        fetches, state, stats = run_steps(module, inputs, params, range(first, first + count), seed, engine, load)
        outputs = stacked(fetches, steps) | {STATE + name: x for name, x in state.items()}
        return Result(outputs, stats, {STEP: np.array(first + count)} if counts_steps(module, params) else {})

    live = LiveProgram(module, params, "params", seed or None, engine, load)
    inputs = conformed(live.variables.inputs, inputs, "input", "inputs")
    with live:
        outputs = stacked(live.run(inputs, count), steps)
        outputs |= {STATE + name: x for name, x in live.read(live.variables.writes)}
    return Result(outputs, live.stats, {STEP: np.array(live.steps)} if live.counts_steps else {})


def step_count(steps: int | None) -> int:
    if steps is not None and steps < 1:
        raise PirkitError(f"cannot run {steps} steps")
    return steps or 1


def stacked(fetches: Mapping[str, Sequence[np.ndarray]], steps: int | None) -> Tensors:
    outputs: Tensors = {}
    for name, series in fetches.items():
        if len({value.shape for value in series}) > 1:
            raise PirkitError(f"fetch {name!r} changes shape between steps, so the steps cannot be stacked")
        outputs[name] = np.stack(series) if steps else series[0]
    return outputs
