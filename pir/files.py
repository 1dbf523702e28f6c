"""Programs with their weights, as files."""

import os
from pathlib import Path

from .. import formats
from ..dialects.define.kinds import TEXT, ListKind
from ..dialects.errors import PirkitError
from ..dialects.interface import SAVED_STATE, saved_state, stored_state
from ..dialects.ir.program import main_function
from ..formats.files import write_files
from ..formats.locating import weights_beside
from ..formats.mlir.text import print_mlir
from ..formats.programs import AnyProgram, module_of, open_program, weights_of, weights_with
from ..formats.weights.tensors import write_pdiparams
from .objects.graph import Program

PathLike = str | os.PathLike[str]


def load(path: PathLike, weights: PathLike | None = None) -> Program:
    """A program in any form that pirkit reads. Its weights come from the file `weights`, or else one beside it."""
    module, source = formats.load(path), weights or weights_beside(path)
    return Program.from_module(module, formats.load_weights(source, module) if source else None)


def as_program(program: AnyProgram) -> Program:
    """The `Program` of a module or of a path. Nothing is copied."""
    opened = open_program(program)
    if isinstance(opened, Program):
        return opened
    return Program.from_module(module_of(opened), weights_of(opened) or None)


def save(program: AnyProgram, path: PathLike, *, rank: int | None = None, target: str = "cpu") -> None:
    """Write Paddle's JSON if the name ends in `.json`, or else `.mlir`. Weights go to a `.pdiparams` beside it.

    A program for several ranks has a JSON file for each `rank`, for a `target` of "cpu" or "gpu".
    """
    program = as_program(program)
    program.verify()
    path = Path(path)
    if path.suffix.lower() == ".json" or rank is not None or not program.weights:
        has_weights = program.weights or not stored_state(program._interface().state)
        formats.save(program.module, path, program.weights if has_weights else None, rank=rank, target=target)
    else:
        write_files(_mlir_files(program, path))


def _mlir_files(program: Program, path: Path) -> dict[Path, bytes]:
    module, state, beside = program.module, program._interface().state, path.with_suffix(".pdiparams")
    if beside == path:
        raise PirkitError(f"{path}: this is the name of the program's weights; end it in .mlir or .json")
    recorded = saved_state(main_function(module))
    wanted = {*state, *stored_state(state), *recorded}
    weights = {name: array for name, array in weights_with(program, None).items() if name in wanted}
    for name, variable in state.items():
        if (array := variable.value_in(weights)) is None or not variable.meta.admits(array.shape, variable.meta.dtype):
            raise PirkitError(f"{beside}: the weights have no {name!r} of type {variable.meta}")
    if weights.keys() != set(recorded):
        # The weights' file holds no names, so the program must.
        module = module.clone()
        main_function(module).attributes[SAVED_STATE] = ListKind(TEXT).encode(tuple(sorted(weights)))
    return {path: print_mlir(module).encode(), beside: write_pdiparams(weights)}
