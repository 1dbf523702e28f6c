"""A case on disk: its program, and the data that it needs to fail."""

import warnings
from pathlib import Path

from ...formats.files import Content
from ...formats.mlir.text import print_mlir
from ...formats.paddle.files import paddle_files
from ...formats.weights.npz import write_npz
from .cases import Case


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def data_paths(path: Path) -> tuple[Path, Path]:
    return path.with_suffix(".inputs.npz"), path.with_suffix(".params.npz")


def files_of(case: Case, path: Path) -> dict[Path, Content]:
    files: dict[Path, Content] = {}
    if is_json(path):
        with warnings.catch_warnings(action="ignore"):
            files |= paddle_files(case.module, path, case.params).files
    else:
        files[path] = print_mlir(case.module).encode()
    if case.inputs is not None:
        inputs, params = data_paths(path)
        files |= {inputs: write_npz(case.inputs), params: write_npz(case.params or {})}
    return files
