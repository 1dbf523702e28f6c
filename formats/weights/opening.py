"""Open weights in any form. A file's kind is told by its content, and nothing in it is ever executed."""

import io
import json
import mmap
import tempfile
from functools import partial
from pathlib import Path
from typing import BinaryIO

from xdsl.dialects.builtin import ModuleOp

from ...dialects.errors import PirkitError
from ..claims import note_inputs
from ..files import decode, read_bytes
from ..locating import JOB_FILE
from .distcp import open_distcp
from .npz import open_npz
from .pdiparams import open_pdiparams
from .pickles import open_pickle
from .safetensors import open_safetensors
from .stored import Contents, Tensors, read_all

_IN_A_FOLDER = ("*.index.json", "*.pdparams", "*.safetensors", "*.pdiparams", "*.npz")


def find_weights(path: Path) -> Path:
    """The file that stands for a folder, or for all the files of a distributed checkpoint."""
    if path.suffix == ".distcp":
        return path.with_name(f"{path.stem.rpartition('_')[2]}.metadata")
    if not path.is_dir():
        return path
    if (path / JOB_FILE).is_file():
        return path / JOB_FILE
    if versions := [file for file in path.glob("*.metadata") if file.stem.isdecimal()]:
        return max(versions, key=lambda file: int(file.stem))
    if any(path.glob("*.distcp")):
        raise PirkitError(f"{path}: this distributed checkpoint has no .metadata file, so it was not saved to the end")
    for pattern in _IN_A_FOLDER:
        found = sorted(path.glob(pattern))
        if len(found) > 1:
            names = ", ".join(file.name for file in found[:8])
            raise PirkitError(f"{path}: this folder holds several weights files ({names}); name each that you mean")
        if found:
            return found[0]
    raise PirkitError(f"{path}: this folder holds no weights ({', '.join(_IN_A_FOLDER)}, *.distcp)")


def open_weights(path: Path, module: ModuleOp) -> Contents:
    """`path` is what `find_weights` gives. Only a `.pdiparams` needs the program, for its names."""
    if path.name == JOB_FILE:
        from ..paddle.job.weights import open_job_weights

        return open_job_weights(path.parent)
    return open_distcp(path, _open_shard) if path.suffix == ".metadata" else _open_file(path, module)


def _open_shard(path: Path) -> Contents:
    return _open_file(path, None)


def _open_file(path: Path, module: ModuleOp | None) -> Contents:
    if not path.is_file() or not path.stat().st_size:
        data = read_bytes(path)  # a pipe can be read only once
        return _open(path, io.BytesIO(data), module, data)
    note_inputs(path)
    try:
        with path.open("rb") as file:
            return _open(path, file, module)
    except OSError as error:
        raise PirkitError(f"{path}: cannot read it: {error.strerror}") from None


def _open(path: Path, file: BinaryIO, module: ModuleOp | None, data: bytes | None = None) -> Contents:
    """`data` is all of the file, if it is not one that can be read again."""
    start, name = file.read(64), str(path)
    read = partial(read_bytes, path) if data is None else lambda: data
    if start[5:9] == b"\0\0\0{":
        return Contents.of(open_safetensors(path, name) if data is None else _safetensors_in(data, name))
    if start.startswith(b"PK"):
        return Contents.of(open_npz(file, name, path.absolute() if data is None else None))
    if start.startswith(b"\x80"):
        return open_pickle(read(), name)
    if start.startswith(b"version https://git-lfs"):
        raise PirkitError(f"{path}: this is a Git LFS pointer, not the weights; fetch them with git lfs pull")
    if module is None:
        raise PirkitError(f"{path}: this part of the checkpoint is {'not a file of tensors' if start else 'empty'}")
    if start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{") or path.suffix == ".json":
        return _open_index(path, decode(read(), name))
    if data is not None:
        return Contents.of(open_pdiparams(data, path, module))
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return Contents.of(open_pdiparams(mapped, path, module))


def _safetensors_in(data: bytes, name: str) -> Tensors:
    with tempfile.NamedTemporaryFile() as copy:  # the library maps a file
        copy.write(data)
        copy.flush()
        return read_all(open_safetensors(Path(copy.name), name), name)


def _open_index(path: Path, text: str) -> Contents:
    """Several files beside an index, whose `weight_map` says which holds each tensor."""
    try:
        index = json.loads(text)
    except json.JSONDecodeError as error:
        raise PirkitError(f"{path}:{error.lineno}:{error.colno}: this is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise PirkitError(f"{path}: this JSON is nested too deeply, or has too long a number") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) and "\0" not in file for file in files.values()):
        raise PirkitError(f"{path}: this JSON is no index of weights: it needs a weight_map from names to files")
    joined = Contents()
    for file in dict.fromkeys(files.values()):
        listed = [name for name in files if files[name] == file]
        if not (path.parent / file).is_file():
            raise PirkitError(f"{path}: the file {file!r}, which holds {listed[0]!r}, is missing")
        shard = _open_shard(path.parent / file)
        if lacking := [name for name in listed if (name,) not in shard.tensors]:
            raise PirkitError(f"{path}: it says that {file!r} holds {lacking[0]!r}, but it does not")
        joined.tensors |= {key: x for key, x in shard.tensors.items() if files.get(key[0], file) == file}
        joined.paddle_names |= shard.paddle_names
        joined.notes |= shard.notes
    return joined
