"""Files of named tensors: `.pdiparams`, `.pdparams`, `.safetensors` and `.npz`. Nothing in them is ever executed."""

import io
import math
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.errors import PirkitError
from ...dialects.interface import interface, saved_state, stored_state
from ...dialects.ir.program import main_function
from ...dialects.ps.job import interface_of
from ...dialects.types import is_half, show_shape, to_dtype
from ..files import read_bytes
from ..limits import memory_bytes, show_bytes
from .pickles import unpickle_arrays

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
    dtype, shape, offset = to_dtype(_CODES[fields[1]]), fields[3::2], offset + 8 + length
    end = offset + math.prod(shape) * dtype.itemsize
    if end > len(data):
        raise ValueError(f"the file ends {end - len(data)} bytes too soon")
    return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape), end


def read_pdiparams(data: bytes, file: str, module: ModuleOp) -> Tensors:
    """The file holds no names: its tensors are the program's saved state, in byte order of their names."""
    function = main_function(module)
    state, tensors, offset = interface(function).state, {}, 0
    state = stored_state(state) | state
    for name in saved_state(function):
        if offset == len(data):
            raise PirkitError(f"{file}: it ends before parameter {name!r}; are these another model's weights?")
        try:
            tensor, offset = _read_record(data, offset)
        except (ValueError, OverflowError, struct.error) as error:
            cause = error if isinstance(error, ValueError) else "the file ends within its header"
            raise PirkitError(f"{file}: cannot read parameter {name!r} at byte {offset}: {cause}") from None
        is_rounded = name in state and tensor.dtype == np.float32 and is_half(state[name].meta.dtype)
        dtype = state[name].meta.dtype if is_rounded else tensor.dtype
        if name in state and not state[name].meta.admits(tensor.shape, dtype):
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


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"it declares {show_shape(shape)} {dtype}, but holds {member.file_size} bytes")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def read_npz(data: bytes, file: str) -> Tensors:
    arrays, cause = dict[str, np.ndarray](), "this is not a whole .npz file"
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if (size := sum(member.file_size for member in members)) > memory_bytes():
                cause = "it is too large for this machine"
                raise ValueError(f"its arrays take {show_bytes(size)}")
            for member in members:
                name = member.filename.removesuffix(".npy")
                cause = f"cannot read {name!r} as a plain array"
                arrays[name] = _read_member(archive, member)
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser each have their own
        raise PirkitError(f"{file}: {cause}: {str(error):.300}") from None
    # NumPy's format has no name for bfloat16, and stores it as two raw bytes.
    return {name: x.view(to_dtype("bfloat16")) if x.dtype == "V2" else x for name, x in arrays.items()}


def write_npz(tensors: Mapping[str, np.ndarray]) -> bytes:
    """Unlike `np.savez`, this takes any name."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(tensor), allow_pickle=False)
    return stream.getvalue()


def read_pdparams(data: bytes, file: str) -> Tensors:
    try:
        return unpickle_arrays(data)
    except Exception as error:  # a damaged pickle can raise anything
        raise PirkitError(f"{file}: this is not a whole .pdparams file of plain arrays: {str(error):.300}") from None


def read_safetensors(path: str, file: str) -> Tensors:
    """`file` is its name in messages."""
    import ml_dtypes  # noqa: F401  (the library asks NumPy for "bfloat16")
    from safetensors import SafetensorError, safe_open

    tensors, cause = dict[str, np.ndarray](), "this .safetensors file is cut short or damaged"
    try:
        with safe_open(path, "numpy") as stored:
            for name in stored.offset_keys():
                cause = f"cannot read parameter {name!r} of dtype {stored.get_slice(name).get_dtype()}"
                tensors[name] = stored.get_tensor(name)
    except (SafetensorError, OSError, AttributeError, TypeError, ValueError) as error:
        raise PirkitError(f"{file}: {cause}: {str(error):.300}") from None
    return tensors


def read_tensors(path: Path) -> Tensors:
    return read_npz(read_bytes(path), str(path))


def read_weights(path: Path, module: ModuleOp) -> Tensors:
    """The kind of file is told by its content. A checkpoint's optimizer state is in the `.pdopt` beside it."""
    data = read_bytes(path)
    if data[5:9] == b"\0\0\0{":
        if path.is_file():
            del data  # the library maps the file
            return read_safetensors(str(path), str(path))
        with tempfile.NamedTemporaryFile() as copy:  # a pipe cannot be mapped
            copy.write(data)
            copy.flush()
            return read_safetensors(copy.name, str(path))
    if data.startswith(b"PK"):
        return read_npz(data, str(path))
    if not data.startswith(b"\x80"):
        if data.startswith(b"version https://git-lfs"):
            raise PirkitError(f"{path}: this is a Git LFS pointer, not the weights; fetch them with git lfs pull")
        return read_pdiparams(data, str(path), module)
    tensors, optimizer = read_pdparams(data, str(path)), path.with_suffix(".pdopt")
    if interface_of(module).state.keys() - tensors.keys() and optimizer.is_file():
        return read_pdparams(read_bytes(optimizer), str(optimizer)) | tensors
    return tensors
