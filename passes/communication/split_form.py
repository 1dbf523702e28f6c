"""Run one op on shards instead of on gathered tensors, in the form that `spmd-lower` gives it."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.shapes.shards import replaced
from ...dialects.define.definition import Op, active_builder, dist, pd
from ...dialects.define.dims import flatten
from ...dialects.dist.attributes import MeshAttr, OpPlacementAttr, ShardedAttr
from ...dialects.dist.placement import Mesh, OpPlacement, Placement
from ...dialects.dist.program import DIST_ATTR, MESH, SHARDED
from ...dialects.errors import require
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import main_function, new_program
from ...dialects.types import DYNAMIC, meta_of
from ...spmd.lowering.program import lower
from ...spmd.propagation.rule import rule_for

_LONGEST_SEARCH = 64


def whole_size(shard: SSAValue, over: Mesh, dim: int) -> int:
    """The size of which the group's shards are the usual cut. It is dynamic if the program does not show that."""
    dim %= meta_of(shard).ndim
    if (size := meta_of(shard).shape[dim]) != DYNAMIC:
        return size * over.size
    for _ in range(_LONGEST_SEARCH):
        op = shard.owner
        if not isinstance(op, DefinedOp):
            break
        if isinstance(sharded := op.attributes.get(SHARDED), ShardedAttr):
            return sharded.data.shape[dim] if sharded.data.placement.dims[dim] == over.names else DYNAMIC
        if is_op(op, dist.slice, dist.reduce_scatter) and op["dim"] % meta_of(shard).ndim == dim:
            return meta_of(op["x"]).shape[dim] if op["over"] == over else DYNAMIC
        if "over" in op.call.attributes and not set(over.names).isdisjoint(op["over"].names):
            break
        relation = op.call.relation
        factors = relation and relation.results[op.results.index(shard)]
        if not relation or not factors or relation.factors[factors[dim]].divides:
            break
        sources = [
            (v, own.index(factors[dim])) for v, own in zip(op.operands, relation.operands) if factors[dim] in own
        ]
        if not sources:
            break
        shard, dim = sources[0]
    return DYNAMIC


def on_pieces(
    op: Op, operands: Sequence[tuple[Symbol, int | None]], over: Mesh, size: int, attributes: Mapping[str, Any]
) -> list[Symbol]:
    """Add an op's local form. Each operand comes with the dimension, of whole size `size`, that is split, or None.

    A result that has this dimension is a shard too. Any other is whole.
    """
    require(size != DYNAMIC and size > 1, "the whole size of the split dimension must be static, and above 1")
    block = Block()
    with Builder(block) as scratch:
        shapes = [x.shape if dim is None else replaced(x.shape, dim, size) for x, dim in operands]
        wholes = [pd.data(name=f"in{i}", shape=shapes[i], dtype=x.dtype) for i, (x, _) in enumerate(operands)]
        results = list(flatten([op(*wholes, **attributes)]))
        whole_op = cast(DefinedOp, scratch.ops[-1])
        rule = rule_for(whole_op.call)
        assert rule is not None
        factor = next(rule.relation.operands[i][dim] for i, (_, dim) in enumerate(operands) if dim is not None)
        require(rule.allows(over, factor, over.names), f"{op.name} cannot be split there")
        placement = rule.placement({factor: over.names})
        _place(whole_op, placement.operands, placement.results)
        for whole, at in zip(wholes, placement.operands):
            _place(whole.value.owner, [], [at])
        for index, (result, at) in enumerate(zip(results, placement.results)):
            pd.fetch(result, name=f"out{index}", col=index)
            _place(scratch.ops[-1], [at and at.settled], [])
    function = main_function(new_program(block))
    function.attributes[MESH] = MeshAttr(over)
    lower(function)
    return _copied(function.body.block, [x.value for x, _ in operands])


def _place(op: Any, operands: Sequence[Placement | None], results: Sequence[Placement | None]) -> None:
    cast(Operation, op).attributes[DIST_ATTR] = OpPlacementAttr(OpPlacement(tuple(operands), tuple(results)))


def _copied(block: Block, inputs: Sequence[SSAValue]) -> list[Symbol]:
    builder, copies, results = active_builder.get(), dict[SSAValue, SSAValue](), list[Symbol]()
    assert builder is not None
    given = iter(inputs)
    for op in (op for op in block.ops if isinstance(op, DefinedOp)):
        operands = [copies[value] for value in op.operands]
        if op.DEFINITION is pd.data:
            copies[op.results[0]] = next(given)
        elif op.DEFINITION is pd.fetch:
            results.append(Symbol(operands[0]))
        else:
            call = op.call.with_metas(tuple(map(meta_of, operands)))
            copy = op.from_call(call, operands, op.result_types, op.result_sizes, builder.attributes, builder.location)
            builder.insert(copy)
            copies.update(zip(op.results, copy.results))
    return results
