"""NumPy's `.npz`: inputs, results and our own checkpoints."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...dialects.errors import PirkitError
from ...dialects.types import show_shape, to_dtype
from ..limits import memory_bytes, show_bytes
from .stored import RawBytes, Whole

_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip file. It ends with the lengths of two more fields."""
_RAW_DTYPES = {np.dtype(name): name for name in ("float16", "float32", "float64", "int32", "int64")}
_RAW_DTYPES[np.dtype("V2")] = "bfloat16"  # NumPy's format has no name for it, and stores two raw bytes


def _open_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: BinaryIO, path: Path | None, label: str
) -> Whole:
    with archive.open(member) as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        header_size, size = stream.tell(), math.prod(shape) * dtype.itemsize
        if size > member.file_size or min(shape, default=0) < 0:
            raise ValueError(f"it declares {show_shape(shape)} {dtype}, but holds {member.file_size} bytes")
        stream.seek(0)
        is_raw = member.compress_type == zipfile.ZIP_STORED and dtype in _RAW_DTYPES and not is_fortran
        if path is None or not is_raw or header_size + size != member.file_size:
            array = np.lib.format.read_array(stream, allow_pickle=False)
            return array.view(to_dtype("bfloat16")) if array.dtype == "V2" else array
        checksums = zlib.crc32(stream.read(header_size)), member.CRC
    file.seek(member.header_offset)
    start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return RawBytes(path, label, start + header_size, shape, _RAW_DTYPES[dtype], checksums).stored()


def open_npz(file: BinaryIO, name: str, path: Path | None = None) -> dict[str, Whole]:
    """With the file's `path`, what is not compressed stays there."""
    arrays, cause = dict[str, Whole](), "this is not a whole .npz file"
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            loaded = [member for member in members if path is None or member.compress_type != zipfile.ZIP_STORED]
            if (size := sum(member.file_size for member in loaded)) > memory_bytes():
                cause = "it is too large for this machine"
                raise ValueError(f"its arrays take {show_bytes(size)}")
            for member in members:
                key = member.filename.removesuffix(".npy")
                cause = f"cannot read {key!r} as a plain array"
                arrays[key] = _open_member(archive, member, file, path, f"{name}: cannot read {key!r}")
            if not members and any(member.endswith("data.pkl") for member in archive.namelist()):
                cause = "this is a checkpoint of PyTorch's"
                raise ValueError("save its tensors as .safetensors")
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser each have their own
        raise PirkitError(f"{name}: {cause}: {str(error):.300}") from None
    return arrays


def stream_npz(stream: BinaryIO, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Unlike `np.savez`, this takes any name, and needs one tensor at a time."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, tensor in tensors:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(tensor, order="C"), allow_pickle=False)


def write_npz(tensors: Mapping[str, np.ndarray]) -> bytes:
    stream = io.BytesIO()
    stream_npz(stream, tensors.items())
    return stream.getvalue()
