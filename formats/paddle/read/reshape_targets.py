"""Make constant the reshape targets that a model computes from `x.shape`, so that they can be fused and split.

Paddle also declares sizes dynamic that are not, such as the heads of `?x16x32` reshaped to `[0, 16, -1, 8]`. Those
become static, in every later type too.
"""

from typing import cast

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, SSAValue

from ....analysis.dead_code import erase_dead_chains
from ....analysis.shapes.symbolic import SymbolicShapes
from ....dialects.define.definition import AT_RUN_TIME, pd
from ....dialects.errors import ShapeError
from ....dialects.ir.builder import Builder
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.program import ops_in
from ....dialects.ir.xdsl_internals import set_type
from ....dialects.types import DYNAMIC, meta, meta_of, meta_of_type

AS_SAVED = "target_as_saved"
"""Marks a target with several unknown sizes that the file itself spells with a 0. It is written back so."""


def _constant_target(op: DefinedOp, shapes: SymbolicShapes) -> list[int] | None:
    """0 for a size that x has in the same place, and -1 for one other."""
    sizes = shapes.attribute(op, "shape")
    if sizes is None:
        return None
    own = shapes.of(op.operands[0])
    target: list[int] = []
    for dim, size in enumerate(sizes):
        if not size.unknowns:
            target.append(size.number)
        else:
            target.append(0 if own[dim : dim + 1] == (size,) else -1)
    return target if target.count(-1) < 2 else None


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


def _declare_static_sizes(value: SSAValue, shapes: SymbolicShapes) -> None:
    """Control flow declares the types that it hands on, so what it reads stays as it is, as does what would not fit."""
    declared = meta_of_type(value.type)
    if declared is None or declared.is_static:
        return
    known = meta([size.declared for size in shapes.of(value)], declared.dtype)
    readers = [use.operation for use in value.uses]
    if known is declared or not all(isinstance(reader, DefinedOp) for reader in readers):
        return
    set_type(value, known.type)
    try:
        for reader in readers:
            cast(DefinedOp, reader).check()
    except ShapeError:
        set_type(value, declared.type)


def has_several_unknown_sizes(op: DefinedOp) -> bool:
    return meta_of(op.results[0]).shape.count(DYNAMIC) > 1


def _is_open_reshape(op: DefinedOp) -> bool:
    return is_op(op, pd.reshape) and (op["shape"] is AT_RUN_TIME or not meta_of(op.results[0]).is_static)


def fold_reshape_targets(block: Block) -> None:
    ops = [op for op in ops_in(block) if isinstance(op, DefinedOp)]
    if not any(map(_is_open_reshape, ops)):
        return
    shapes = SymbolicShapes()
    replaced: list[DefinedOp] = []
    for op in ops:
        is_fed = op.DEFINITION is pd.reshape and op["shape"] is AT_RUN_TIME
        target = _constant_target(op, shapes) if is_fed else None
        made = op if target is None else _with_target(op, target)
        if made is not op:
            replaced.append(op)
        shapes.follow(made)
        for result in made.results:
            _declare_static_sizes(result, shapes)
        if op.DEFINITION is pd.reshape and not is_fed and 0 in op["shape"] and has_several_unknown_sizes(op):
            op.attributes[AS_SAVED] = UnitAttr()
    erase_dead_chains(replaced)
