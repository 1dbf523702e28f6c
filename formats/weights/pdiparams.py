"""`.pdiparams`: the weights beside a program that Paddle saved, one tensor after another."""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.errors import PirkitError
from ...dialects.interface import Variable, interface, saved_state, stored_state
from ...dialects.ir.program import main_function
from ...dialects.types import is_half, show_shape, to_dtype
from .stored import RawBytes, Whole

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


def _read_header(data: bytes | mmap.mmap, offset: int) -> tuple[tuple[int, ...], np.dtype, int, int]:
    """A tensor's shape and dtype, and where its elements start and end."""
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
    return tuple(shape), dtype, offset, end


def open_pdiparams(data: bytes | mmap.mmap, path: Path, module: ModuleOp) -> dict[str, Whole]:
    """The file holds no names: its tensors are the program's saved state, in byte order of their names."""
    function = main_function(module)
    state = interface(function).state
    state = stored_state(state) | state
    return open_records(data, path, saved_state(function), state)


def open_records(
    data: bytes | mmap.mmap, path: Path, names: Sequence[str], state: Mapping[str, Variable] = {}
) -> dict[str, Whole]:
    """Those that `state` has must fit it."""
    tensors, offset = dict[str, Whole](), 0
    for name in names:
        if offset == len(data):
            raise PirkitError(f"{path}: it ends before parameter {name!r}; are these another model's weights?")
        label = f"{path}: cannot read parameter {name!r} at byte {offset}"
        try:
            shape, dtype, start, offset = _read_header(data, offset)
        except (ValueError, OverflowError, struct.error) as error:
            cause = error if isinstance(error, ValueError) else "the file ends within its header"
            raise PirkitError(f"{label}: {cause}") from None
        if name in state:
            wanted = state[name].meta
            is_rounded = dtype == np.float32 and is_half(wanted.dtype)
            if not wanted.admits(shape, wanted.dtype if is_rounded else dtype):
                found = f"{show_shape(shape)} {dtype}"
                raise PirkitError(f"{path}: parameter {name!r} is {found} here, but {wanted} in the program")
        if isinstance(data, bytes):
            tensors[name] = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
        else:
            tensors[name] = RawBytes(path.absolute(), label, start, shape, dtype.name).stored()
    if offset != len(data):
        raise PirkitError(f"{path}: it holds more than the program's {len(tensors)} parameters")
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
