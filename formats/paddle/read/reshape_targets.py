"""Make constant the reshape targets that a model computes from `x.shape`, so that they can be fused and split."""

from collections.abc import Hashable
from typing import cast

from xdsl.ir import Block, SSAValue

from ....analysis.dead_code import erase_dead_chains
from ....dialects.define.definition import AT_RUN_TIME, pd
from ....dialects.errors import ShapeError
from ....dialects.ir.builder import Builder
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.program import ops_in
from ....dialects.types import DYNAMIC, meta_of, meta_of_type, product

Size = int | Hashable
"""A number, or the (value, dimension) at which a dynamic size first appears."""


class _Sizes:
    def __init__(self) -> None:
        self.origins: dict[tuple[SSAValue, int], Size] = {}
        self.contents: dict[SSAValue, list[Size]] = {}
        """Of the small integer tensors that are made from shapes and constants."""

    def of(self, value: SSAValue) -> list[Size]:
        sizes = enumerate(meta_of(value).shape)
        return [self.origins.get((value, dim), (value, dim)) if size == DYNAMIC else size for dim, size in sizes]

    def follow(self, op: DefinedOp) -> None:
        """A result's size is an operand's if all the dimensions of their factor have that one size."""
        if (found := self.content(op)) is not None:
            self.contents[op.results[0]] = found
        relation = op.call.relation
        if relation is None or all(tensor.is_static for tensor in relation.operand_metas):
            return
        seen: dict[int, set[Size]] = {}
        for value, factors in zip(op.operands, relation.operands):
            for factor, size in zip(factors, self.of(value)):
                seen.setdefault(factor, set()).add(size)
        for result, factors in zip(op.results, relation.results):
            for dim, factor in enumerate(factors or ()):
                if len(seen.get(factor, ())) == 1 and not relation.factors[factor].divides:
                    (self.origins[result, dim],) = seen[factor]

    def content(self, op: DefinedOp) -> list[Size] | None:
        tensor = meta_of_type(op.results[0].type) if op.results else None
        if tensor is None or tensor.dtype.name not in ("int32", "int64") or tensor.ndim > 1:
            return None
        if is_op(op, pd.shape, pd.shape64):
            return self.of(op.operands[0])
        if is_op(op, pd.full) and product(tensor.shape) == 1 and abs(op["value"]) < 2**31:
            return [int(op["value"])]
        if not op.operands or not all(value in self.contents for value in op.operands):
            return None
        joined = [size for value in op.operands for size in self.contents[value]]
        if is_op(op, pd.slice) and len(op.operands) == 1 and len(op["starts"]) == 1:
            part = joined[op["starts"][0] : op["ends"][0] or None]
            return part if len(part) == product(tensor.shape) else None
        keeps_order = is_op(op, pd.stack, pd.concat, pd.cast, pd.assign) and op.call.operand_count == len(op.operands)
        return joined if keeps_order else None

    def target(self, op: DefinedOp) -> list[int] | None:
        """0 for a size that x has in the same place, and -1 for one other."""
        given, own = op.operands[1:], self.of(op.operands[0])
        if not all(value in self.contents for value in given):
            return None
        sizes = enumerate(size for value in given for size in self.contents[value])
        found = [size if isinstance(size, int) else 0 if own[dim : dim + 1] == [size] else -1 for dim, size in sizes]
        return found if found.count(-1) < 2 else None


def _with_target(op: DefinedOp, target: list[int]) -> DefinedOp:
    """The op that takes over, or the same one if the target does not fit the declared type."""
    builder = Builder(op)
    builder.attributes = dict(op.attributes)
    try:
        builder.apply(pd.reshape, [op.operands[0]], {"shape": target}, op.result_types)
        made = cast(DefinedOp, builder.ops[0])
        made.check()
    except ShapeError:
        builder.discard()
        return op
    op.results[0].replace_all_uses_with(made.results[0])
    return made


def fold_reshape_targets(block: Block) -> None:
    ops = [op for op in ops_in(block) if isinstance(op, DefinedOp)]
    if not any(op.DEFINITION is pd.reshape and op["shape"] is AT_RUN_TIME for op in ops):
        return
    sizes, spent = _Sizes(), list[SSAValue]()
    for op in ops:
        if op.DEFINITION is pd.reshape and op["shape"] is AT_RUN_TIME and (target := sizes.target(op)) is not None:
            made = _with_target(op, target)
            spent += op.results[: made is not op]
            op = made
        sizes.follow(op)
    erase_dead_chains(value.owner for value in spent)
