"""Spell out the sizes that a reshape copies. Once its operand is empty, Paddle takes a 0 in the target for a size."""

import math
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ....analysis.shapes.symbolic import Size, SymbolicShapes
from ....dialects.define.definition import AT_RUN_TIME, pd
from ....dialects.ir.builder import Builder, Symbol
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.program import ops_in
from ....dialects.pd_op.common.bodies import element_of
from ....dialects.types import DYNAMIC, meta_of
from ..read.reshape_targets import AS_SAVED, has_several_unknown_sizes


def _plain_target(op: DefinedOp) -> list[int]:
    """With every size that is known."""
    sizes = meta_of(op.results[0]).shape
    return [asked if size == DYNAMIC else size for asked, size in zip(op["shape"], sizes)]


def is_ambiguous(op: Operation) -> bool:
    """Whether Paddle would give another shape than we do, for some operand."""
    if not isinstance(op, DefinedOp) or op.DEFINITION is not pd.reshape or op["shape"] is AT_RUN_TIME:
        return False
    if op["allow_zero"]:
        return True
    may_be_empty = min(meta_of(op.operands[0]).shape, default=1) <= 0
    if not may_be_empty or 0 not in op["shape"] or AS_SAVED in op.attributes:
        return False
    return has_several_unknown_sizes(op) or _plain_target(op) != list(op["shape"])


class _SizeReader:
    """Builds the ops that give sizes at run time. Equal sizes are read once in a block."""

    def __init__(self, shapes: SymbolicShapes) -> None:
        self.shapes = shapes
        self.vectors: dict[tuple[Block | None, SSAValue], Symbol] = {}
        self.found: dict[tuple[Block | None, Size], Symbol] = {}

    def target(self, op: DefinedOp) -> list[Any]:
        asked, ndim = op["shape"], meta_of(op.operands[0]).ndim
        target: list[Any] = _plain_target(op)
        for dim, size in enumerate(meta_of(op.results[0]).shape):
            if size == DYNAMIC and asked[dim] == 0:
                target[dim] = self._size(op, dim)
            elif size == DYNAMIC:
                rest = [own for own in range(ndim) if asked[own : own + 1] != (0,)]
                target[dim] = self._quotient(op, rest, math.prod(number for number in asked if number > 0))
        return target

    def _size(self, op: DefinedOp, dim: int) -> Symbol:
        block, x = op.parent, op.operands[0]
        size = self.shapes.of(x)[dim]
        if (block, size) not in self.found:
            if (block, x) not in self.vectors:
                self.vectors[block, x] = pd.shape64(x)
            self.found[block, size] = element_of(self.vectors[block, x], dim)
        return self.found[block, size]

    def _quotient(self, op: DefinedOp, dims: list[int], divisor: int) -> Any:
        shape = meta_of(op.operands[0]).shape
        known = math.prod(shape[dim] for dim in dims if shape[dim] != DYNAMIC)
        unknown = [self._size(op, dim) for dim in dims if shape[dim] == DYNAMIC]
        if not unknown:
            return known // divisor
        total, shared = math.prod(unknown[1:], start=unknown[0]), math.gcd(known, divisor)
        if known != shared:
            total = total * (known // shared)
        if divisor != shared:
            total = pd.floor_divide(total, pd.full(shape=(), value=divisor // shared, dtype="int64"))
        return total


def spell_out_reshapes(block: Block) -> None:
    shapes = SymbolicShapes()
    reader = _SizeReader(shapes)
    replacements: dict[DefinedOp, SSAValue] = {}
    for op in [op for op in ops_in(block) if isinstance(op, DefinedOp)]:
        shapes.follow(op)
        if is_ambiguous(op):
            with Builder(op) as builder:
                is_computed = has_several_unknown_sizes(op) and not op["allow_zero"]
                target = reader.target(op) if is_computed else _plain_target(op)
                builder.attributes = dict(op.attributes)
                (made,) = builder.apply(pd.reshape, [op.operands[0]], {"shape": target}, op.result_types)
            replacements[op] = made.value
    for op, value in replacements.items():
        op.results[0].replace_all_uses_with(value)
        op.detach()
        op.erase()
