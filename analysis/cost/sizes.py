"""The size of a tensor. A figure that is reported counts a dynamic size as 1, and so is a lower bound.

A choice between alternatives cannot, or a batch of activations would weigh no more than a bias. It assumes a size.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

from xdsl.ir import SSAValue

from ...dialects.caching import CACHE_SIZE
from ...dialects.types import DYNAMIC, Meta, meta_of_type

ASSUMED_SIZE = 64


def elements(shape: Iterable[int], dynamic_size: int = 1) -> int:
    return math.prod([dynamic_size if size == DYNAMIC else size for size in shape])


@lru_cache(maxsize=CACHE_SIZE)
def bytes_of(tensor: Meta | None, dynamic_size: int = 1) -> int:
    return elements(tensor.shape, dynamic_size) * tensor.dtype.itemsize if tensor else 0


def assumed_bytes(value: SSAValue) -> int:
    return bytes_of(meta_of_type(value.type), ASSUMED_SIZE)
