"""Random ops on Paddle's generators, which know neither of other ranks nor of a shard's place in the whole tensor.

Dropout takes a seed, so replicas get the same one, and shards each their own. Any other random op must be
replicated, and all ranks then take the first one's numbers.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ....dialects.define.definition import pd
from ....dialects.dist.placement import Mesh
from ....dialects.ir.builder import Symbol
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.program import ops_in
from .positions import integer

_SEEDS = 1 << 30


def draws(op: Operation) -> bool:
    """Whether the op is random. Its key names its stream of numbers."""
    attributes = op.call.attributes if isinstance(op, DefinedOp) else {}
    if "key" not in attributes or attributes.get("is_test") or attributes.get("random_u"):
        return False
    rates = [value for name, value in attributes.items() if "dropout" in name and isinstance(value, float)]
    return any(rates) or not rates


def repeated_keys(block: Block) -> set[int]:
    """The streams that several ops draw from, as after recomputation. Paddle would give each op other numbers."""
    drawing = (op for op in ops_in(block) if isinstance(op, DefinedOp) and draws(op) and not op.DEFINITION.forward)
    return {key for key, count in Counter(op["key"] for op in drawing).items() if key and count > 1}


def _keys(op: DefinedOp) -> list[int]:
    return [op[name] for name in op.DEFINITION.random_keys]


def seeding_refusal(block: Block, mesh: Mesh) -> Callable[[DefinedOp], str | None]:
    """A fused op draws from Paddle's generator, so it cannot stay where its dropout needs a seed."""
    drawing = (op for op in ops_in(block) if isinstance(op, DefinedOp) and draws(op) and not op.DEFINITION.forward)
    counts = Counter(key for op in drawing for key in set(_keys(op)) if key)

    def refusal(op: DefinedOp) -> str | None:
        if not draws(op):
            return None
        if mesh.size > 1:
            return "its dropout needs a seed, so that replicas draw the same mask"
        if any(counts[key] > 1 for key in _keys(op)):
            return "its dropout needs a seed, so that recomputation draws the same mask"
        return None

    return refusal


def fresh_entropy() -> Symbol:
    return pd.cast(pd.uniform(shape=[1], dtype="float64", min=0, max=_SEEDS), dtype="int64")


def _weight(*words: Any) -> int:
    return zlib.crc32(repr(words).encode()) % _SEEDS | 1


def dropout_seed(op: DefinedOp, given: SSAValue | None, offset: Sequence[Any], entropy: Symbol | None) -> Symbol:
    """Shards that start at one place get one seed, and all others another. It is odd, because 0 means none."""
    if given is not None:
        seed = pd.reshape(pd.cast(given, dtype="int64"), shape=[1])
    elif entropy is None or op["fix_seed"]:
        seed = pd.full(shape=[1], value=op["seed"], dtype="int64")
    else:
        seed = entropy + _weight("key", op["key"])
    for index, start in enumerate(offset):
        if isinstance(start, SSAValue):
            starts = pd.reshape(pd.cast(start, dtype="int64"), shape=[-1])
            weights = [_weight("offset", index + i) for i in range(starts.shape[0])]
            seed = seed + pd.sum(starts * pd.assign_value(shape=starts.shape, dtype="int64", values=weights))
        elif start:
            seed = seed + start * _weight("offset", index) % _SEEDS
    return pd.cast(pd.remainder(seed, integer(_SEEDS)) * 2 + 1, dtype="int32")
