"""The size of a dynamic batch is read from the inputs, which all micro-batches have before any of them runs."""

from collections.abc import Iterable
from functools import reduce

from xdsl.ir import Block, SSAValue

from ...analysis.shapes.symbolic import Size, SymbolicShapes
from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import MICRO
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_of_kind
from ...dialects.pd_op.common.bodies import count_of
from ...dialects.types import meta_of, meta_of_type
from .dataflow import Dataflow


def accumulate_before_other_axes(block: Block) -> None:
    """Lowering totals a size over all the axes that split it at once. Here `micro` gets a collective of its own."""
    for op in ops_of_kind(block, dist.all_reduce, dist.all_gather):
        group = op["over"]
        others = [axis for axis in group.names if axis != MICRO]
        is_separable = op.DEFINITION is dist.all_reduce or group.names[-1:] == (MICRO,)
        if MICRO in group.names and others and is_separable:
            value = op.operands[0]
            with Builder(op):
                for axes in ([MICRO], others):
                    value = op.DEFINITION(value, **{**op.call.attributes, "over": group.along(axes)}).value
            op.results[0].replace_all_uses_with(value)
            block.erase_op(op)


def read_sizes_from_inputs(flow: Dataflow, blocking: Iterable[DefinedOp]) -> None:
    """For those of the accumulations that add up or join the sizes of an activation."""
    reads = {read: None for accumulation in blocking if (read := _size_read(accumulation.operands[0]))}
    if not reads:
        return
    shapes = SymbolicShapes()
    first_seen: dict[int, tuple[SSAValue, int]] = {}
    """For each unknown size, a dimension that has it and depends on no state."""
    for op in flow.producers:
        if not isinstance(op, DefinedOp):
            continue
        shapes.follow(op)
        if op in reads:
            shape = op.operands[0].owner
            assert isinstance(shape, DefinedOp)
            _rebuild(op, shapes.of(shape.operands[0])[op["starts"][0]], first_seen)
        for result in op.results:
            if op not in flow.stateful and meta_of_type(result.type):
                for dim, size in enumerate(shapes.of(result)):
                    if size.is_unknown and len(size.unknowns[0]) == 1:
                        first_seen.setdefault(size.unknowns[0][0], (result, dim))


def _size_read(value: SSAValue) -> DefinedOp | None:
    """The op that takes one size from a shape, if the value is that, or a list of just that."""
    op = value.owner
    if isinstance(op, DefinedOp) and op.DEFINITION is pd.unsqueeze:
        op = op.operands[0].owner
    if not isinstance(op, DefinedOp) or op.DEFINITION is not pd.slice or len(op.operands) != 1:
        return None
    return op if is_op(op.operands[0].owner, pd.shape64) and not meta_of(op.results[0]).ndim else None


def _rebuild(read: DefinedOp, size: Size, dims: dict[int, tuple[SSAValue, int]]) -> None:
    if not all(member in dims for unknown in size.unknowns for member in unknown):
        return
    with Builder(read):
        total = pd.full(shape=[], value=size.number, dtype="int64")
        for unknown in size.unknowns:
            members = [count_of(Symbol(value), [dim], "int64") for value, dim in map(dims.__getitem__, unknown)]
            total = total * reduce(pd.maximum, members)
    read.results[0].replace_all_uses_with(total.value)
