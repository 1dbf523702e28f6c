"""Seeded inputs and state that a program's ops accept, of a size that neither vanishes nor overflows with depth."""

import zlib
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ..dialects.define.definition import pd
from ..dialects.interface import Variable
from ..dialects.ir.operation import DefinedOp
from ..dialects.types import DYNAMIC, is_float, meta_of, product

DYNAMIC_SIZE = 6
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


def sampled_shape(variable: Variable) -> list[int]:
    return [DYNAMIC_SIZE if size == DYNAMIC else size for size in variable.meta.shape]


def sample(variable: Variable, is_state: bool, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(variable.name.encode())])
    shape, dtype = sampled_shape(variable), variable.meta.dtype
    readers = readers_of(variable.value)
    operands = " ".join(reader.operand for reader in readers)
    if not is_float(dtype):
        # A lone integer is more often a count or a size than an index.
        values = rng.integers(_index_limit(readers), size=shape) if product(shape) > 1 else np.ones(shape)
    elif "learning_rate" in operands:
        values = np.full(shape, 0.01)
    elif any(word in operands for word in _FRACTIONS):
        values = rng.uniform(0.2, 0.9, shape)
    elif not is_state:
        values = rng.standard_normal(shape, np.float32)
    elif len(shape) < 2:
        values = rng.uniform(0.3, 1.0, shape)
    else:
        values = rng.standard_normal(shape, np.float32) / _fan_in(shape) ** 0.5
    return np.asarray(values).astype(dtype)
