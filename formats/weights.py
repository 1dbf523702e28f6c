"""Files of named tensors: `.pdiparams`, `.pdparams` and `.npz`. Nothing in them is ever executed."""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.errors import PirkitError
from ..dialects.program import interface, main_function, saved_state
from ..dialects.types import BFLOAT16, show_shape
from .files import read_bytes

Tensors = dict[str, np.ndarray]

_CODES = {0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8"}
_CODES |= {21: "int8", 22: "bfloat16", 23: "complex64", 24: "complex128"}
_DTYPE_CODES = {name: code for code, name in _CODES.items()}


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _varint(value: int) -> bytes:
    low, rest = value & 0x7F, value >> 7
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])


def _read_record(data: bytes, offset: int) -> tuple[np.ndarray, int]:
    version, levels = struct.unpack_from("<IQ", data, offset)
    offset += 12
    if version or levels > 8:
        raise ValueError("its header is not that of a tensor")
    for _ in range(levels):
        offset += 8 + struct.unpack_from("<Q", data, offset)[0]
    _, length = struct.unpack_from("<Ii", data, offset)
    fields = list(_varints(data[offset + 8 : offset + 8 + length])) if 0 < length < 1024 else []
    if fields[:1] != [8] or len(fields) % 2 or fields[1] not in _CODES:
        raise ValueError("its header is not that of a tensor")
    dtype, shape, offset = np.dtype(_CODES[fields[1]]), fields[3::2], offset + 8 + length
    end = offset + math.prod(shape) * dtype.itemsize
    if end > len(data):
        raise ValueError(f"the file ends {end - len(data)} bytes too soon")
    return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape), end


def read_pdiparams(data: bytes, file: str, module: ModuleOp) -> Tensors:
    """The file holds no names: its tensors are the program's saved state, in byte order of their names."""
    function = main_function(module)
    state, tensors, offset = interface(function).state, {}, 0
    for name in saved_state(function):
        if offset == len(data):
            raise PirkitError(f"{file}: it ends before parameter {name!r}; are these another model's weights?")
        try:
            tensor, offset = _read_record(data, offset)
        except (ValueError, OverflowError, struct.error) as error:
            cause = error if isinstance(error, ValueError) else "the file ends within its header"
            raise PirkitError(f"{file}: cannot read parameter {name!r} at byte {offset}: {cause}") from None
        if name in state and not state[name].meta.admits(tensor.shape, tensor.dtype):
            found = f"{show_shape(tensor.shape)} {tensor.dtype}"
            raise PirkitError(f"{file}: parameter {name!r} is {found} here, but {state[name].meta} in the program")
        tensors[name] = tensor
    if offset != len(data):
        raise PirkitError(f"{file}: it holds more than the program's {len(tensors)} parameters")
    return tensors


def write_pdiparams(tensors: Mapping[str, np.ndarray]) -> bytes:
    records: list[bytes] = []
    for name in sorted(tensors, key=str.encode):
        tensor = tensors[name]
        fields = (
            b"\x08" + _varint(_DTYPE_CODES[tensor.dtype.name]) + b"".join(b"\x10" + _varint(n) for n in tensor.shape)
        )
        records += [struct.pack("<IQIi", 0, 0, 0, len(fields)), fields, tensor.tobytes()]
    return b"".join(records)


def read_npz(data: bytes, file: str) -> Tensors:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            tensors = {name: archive[name] for name in archive.files}
    except (ValueError, OSError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise PirkitError(f"{file}: this is not an .npz file of plain arrays: {error}") from None
    # NumPy's format has no name for bfloat16, and stores it as two raw bytes.
    arrays = {name: x for name, x in tensors.items() if isinstance(x, np.ndarray)}
    return {name: x.view(BFLOAT16) if x.dtype == "V2" else x for name, x in arrays.items()}


def write_npz(tensors: Mapping[str, np.ndarray]) -> bytes:
    """Unlike `np.savez`, this takes any name."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(tensor), allow_pickle=False)
    return stream.getvalue()


class _ArrayUnpickler(pickle.Unpickler):
    _ALLOWED = {
        ("collections", "OrderedDict"),
        ("_codecs", "encode"),
        ("numpy", "ndarray"),
        ("numpy", "dtype"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
    }

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are loaded")
        return super().find_class(module, name)


def read_pdparams(data: bytes, file: str) -> Tensors:
    try:
        loaded = dict(_ArrayUnpickler(io.BytesIO(data)).load())
    except Exception as error:  # a damaged pickle can raise anything
        raise PirkitError(f"{file}: this is not a .pdparams file of plain arrays: {error}") from None
    tensors = {name: x for name, x in loaded.items() if isinstance(x, np.ndarray) and not x.dtype.hasobject}
    renamed = loaded.get("StructuredToParameterName@@")
    if isinstance(renamed, dict):
        tensors |= {name: tensors[key] for key, name in renamed.items() if key in tensors}
    return tensors


def read_tensors(path: Path) -> Tensors:
    return read_npz(read_bytes(path), str(path))


def read_weights(path: Path, module: ModuleOp) -> Tensors:
    """The kind of file is told by its content."""
    data = read_bytes(path)
    if data.startswith(b"PK"):
        return read_npz(data, str(path))
    return read_pdparams(data, str(path)) if data.startswith(b"\x80") else read_pdiparams(data, str(path), module)
