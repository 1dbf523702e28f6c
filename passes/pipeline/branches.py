"""A loss that branches on a figure of the whole batch, as in `if count == 0`, becomes a choice between numbers.

No micro-batch knows which branch is taken. But both branches do the same to the activations, and differ in scalars
only. So the `if` and its gradient are inlined, and `where(c, f(a), f(b))` is written as `f(where(c, a, b))`.
"""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, OpResult, SSAValue

from ...analysis.dataflow import forward_slice
from ...analysis.dead_code import is_pure, is_unused
from ...dialects.define.definition import pd
from ...dialects.interface import is_state
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.control_flow import IfOp, yielded
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_of_block
from ...dialects.types import meta_of, meta_of_type
from .dataflow import gradient_operands, is_one_number, is_source, is_zeros


class _CannotInline(Exception):
    pass


def flatten_scalar_branches(block: Block) -> None:
    """Each `if` that makes only numbers from the batch, with the later ones on its condition, such as its gradient."""
    branches = [op for op in ops_of_block(block) if isinstance(op, IfOp)]
    if not branches:
        return
    on_inputs = forward_slice(block, [op for op in block.ops if is_source(op) and not is_state(op)])
    groups: dict[SSAValue, list[IfOp]] = {}
    for op in branches:
        if op in on_inputs:
            groups.setdefault(op.condition, []).append(op)
    for group in groups.values():
        if all(is_one_number(result) for result in group[0].results if meta_of_type(result.type) and result.first_use):
            _flatten(block, group)


def _flatten(block: Block, group: Sequence[IfOp]) -> None:
    """All of the ops, or none."""
    builder = Builder()
    inliner = _Inliner(group[0].condition, builder)
    chosen: dict[SSAValue, SSAValue] = {}
    try:
        with builder:
            for op in group:
                builder.at = op
                builder.imitate(op)
                chosen |= inliner.inline(op, group)
    except _CannotInline:
        builder.discard()
        return
    for result, value in chosen.items():
        result.replace_all_uses_with(value)
    for op in reversed(group):
        block.erase_op(op)
    for op in list(block.ops):
        if _is_host_op(op, "create_array") and is_unused(op):
            block.erase_op(op)


def _is_host_op(op: object, name: str) -> bool:
    return isinstance(op, OpaqueOp) and op.paddle_name == f"pd_op.{name}"


class _Side:
    """The values of one branch. Paddle saves those that the gradient needs in lists, which are followed here."""

    def __init__(self) -> None:
        self.values: dict[SSAValue, SSAValue] = {}
        self.lists: dict[SSAValue, tuple[SSAValue, ...]] = {}

    def value(self, value: SSAValue) -> SSAValue:
        return self.values.get(value, value)

    def items(self, value: SSAValue) -> tuple[SSAValue, ...]:
        if value not in self.lists and not _is_host_op(value.owner, "create_array"):
            raise _CannotInline
        return self.lists.get(value, ())

    def follow(self, op: Operation) -> None:
        """A push or a pop. An op that works in place gives its operands again, after its results."""
        if _is_host_op(op, "array_write_") and _is_length_of(op.operands[2], op.operands[0]):
            written, same, item, _ = op.results
            self.values[item] = self.value(op.operands[1])
            self.lists[written] = self.lists[same] = (*self.items(op.operands[0]), self.values[item])
        elif _is_host_op(op, "array_pop") and len(self.items(op.operands[0])) == 1:
            rest, item, same = op.results
            (self.values[item],) = self.items(op.operands[0])
            self.lists[rest] = self.lists[same] = ()
        elif not _is_host_op(op, "array_length") or not _only_indexes(op.results[0]):
            raise _CannotInline


def _is_length_of(index: SSAValue, items: SSAValue) -> bool:
    return isinstance(index, OpResult) and _is_host_op(index.op, "array_length") and index.op.operands[0] is items


def _only_indexes(length: SSAValue) -> bool:
    return all(_is_host_op(use.operation, "array_write_") and use.index == 2 for use in length.uses)


class _Inliner:
    def __init__(self, condition: SSAValue, builder: Builder) -> None:
        self._condition = Symbol(condition)
        self._builder = builder
        self._sides = (_Side(), _Side())
        self._made: dict[tuple[object, ...], Operation] = {}
        """What both branches compute is computed once."""

    def inline(self, op: IfOp, group: Sequence[IfOp]) -> dict[SSAValue, SSAValue]:
        """Gives what stands for each tensor that the op makes."""
        for side, region in zip(self._sides, op.regions):
            for inner in list(region.block.ops)[:-1]:
                self._inline_op(inner, side)
            for result, value in zip(op.results, yielded(region)):
                if meta_of_type(result.type):
                    side.values[result] = side.value(value)
                else:
                    side.lists[result] = side.items(value)
        chosen: dict[SSAValue, SSAValue] = {}
        for result in op.results:
            is_read_outside = any(use.operation.parent_op() not in group for use in result.uses)
            if is_read_outside and not meta_of_type(result.type):
                raise _CannotInline
            if is_read_outside:
                chosen[result] = self._choose(*(side.values[result] for side in self._sides))
        return chosen

    def _inline_op(self, op: Operation, side: _Side) -> None:
        if not isinstance(op, DefinedOp) or not is_pure(op):
            side.follow(op)
        elif op.DEFINITION is pd.assign:
            side.values[op.results[0]] = side.value(op.operands[0])
        else:
            made = self._copy(op, [side.value(value) for value in op.operands])
            side.values.update(zip(op.results, made.results))

    def _copy(self, op: DefinedOp, operands: Sequence[SSAValue]) -> Operation:
        key = (op.call, *op.result_types, *operands)
        if key not in self._made:
            attributes = self._builder.attributes | op.attributes
            self._made[key] = op.from_call(op.call, operands, op.result_types, op.result_sizes, attributes, op.location)
            self._builder.insert(self._made[key])
        return self._made[key]

    def _inlined_maker(self, value: SSAValue) -> DefinedOp | None:
        op = value.owner
        return op if isinstance(op, DefinedOp) and op in self._made.values() else None

    def _choose(self, then: SSAValue, otherwise: SSAValue) -> SSAValue:
        if then is otherwise:
            return then
        if then.type != otherwise.type:
            raise _CannotInline
        if is_one_number(then):
            condition = pd.reshape(self._condition, shape=meta_of(then).shape)
            return pd.where(condition, then, otherwise).value
        chosen = self._choose_among_operands(then, otherwise)
        return chosen or pd.where(pd.reshape(self._condition, shape=[]), then, otherwise).value

    def _choose_among_operands(self, then: SSAValue, otherwise: SSAValue) -> SSAValue | None:
        first, second = self._inlined_maker(then), self._inlined_maker(otherwise)
        if first and is_zeros(otherwise):
            return self._choose_gradient(then, is_then=True)
        if second and is_zeros(then):
            return self._choose_gradient(otherwise, is_then=False)
        if not (first and second and first.call is second.call):
            return None
        index = first.results.index(then)
        if second.results[index] is not otherwise:
            return None
        operands = list(first.operands)
        for position, other in enumerate(second.operands):
            if position not in first.call.shape_only or not meta_of(other).is_static:
                operands[position] = self._choose(operands[position], other)
        return self._copy(first, operands).results[index]

    def _choose_gradient(self, value: SSAValue, is_then: bool) -> SSAValue | None:
        """Against a branch without a gradient: a grad op gives zeros when it is given zeros."""
        op = value.owner
        assert isinstance(op, DefinedOp)
        positions = [0] if is_op(op, pd.cast) else gradient_operands(op)
        operands = list(op.operands)
        for position in positions:
            pair = (operands[position], pd.full_like(operands[position], value=0).value)
            operands[position] = self._choose(*(pair if is_then else reversed(pair)))
        return self._copy(op, operands).results[op.results.index(value)] if positions else None
