"""Seeded inputs and state that a program's ops accept, of a size that neither vanishes nor overflows with depth."""

import zlib
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ..dialects.define.definition import pd
from ..dialects.interface import Variable
from ..dialects.ir.operation import DefinedOp
from ..dialects.types import DYNAMIC, is_float, meta_of, product

DYNAMIC_SIZES = ((6, 6), (2, 64), (1, 224))
"""For a dynamic first dimension, and for the others. An image model may refuse small ones."""
LEARNING_RATE = 0.01
_SEE_THROUGH = {"reshape", "unsqueeze", "squeeze", "flatten", "cast", "assign", "slice", "transpose", "shard_tensor"}
_MOST_READERS = 64
_FRACTIONS = ("_pow", "moment2", "var", "label")
"""Words in the names of operands that must lie between 0 and 1, or at least be positive."""


class Reader(NamedTuple):
    op: DefinedOp
    operand: str


def readers_of(value: SSAValue) -> list[Reader]:
    """The ops that read a value, and as which operand, looking through changes of shape."""
    found: list[Reader] = []
    waiting = [value]
    while waiting and len(found) < _MOST_READERS:
        for use in waiting.pop().uses:
            op = use.operation
            if not isinstance(op, DefinedOp):
                continue
            if op.DEFINITION.short_name in _SEE_THROUGH:
                waiting.append(op.results[0])
            elif use.index < op.call.operand_count:
                names = [spec.name for spec, size in zip(op.DEFINITION.operands, op.call.sizes) for _ in range(size)]
                found.append(Reader(op, names[use.index]))
    return found


def _index_limit(readers: list[Reader]) -> int:
    limits: list[int] = []
    for op, operand in readers:
        if op.DEFINITION is pd.embedding and operand == "x":
            limits.append(meta_of(op["weight"]).shape[0])
        elif op.DEFINITION is pd.cross_entropy_with_softmax and operand == "label":
            limits.append(meta_of(op["input"]).shape[op["axis"]])
    return min((limit for limit in limits if limit > 0), default=2)


def _fan_in(shape: list[int]) -> int:
    is_filter = len(shape) > 3
    return max(product(shape[1:]) if is_filter else shape[-2], 1)


def is_learning_rate(variable: Variable) -> bool:
    return any(reader.operand == "learning_rate" for reader in readers_of(variable.value))


def is_fraction(variable: Variable) -> bool:
    return any(word in reader.operand for reader in readers_of(variable.value) for word in _FRACTIONS)


def sampled_shape(variable: Variable, sizes: tuple[int, int] = DYNAMIC_SIZES[0]) -> list[int]:
    return [sizes[axis > 0] if size == DYNAMIC else size for axis, size in enumerate(variable.meta.shape)]


def sample(variable: Variable, is_state: bool, seed: int, sizes: tuple[int, int] = DYNAMIC_SIZES[0]) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(variable.name.encode())])
    shape, dtype = sampled_shape(variable, sizes), variable.meta.dtype
    if not is_float(dtype):
        # A lone integer is more often a count or a size than an index.
        limit = _index_limit(readers_of(variable.value))
        values = rng.integers(limit, size=shape) if product(shape) > 1 else np.ones(shape)
    elif is_learning_rate(variable):
        values = np.full(shape, LEARNING_RATE)
    elif is_fraction(variable):
        values = rng.uniform(0.2, 0.9, shape)
    elif not is_state:
        values = rng.standard_normal(shape, np.float32)
    elif len(shape) < 2:
        values = rng.uniform(0.3, 1.0, shape)
    else:
        values = rng.standard_normal(shape, np.float32) / _fan_in(shape) ** 0.5
    return np.asarray(values).astype(dtype)
