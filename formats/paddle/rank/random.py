"""Random ops on Paddle's generators, which know neither of other ranks nor of a piece's place in the whole tensor.

Dropout takes a seed, so replicas get the same one, and pieces each their own. Any other random op must be
replicated, and all ranks then take the first one's numbers.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ....dialects.define.definition import dist, pd
from ....dialects.dist.attributes import ShardedAttr
from ....dialects.dist.program import SHARDED
from ....dialects.ir.builder import Symbol
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.program import ops_in
from .collectives import integer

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


def varying_axes(block: Block) -> dict[SSAValue, frozenset[str]]:
    """For each value, the mesh axes along which ranks may hold different ones."""
    found: dict[SSAValue, frozenset[str]] = {}

    def widen(values: Sequence[SSAValue], axes: frozenset[str]) -> bool:
        news = {value: axes | found.get(value, axes) for value in values if not axes <= found.get(value, frozenset())}
        found.update(news)
        return bool(news)

    def follow(op: Operation) -> bool:
        ends = [inner.last_op for region in op.regions for inner in region.blocks if inner.last_op]
        axes = frozenset().union(*(found.get(value, ()) for reader in (op, *ends) for value in reader.operands))
        if isinstance(sharded := op.attributes.get(SHARDED), ShardedAttr):
            axes |= set(sharded.data.placement.axes)
        elif isinstance(op, DefinedOp) and "over" in op.call.attributes:
            is_agreed = is_op(op, dist.all_reduce, dist.all_reduce_start, dist.all_gather, dist.broadcast)
            axes = axes - set(op["over"].names) if is_agreed else axes | set(op["over"].names)
        return widen([*op.results, *(arg for end in ends if end.parent for arg in end.parent.args)], axes)

    while sum(map(follow, ops_in(block))):
        pass
    return found


def fresh_entropy() -> Symbol:
    return pd.cast(pd.uniform(shape=[1], dtype="float64", min=0, max=_SEEDS), dtype="int64")


def _weight(*words: Any) -> int:
    return zlib.crc32(repr(words).encode()) % _SEEDS | 1


def dropout_seed(op: DefinedOp, given: SSAValue | None, offset: Sequence[Any], entropy: Symbol | None) -> Symbol:
    """Pieces that start at one place get one seed, and all others another. It is odd, because 0 means none."""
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
