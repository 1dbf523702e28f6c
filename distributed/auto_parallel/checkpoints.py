"""A training step's state as whole tensors, in the two pickles that Paddle's sharding writes.

Replacing the model's file commits a checkpoint. That file names the optimizer's by its digest, and the optimizer's is
written first under a name of its own, so a save that is killed at any point leaves the old checkpoint or the new one.
"""

import contextlib
import hashlib
import os
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import func

from ...analysis.dataflow import backward_slice
from ...dialects.define.definition import pd
from ...dialects.errors import PirkitError, PirkitWarning
from ...dialects.interface import interface
from ...dialects.ir.program import main_function
from ...dialects.types import is_bfloat16
from ...formats.files import read_bytes, write_files
from ...formats.programs import AnyProgram, weights_with
from ...formats.weights.checkpoint import STEP, read_checkpoint
from ...formats.weights.pickles import read_pdparams
from ...formats.weights.stored import read_all
from ...pir import Program
from ...pir.files import as_program
from ...runtime.shards import conformed

_MODEL, _OPTIMIZER = "model.pdmodel", "model.pdopt"
_RECORD, _VERSION = "PirkitCheckpoint@@", 1
"""An entry of the model's file: the version, and the digest of the optimizer's file if there is one."""


def _model_state(function: func.FuncOp) -> set[str]:
    """The parameters, and the other state that a fetch depends on. The rest is the optimizer's."""
    variables = interface(function)
    needed = backward_slice(variable.op for variable in variables.fetches.values())
    return {
        name
        for name, variable in variables.state.items()
        if variable.op.DEFINITION is pd.parameter or variable.op in needed
    }


def _pickled(tensors: Mapping[str, np.ndarray]) -> bytes:
    """Paddle holds bfloat16 as uint16."""
    return pickle.dumps({name: x.view(np.uint16) if is_bfloat16(x.dtype) else x for name, x in tensors.items()}, 4)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def _pending(folder: Path, digest: bytes) -> Path:
    return folder / f"{_OPTIMIZER}.{digest.hex()}"


def save_group_sharded_model(model: AnyProgram, output: str | os.PathLike[str], optimizer: Any = None) -> None:
    """Write the program's `weights` to the folder `output`, atomically. With `optimizer`, its state is written too."""
    model = as_program(model)
    function, folder = main_function(model.module), Path(output)
    own = _model_state(function)
    variables = {
        name: variable for name, variable in interface(function).state.items() if optimizer is not None or name in own
    }
    state = conformed(variables, weights_with(model, None), "state", "save_group_sharded_model: the program's weights")
    files, digest = dict[Path, bytes](), b""
    if optimizer is not None:
        steps = {STEP: model.weights[STEP]} if STEP in model.weights else {}
        data = _pickled({name: x for name, x in state.items() if name not in own} | steps)
        digest = _digest(data)
        files[_pending(folder, digest)] = data
    record = np.array([_VERSION, *digest], np.uint8)
    files[folder / _MODEL] = _pickled({name: x for name, x in state.items() if name in own} | {_RECORD: record})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_files(files)
        with contextlib.suppress(FileNotFoundError):  # every rank of a job may be saving the same
            if digest:
                _pending(folder, digest).replace(folder / _OPTIMIZER)
            else:
                (folder / _OPTIMIZER).unlink()
        for stale in set(folder.glob(f"{_OPTIMIZER}.{'[0-9a-f]' * 16}")) - set(files):
            stale.unlink(missing_ok=True)
    except OSError as error:
        cause = "it is a file, not a folder" if folder.is_file() else error.strerror
        raise PirkitError(f"{folder}: cannot write the checkpoint: {cause}") from None


def _read(folder: Path) -> tuple[dict[str, np.ndarray], bool]:
    """The tensors, and whether the optimizer's are among them."""
    path, beside = folder / _MODEL, folder / _OPTIMIZER
    tensors = read_pdparams(read_bytes(path), str(path))
    record = tensors.pop(_RECORD, None)
    if record is None:  # Paddle wrote it
        data = read_bytes(beside) if beside.exists() else None
    elif record.dtype != np.uint8 or record.shape not in ((1,), (9,)) or record[0] != _VERSION:
        raise PirkitError(f"{path}: this checkpoint is damaged, or of a version other than {_VERSION}")
    elif digest := record[1:].tobytes():
        beside = _pending(folder, digest) if _pending(folder, digest).exists() else beside
        if _digest(data := read_bytes(beside)) != digest:
            raise PirkitError(f"{beside}: it is damaged, or is of another checkpoint than {path}")
    else:
        data = None
    return (tensors, False) if data is None else (read_pdparams(data, str(beside)) | tensors, True)


def load_group_sharded_model(model: AnyProgram, output: str | os.PathLike[str]) -> Program:
    """Set a program's `weights` from the folder `output`; none, unless all fit. Its mesh and stage may be any.

    If the checkpoint has no optimizer's state, that state starts afresh. Gives the program back.
    """
    model = as_program(model)
    function, folder = main_function(model.module), Path(output)
    variables, own = interface(function).state, _model_state(function)
    stored, has_optimizer = _read(folder)
    checkpoint = read_checkpoint(model.module, [stored])
    tensors = read_all(checkpoint.tensors, folder)
    # State that copies other state, such as a tied weight on a second stage, comes and goes with the mesh.
    copies = {name for name, variable in variables.items() if variable.is_added and variable.op["initial_from"]}
    absent = {
        name for name in variables.keys() - tensors.keys() if name in copies or not (has_optimizer or name in own)
    }
    if missing := sorted(variables.keys() - tensors.keys() - absent):
        raise PirkitError(f"{folder}: the checkpoint has no {missing[0]!r}; is it another model's?")
    state = conformed(
        {name: variables[name] for name in variables if name not in absent}, tensors, "state", str(folder)
    )
    if unused := sorted(entry.name for entry in checkpoint.unused):
        message = f"{folder}: the program has no state for {len(unused)} of the tensors, such as {unused[0]!r}"
        warnings.warn(message, PirkitWarning, stacklevel=2)
    for name in (name for name in absent if variables[name].is_added):
        model.weights.pop(name, None)
    model.weights.pop(STEP, None)
    model.weights.update(state | {name: tensors[name] for name in tensors.keys() & {STEP}})
    return model
