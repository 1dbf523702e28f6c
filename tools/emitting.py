"""The forms that `pirkit-opt --emit` writes. Each imports its code when it is used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.errors import PirkitError
from ..formats.claims import allow_replacing, claim_output, expect_writable
from ..formats.files import Content, write_files

if TYPE_CHECKING:
    from ..formats.paddle.files import Export
    from ..formats.paddle.notes import ExportNote
    from ..verify.checker import Checker


class Request(NamedTuple):
    program: ModuleOp
    path: Path
    weights: Mapping[str, np.ndarray] | None
    rank: int | None
    target: str | None
    inputs: Mapping[str, np.ndarray] | None


class _Files(NamedTuple):
    files: dict[Path, Content]
    notes: list[ExportNote]


def _check_for_paddle(checker: Checker, export: Export, path: Path) -> str:
    from ..verify.written import check_written

    if check_written(checker, export.as_job(), path):
        return f"check passed: {path}, read back and run, gives the same results"
    return f"{path} was read back and runs; its results were not compared, since Paddle draws other random numbers"


class Writer(NamedTuple):
    """A form other than `.mlir`.

    claim  refuses the output's path before any work
    check  runs what is to be written, and says what it found
    write  gets the path, and all files of the command
    """

    export: Callable[[Request], Export | _Files]
    claim: Callable[[Path], None] = lambda path: claim_output("-o", path)
    check: Callable[[Checker, Any, Path], str] = _check_for_paddle
    write: Callable[[Path, Mapping[Path, Content]], None] = lambda path, files: write_files(files)


def _one_program(request: Request) -> Export:
    from ..formats.paddle.files import paddle_files

    return paddle_files(request.program, request.path, request.weights, request.rank, request.target)


def _whole_job(request: Request) -> Export:
    from ..formats.paddle.job.folder import job_files

    return job_files(request.program, request.path, request.weights, request.target)


def _claim_job(folder: Path) -> None:
    from ..formats.paddle.job.folder import earlier_files

    allow_replacing(folder / "job.json")  # it is read to find the old job's files
    for path in earlier_files(folder):
        claim_output("-o", path if path.exists() else None)
    expect_writable(folder / "job.json" if folder.exists() else folder)


def _write_job(folder: Path, files: Mapping[Path, Content]) -> None:
    from ..formats.paddle.job.folder import write_folder

    write_folder(folder, files)


def _stablehlo(request: Request) -> _Files:
    from ..formats.stablehlo.extra import expect_jax

    expect_jax("--emit stablehlo")
    from ..formats.stablehlo.writer import write_stablehlo
    from ..spmd.dynamic.selections import without_selections

    text = write_stablehlo(without_selections(request.program), request.inputs or {}, request.target)
    return _Files({request.path: text.encode()}, [])


def _check_in_xla(checker: Checker, export: _Files, path: Path) -> str:
    from ..verify.written import check_in_xla

    check_in_xla(checker, path)
    return f"check passed: XLA gives the same results for the program of {path}"


MLIR, JSON = "mlir", "json"
WRITERS = {
    JSON: Writer(_one_program),
    "paddle": Writer(_whole_job, _claim_job, write=_write_job),
    "stablehlo": Writer(_stablehlo, check=_check_in_xla),
}


def writer_for(form: str | None, output: str | None, rank: int | None) -> Writer | None:
    """None for `.mlir`. Without `--emit`, the output's name says which form it is."""
    form = form or (JSON if output is not None and output.lower().endswith(".json") else MLIR)
    if rank is not None and form != JSON:
        raise PirkitError("one rank's program is written with --rank N -o x.json; the other forms serve all ranks")
    if form != MLIR and output in (None, "-"):
        raise PirkitError(f"--emit {form} needs -o, to say where it goes")
    return WRITERS.get(form)
