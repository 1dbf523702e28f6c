"""Ops that run only on some steps, inside a marked `if`. A pipeline opens it, and closes it again on each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from ...analysis.dataflow import backward_slice, producers
from ...analysis.training_step import UPDATING
from ...dialects.define.definition import pd
from ...dialects.dist.submeshes import EVERYWHERE, SubMesh, SubMeshAttr
from ...dialects.interface import interface
from ...dialects.ir.builder import ON, Builder
from ...dialects.ir.control_flow import IfOp, YieldOp, yielded
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import ops_of_block
from ...dialects.types import meta_of
from ...spmd.propagation.sub_meshes import SubMeshes, assign_sub_meshes
from ..outlining import enclose


def guarded(ops: Sequence[Operation], condition: SSAValue, otherwise: Mapping[SSAValue, SSAValue]) -> IfOp:
    """Move ops into a new `if`. On other steps a result is `otherwise`'s, or zeros."""
    for op in ops:
        op.detach()
    then, skipped = Block(ops), Block()
    regions, marks = [Region(then), Region(skipped)], {UPDATING: UnitAttr()}
    made = enclose(
        then, lambda types: IfOp.create(operands=[condition], result_types=types, regions=regions, attributes=marks)
    )
    leaving = yielded(made.then_region)
    with Builder(skipped):
        skipped.add_op(YieldOp.create(operands=[otherwise.get(value) or _zeros(value) for value in leaving]))
    return made


def guard_updates(function: func.FuncOp, ops: Sequence[Operation], condition: SSAValue) -> None:
    """Move ops to the function's end, under the condition. On other steps, the state that they make stays as it is.

    Each sub-mesh has an `if` of its own, so that no state leaves it.
    """
    variables = interface(function)
    moved = set(ops)
    writes = [write for write in variables.writes.values() if write.value.owner in moved]
    unchanged = {write.value: variables.state[write.name].value for write in writes if write.name in variables.state}
    builder = Builder(function.body.block.last_op)
    for op in [*ops, *(write.op for write in writes)]:
        op.detach()
        builder.insert(op)
    for sub_mesh, group in _by_sub_mesh(ops, assign_sub_meshes(function)):
        guard = guarded(group, condition, unchanged)
        if sub_mesh != EVERYWHERE:
            guard.attributes[ON] = SubMeshAttr(sub_mesh)
        builder.insert(guard)
    for write in writes:
        write.op.detach()
        builder.insert(write.op)


def _by_sub_mesh(ops: Sequence[Operation], sub_meshes: SubMeshes) -> list[tuple[SubMesh, list[Operation]]]:
    """Groups that can run in this order. Each change of sub-mesh along a chain, as for a global norm, starts one."""
    rounds: dict[Operation, int] = {}
    groups: dict[tuple[int, SubMesh], list[Operation]] = {}
    for op in ops:
        here = sub_meshes.get(op, EVERYWHERE)
        earlier = [producer for producer in producers(op) if producer in rounds]
        rounds[op] = max((rounds[other] + (sub_meshes.get(other, EVERYWHERE) != here) for other in earlier), default=0)
        groups.setdefault((rounds[op], here), []).append(op)
    return [(key[1], groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def _zeros(value: SSAValue) -> SSAValue:
    """Only other guarded ops read it, so a dynamic size may as well be 1. Paddle loses an empty result."""
    tensor = meta_of(value)
    return pd.full(shape=[abs(size) for size in tensor.shape], value=0, dtype=tensor.dtype).value


@dataclass
class Guard:
    """An opened `if`: its ops, the ops of its condition, and what its results were on other steps."""

    ops: set[Operation]
    condition: list[Operation]
    otherwise: dict[SSAValue, SSAValue]

    def close(self, block: Block) -> None:
        """Guard the block's share of the ops again, on its own copy of the condition."""
        own: dict[Operation, None] = {}
        for op in block.ops:
            # A stage's copy of an op that reads only a shape is not among the ops, but must follow its operand.
            if op in self.ops or any(value.owner in own for value in op.operands):
                own[op] = None
        if own:
            copies: dict[SSAValue, SSAValue] = {}
            block.add_ops([op.clone(copies) for op in self.condition])
            block.add_op(guarded(list(own), copies[self.condition[-1].results[0]], self.otherwise))

    def discard(self) -> None:
        for op in reversed(self.condition):
            op.erase()


def open_guard(block: Block) -> Guard | None:
    op = next((op for op in ops_of_block(block) if UPDATING in op.attributes and isinstance(op, IfOp)), None)
    if op is None or op.else_region.block.first_op is not op.else_region.block.last_op:
        return None
    maker = op.condition.owner
    assert isinstance(maker, Operation)
    behind = {other for other in backward_slice([maker]) if not is_op(other, pd.data, pd.parameter)}
    copies: dict[SSAValue, SSAValue] = {}
    condition = [inner.clone(copies) for inner in block.ops if inner in behind]
    inner_ops, results = list(op.then_region.block.ops)[:-1], yielded(op.then_region)
    guard = Guard(set(inner_ops), condition, dict(zip(results, yielded(op.else_region))))
    for inner in inner_ops:
        inner.detach()
        block.insert_op_before(inner, op)
    for result, value in zip(op.results, results):
        result.replace_all_uses_with(value)
    block.erase_op(op)
    return guard
