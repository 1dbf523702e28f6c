"""Bytes as MPI takes them. Its counts are 32-bit before MPI 4, which Open MPI 5 does not yet have."""

from functools import lru_cache
from typing import Any

import numpy as np

MOST_BYTES = 1 << 30
"""The largest count that MPI is given."""


def raw(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


@lru_cache(maxsize=256)
def _run_of_bytes(size: int) -> Any:
    from mpi4py import MPI

    blocks, rest = divmod(size, MOST_BYTES)
    block = MPI.BYTE.Create_contiguous(MOST_BYTES)
    whole = MPI.Datatype.Create_struct([blocks, rest], [0, blocks * MOST_BYTES], [block, MPI.BYTE]).Commit()
    block.Free()
    return whole


def message(x: np.ndarray) -> Any:
    """For a send or a receive of any size. A large tensor is one element of a type that is as large."""
    data = raw(x)
    return data if data.size <= MOST_BYTES else [data, 1, _run_of_bytes(data.size)]


def slices(x: np.ndarray) -> list[np.ndarray]:
    """For a collective, whose algorithms may not take such a type."""
    data = raw(x)
    return [data[start : start + MOST_BYTES] for start in range(0, data.size, MOST_BYTES)]
