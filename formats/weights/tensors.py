"""Files of named tensors, read whole."""

import io
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..files import read_bytes
from .checkpoint import read_checkpoint
from .npz import open_npz, write_npz
from .pdiparams import write_pdiparams
from .stored import Tensors, read_all

__all__ = ["Tensors", "read_tensors", "read_weights", "write_npz", "write_pdiparams"]


def read_tensors(path: Path) -> Tensors:
    return read_all(open_npz(io.BytesIO(read_bytes(path)), str(path)), path)


def read_weights(path: Path, module: ModuleOp) -> Tensors:
    """Under the program's names, and also under the file's own."""
    checkpoint = read_checkpoint(module, [path])
    own = {entry.name: entry.tensor for entry in (*checkpoint.unused, *checkpoint.taken.values())}
    entries = (entry for entry in (*checkpoint.unused, *checkpoint.taken.values()) if entry.paddle_name)
    return read_all({str(entry.paddle_name): entry.tensor for entry in entries} | own | checkpoint.tensors, path)
