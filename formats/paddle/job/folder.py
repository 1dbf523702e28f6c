"""A job's folder: `job.json`, the programs, each distinct shard of the weights, and the program that they came from."""

import contextlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ....dialects.define.targets import CPU
from ....dialects.dist.jobs import holders
from ....dialects.dist.program import has_sub_meshes, on_whole_mesh
from ....dialects.errors import PirkitError
from ....dialects.interface import Variable, interface
from ....dialects.ir.program import main_function
from ...files import Content, write_files
from ...locating import JOB_FILE, JOB_SOURCE
from ...mlir.text import print_mlir
from ..files import Export, expect_writable_program, warn_of, whole_state
from .description import JobTensor, digest_of, read_job
from .roles import write_job
from .weights import weight_files, write_shards


def job_files(program: ModuleOp, folder: Path, weights: Mapping[str, np.ndarray] | None, target: str | None) -> Export:
    """`weights` are whole tensors. Each note is also a warning."""
    expect_writable_program(program, target)
    function = main_function(program)
    if has_sub_meshes(function):
        function = on_whole_mesh(function)
        program = ModuleOp([function])
    written, variables = write_job(function, target or CPU), interface(function)
    job, state = written.description, variables.state
    job.inputs, job.state, job.fetches = map(
        _described, (variables.inputs, variables.writes | state, variables.fetches)
    )
    files: dict[Path, Content] = {folder / name: text.encode() for name, text in written.programs.items()}
    if weights is not None:
        whole, job.weights = whole_state(state, weights, folder), weight_files(job.mesh, state)
        for group in job.weights:
            for position, name in enumerate(group.files):
                files[folder / name] = partial(write_shards, job.mesh, state, whole, group, position)
    source = print_mlir(program)
    files[folder / JOB_SOURCE], job.source_sha256 = source.encode(), digest_of(source)
    files[folder / JOB_FILE] = job.as_json()
    warn_of(written.notes, folder)
    return Export(files, written.notes, lambda: written)


def _described(variables: Mapping[str, Variable]) -> dict[str, JobTensor]:
    return {
        name: JobTensor(x.meta.shape, x.meta.dtype.name, x.placement.dims, dict(x.placement.partial), holders(x.op))
        for name, x in variables.items()
    }


def earlier_files(folder: Path) -> list[Path]:
    """Those of the job that a folder holds. Any other folder must be empty, or not exist."""
    try:
        if (folder / JOB_FILE).exists():
            return [folder / name for name in read_job(folder).files()]
        if folder.exists() and any(folder.iterdir()):
            raise PirkitError(f"{folder}: this folder holds other files and no job; choose a new or an empty one")
    except OSError as error:
        raise PirkitError(f"{folder}: cannot write a job there: {error.strerror}") from None
    return []


def write_folder(folder: Path, files: Mapping[Path, Content]) -> None:
    """Write the files, of which some are a job's, and remove what is left of the job before."""
    stale = [path for path in earlier_files(folder) if path not in files]
    inner = sorted({path.parent for path in (*files, *stale) if folder in path.parents})
    new = [path for path in inner if not path.exists()]
    try:
        for path in new:
            path.mkdir()
        write_files(files)
        for path in stale:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise PirkitError(f"{error.filename}: cannot write it: {error.strerror}") from None
    finally:
        for path in reversed([path for path in inner if path in new or path != folder]):
            with contextlib.suppress(OSError):
                path.rmdir()  # only if it is empty
