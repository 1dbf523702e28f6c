"""The files that Paddle needs: a program and its weights, and for one rank of several, its process groups."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from ...dialects.define.targets import CPU, expect_target
from ...dialects.dist.jobs import is_pipelined
from ...dialects.dist.placement import Mesh
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError, PirkitWarning
from ...dialects.interface import Variable, interface, unfold
from ...dialects.ir.places import place
from ...dialects.ir.program import copy_of, main_function, ops_in
from ...dialects.ps.job import expect_no_job
from ...dialects.types import DYNAMIC, is_half
from ..files import Content
from ..weights.tensors import write_pdiparams
from .job.description import PaddleJob, Role, Task
from .job.roles import WrittenJob, write_job
from .notes import ExportNote, dropped_effects
from .rank.emitter import Emitter, Ring
from .rank.program import Exporter, needs_resolving
from .rank.random import repeated_keys
from .write.writer import write_paddle

GROUPS_VERSION = 1


class Export(NamedTuple):
    files: dict[Path, Content]
    notes: list[ExportNote]
    as_job: Callable[[], WrittenJob]
    """The programs that are written, with those of any other ranks, for a check to run."""


def _cut(variable: Variable, mesh: Mesh, rank: int) -> dict[str, Any]:
    shape, parts = variable.meta.shape, variable.placement.piece(variable.meta.shape, mesh, rank)
    return {
        "shape": shape,
        "dtype": variable.meta.dtype.name,
        "split": variable.placement.dims,
        "piece": [None if size == DYNAMIC else [part.start, part.stop] for size, part in zip(shape, parts)],
    }


def _groups(program: ModuleOp, rank: int, target: str, rings: list[Ring]) -> bytes:
    function = main_function(program)
    mesh, variables = mesh_of(function), interface(function)
    sides = {"inputs": variables.inputs, "state": variables.writes | variables.state, "fetches": variables.fetches}
    description = {
        "version": GROUPS_VERSION,
        "target": target,
        "rank": rank,
        "world_size": mesh.size,
        "mesh": dict(zip(mesh.names, mesh.sizes)),
        "coordinates": mesh.coordinates(rank),
        "groups": [{"ring_id": ring.ring_id, "axes": ring.axes, "ranks": ring.ranks(mesh, rank)} for ring in rings],
        **{key: {name: _cut(variable, mesh, rank) for name, variable in side.items()} for key, side in sides.items()},
    }
    return json.dumps(description, ensure_ascii=False).encode()


def expect_writable_program(program: ModuleOp, target: str | None) -> None:
    expect_no_job(program, "Paddle's JSON")
    if target is not None:
        expect_target(target)
    function = main_function(program)
    if (count := mesh_of(function).size) > 1 and not is_local(function):
        raise PirkitError(
            f"{place(program)}: the program is annotated for {count} ranks, but not lowered; "
            "run spmd-propagate and spmd-lower first"
        )


def _check_rank(program: ModuleOp, rank: int | None) -> None:
    function = main_function(program)
    count = mesh_of(function).size
    if is_pipelined(function):
        raise PirkitError(f"{place(program)}: a rank of a pipeline has several programs; write them with --emit paddle")
    if count > 1 and rank is None:
        advice = "choose one with --rank, or write all with --emit paddle"
        raise PirkitError(f"{place(program)}: the program is for {count} ranks; {advice}")
    if rank is not None and not 0 <= rank < count:
        ranks = f"ranks 0 to {count - 1}" if count > 1 else "only rank 0"
        raise PirkitError(f"{place(program)}: there is no rank {rank}: the program has {ranks}")


def _unfolded(program: ModuleOp) -> ModuleOp:
    """With no weights to fold, the file must run from the original ones."""
    if not any(variable.derivation for variable in interface(main_function(program)).state.values()):
        return program
    program = copy_of(program)
    unfold(main_function(program))
    return program


def paddle_files(
    program: ModuleOp,
    path: Path,
    weights: Mapping[str, np.ndarray] | None,
    rank: int | None = None,
    target: str | None = None,
) -> Export:
    """`weights` are whole tensors, whatever the rank. Each note is also a warning."""
    expect_writable_program(program, target)
    _check_rank(program, rank)
    if weights is None and not is_local(main_function(program)):
        program = _unfolded(program)
    function, files, written = main_function(program), dict[Path, Content](), program
    block = function.body.block
    if rank is not None or repeated_keys(block) or any(map(needs_resolving, ops_in(block))):
        exporter = Exporter(program, target or (None if rank is None else CPU))
        emitter = Emitter(exporter, rank or 0)
        written, notes = emitter.whole_program(), exporter.notes
        if rank is not None:
            files[path.with_suffix(".groups.json")] = _groups(program, rank, target or CPU, emitter.rings)
    else:
        notes = dropped_effects(function)
    text = write_paddle(written)
    files[path] = text.encode()
    state, mesh = interface(function).state, mesh_of(function)
    if weights is not None and state:
        whole = whole_state(state, weights, path.with_suffix(".pdiparams"))
        shards = {name: variable.shard_of(whole[name], mesh, rank or 0) for name, variable in state.items()}
        files[path.with_suffix(".pdiparams")] = write_pdiparams(shards)
    warn_of(notes, path)
    return Export(files, notes, partial(_as_job, function, path.name, text, rank or 0, target or CPU))


def _as_job(function: func.FuncOp, name: str, text: str, rank: int, target: str) -> WrittenJob:
    mesh = mesh_of(function)
    job, programs = PaddleJob(target, mesh, None, [Role([], {}, [])], [0]), {}
    if mesh.size > 1:
        job, programs, _ = write_job(function, target, is_shared=False)
    job.roles.append(Role(job.role(rank).rings, {"step": Task(name)}, [("step", 0)]))
    job.role_of_rank[rank] = len(job.roles) - 1
    return WrittenJob(job, programs | {name: text}, [])


def whole_state(state: Mapping[str, Variable], weights: Mapping[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for name, variable in state.items():
        whole = variable.value_in(weights)
        if whole is not None and whole.dtype == np.float32 and is_half(variable.meta.dtype):
            whole = whole.astype(variable.meta.dtype)
        if whole is None or not variable.meta.admits(whole.shape, whole.dtype):
            raise PirkitError(f"{path}: the weights have no {name!r} of type {variable.meta}")
        found[name] = whole
    return found


def warn_of(notes: Sequence[ExportNote], path: object) -> None:
    for note in notes:
        warnings.warn(f"{path}: {note}", PirkitWarning, stacklevel=4)
