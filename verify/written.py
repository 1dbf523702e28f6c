"""Read back what is written for Paddle, run it, and hold it to the program that it was written from."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.dist.program import on_whole_mesh
from ..dialects.errors import PirkitError
from ..dialects.interface import interface
from ..dialects.ir.program import main_function
from ..formats.paddle.job.roles import WrittenJob
from ..formats.paddle.rank.random import draws
from ..formats.programs import parse
from ..runtime.engines.written import WrittenRanks
from ..runtime.rank import Tensors
from ..runtime.runner import run as run_program
from ..runtime.shards import assemble, conformed, shards_for
from .checker import Checker, CheckFailed
from .outcomes import STATE
from .widening import in_float64

Arrays = Mapping[str, np.ndarray]


def check_written(checker: Checker, written: WrittenJob, path: Path) -> bool:
    """`checker` has seen the program last. Gives whether results were compared: Paddle draws other random numbers."""
    try:
        programs = {file: parse(text, file) for file, text in written.programs.items()}
    except PirkitError as error:
        raise CheckFailed(f"check failed: {path} cannot be read back: {error}") from error

    @cache
    def in_precision(is_wide: bool) -> Mapping[str, ModuleOp]:
        return {file: in_float64(program) for file, program in programs.items()} if is_wide else programs

    def run(source: ModuleOp, inputs: Arrays, params: Arrays, steps: int | None, is_wide: bool) -> Tensors:
        return run_written(source, WrittenRanks(written.description, in_precision(is_wide)), inputs, params, steps)

    is_compared = not any(draws(op) for program in programs.values() for op in program.walk())
    checker._check_runner(f"writing {path}", run, is_compared)
    return is_compared


def check_in_xla(checker: Checker, path: Path) -> None:
    """The engine compiles the module that is written, for the sizes of each trial."""

    def run_in_xla(source: ModuleOp, inputs: Arrays, params: Arrays, steps: int | None, is_wide: bool) -> Tensors:
        return run_program(source, inputs, params, steps=steps, engine="xla").outputs

    checker._check_runner(f"writing {path}", run_in_xla)


def run_written(source: ModuleOp, ranks: WrittenRanks, inputs: Arrays, params: Arrays, steps: int | None) -> Tensors:
    """As `run`. `source` says how the whole tensors are cut."""
    variables, mesh = interface(on_whole_mesh(main_function(source))), ranks.job.mesh
    whole = conformed(variables.inputs, inputs, "input", "inputs")
    whole |= conformed(variables.state, params, "parameter", "params")
    with np.errstate(all="ignore"), ranks:
        ranks.load([shards_for(rank, mesh, variables.state, whole) for rank in range(mesh.size)])
        fed = [shards_for(rank, mesh, variables.inputs, whole) for rank in range(mesh.size)]
        results = ranks.run(fed, 0, range(steps or 1))
        state = ranks.read(list(variables.writes))
    outputs = {STATE + name: assemble(name, variable, mesh, state) for name, variable in variables.writes.items()}
    for name, variable in variables.fetches.items():
        series = [assemble(name, variable, mesh, held) for held in zip(*(result.fetches for result in results))]
        outputs[name] = np.stack(series) if steps else series[0]
    return outputs
