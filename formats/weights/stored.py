"""Tensors that stay in their file until a part of them is asked for, so that a rank reads only its shard."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...dialects.errors import PirkitError
from ...dialects.types import to_dtype
from ..limits import memory_bytes, show_bytes

Tensors = dict[str, np.ndarray]
Region = tuple[slice, ...]
"""A start and a stop for each dimension."""
Key = tuple[str, ...]
"""Where a tensor is in a file: under one name, or several if the file nests them."""


def region_of(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """It can be sent to another process. `np.asarray` reads all of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    reader: Callable[[Region], np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(read_region(self, region_of(self.shape)), dtype)


Whole = np.ndarray | StoredTensor


def read_region(whole: Whole, region: Region) -> np.ndarray:
    if not isinstance(whole, StoredTensor):
        return whole[(*region, ...)]
    return np.empty(shape_of(region), whole.dtype) if 0 in shape_of(region) else whole.reader(region)


def _apply(function: Callable[..., np.ndarray], operands: tuple[Whole, ...], region: Region) -> np.ndarray:
    return function(*(read_region(operand, region) for operand in operands))


def elementwise(function: Callable[..., np.ndarray], dtype: np.dtype, *operands: Whole) -> Whole:
    """Apply a function now, or, if an operand is still in its file, to each part as it is read."""
    if not any(isinstance(operand, StoredTensor) for operand in operands):
        return function(*operands)
    return StoredTensor(operands[0].shape, dtype, partial(_apply, function, operands))


def read_all(tensors: Mapping[str, Whole], source: object) -> Tensors:
    stored = {id(x): x for x in tensors.values() if isinstance(x, StoredTensor)}
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in stored.values())
    if size > memory_bytes():
        raise PirkitError(f"{source}: it is too large for this machine: its arrays take {show_bytes(size)}")
    arrays = {key: np.asarray(x) for key, x in stored.items()}
    return {name: arrays[id(x)] if isinstance(x, StoredTensor) else x for name, x in tensors.items()}


@dataclass(frozen=True)
class RawBytes:
    """Reads a tensor whose elements lie in a file as they do in memory."""

    path: Path
    label: str
    """How errors name it."""
    offset: int
    shape: tuple[int, ...]
    dtype: str
    """By name, because a pickled bfloat16 does not import its package."""
    checksums: tuple[int, int] | None = None
    """The CRC-32 before its bytes, and after them. Only a reader of the whole can check it."""

    def stored(self) -> StoredTensor:
        return StoredTensor(self.shape, to_dtype(self.dtype), self)

    def __call__(self, region: Region) -> np.ndarray:
        dtype = to_dtype(self.dtype)
        try:
            if shape_of(region) != self.shape:
                return np.array(np.memmap(self.path, dtype, "r", self.offset, self.shape)[region], subok=False)
            flat = np.fromfile(self.path, np.uint8, math.prod(self.shape) * dtype.itemsize, offset=self.offset)
            if self.checksums and zlib.crc32(flat.data, self.checksums[0]) != self.checksums[1]:
                raise ValueError("its checksum is wrong, so the file is damaged")
            return flat.view(dtype).reshape(self.shape)
        except (OSError, ValueError) as error:
            raise PirkitError(f"{self.label}: {getattr(error, 'strerror', error)}") from None


@dataclass
class Contents:
    """What one file holds."""

    tensors: dict[Key, Whole] = field(default_factory=dict)
    paddle_names: dict[Key, str] = field(default_factory=dict)
    """Paddle's own name for a tensor, such as `linear_0.w_0`, where the file records one."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What is not a tensor, such as the epoch."""
    find_paddle_names: Callable[[], dict[Key, str]] | None = None
    """For a file in which they are costly to find."""

    @staticmethod
    def of(tensors: Mapping[str, Whole]) -> "Contents":
        return Contents({(name,): tensor for name, tensor in tensors.items()})
