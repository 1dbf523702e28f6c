"""Micro-batching is sharding over an axis that runs in sequence: the same rules say what to accumulate."""

from collections.abc import Mapping, Sequence
from functools import partial

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue

from ...analysis.dead_code import is_pure, remove_dead_code
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import settings_of
from ...dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, is_state, named_ops, variables_of
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import copy_of, of_kind, ops_in, ops_of_kind
from ...dialects.types import DYNAMIC, meta_of
from ...drr.rewriter import apply_patterns
from ...spmd.annotation.constraints import constrain, insert_after
from ...spmd.dynamic.selections import reduce_selected
from ...spmd.moves import split_further
from ...spmd.propagation.solver import solve
from .branches import flatten_scalar_branches
from .dataflow import is_one_number, is_source
from .statistics import refuse_batch_norms


def split_batch(function: func.FuncOp, count: int, local_statistics: bool) -> None:
    """Inputs, state and fetches keep the placements that they would have anyway; each input is then cut once more."""
    block = function.body.block
    flatten_scalar_branches(block)
    apply_patterns(function, [reduce_selected], fold=False)
    remove_dead_code(block, lambda op: is_pure(op) and not is_op(op, dist.shard_tensor))
    for op in ops_of_kind(block, pd.divide_grad, pd.multiply_grad):
        _simplify_scalar_gradient(op)
    mesh = mesh_of(function)
    inputs, state, fetches = map(variables_of, named_ops(function)[:3])
    placements = solve(function)
    stage_axis = settings_of(function)["axis"]
    batch_dims = _batch_dims(function, inputs)
    if not batch_dims and count > 1:
        raise PirkitError(f"{place(function)}: no input has a batch dimension to cut into {count} micro-batches")

    inner_constraints = list(filter(_constrains_inner_value, of_kind(ops_in(block), dist.shard_tensor, dist.reshard)))
    function.attributes[MESH] = MeshAttr(Mesh((*mesh.names, MICRO), (*mesh.sizes, count)))
    for variable in (*inputs.values(), *state.values(), *fetches.values()):
        op, name = variable.op, variable.name
        (placement,) = placements[op].results or placements[op].operands
        assert placement is not None
        if stage_axis in placement.axes:
            raise PirkitError(f"{describe(op)}: {name!r} is split over {stage_axis!r}, the axis of the stages")
        if placement.is_replicated and is_state(op) and is_one_number(variable.value):
            continue  # nothing can split it
        value = constrain(variable, placement)
        if variable is not inputs.get(name) or name not in batch_dims:
            continue
        dim = batch_dims[name]
        size = variable.meta.shape[dim]
        parts = mesh.ways(placement.dims[dim]) * count
        if local_statistics and (size == DYNAMIC or size % parts):
            raise PirkitError(f"{describe(op)}: local_statistics needs {parts} equal parts of {name!r}")
        micro_batch = split_further(placement.settled, dim, (MICRO,))
        insert_after(value, partial(dist.reshard, placement=micro_batch))
    _extend_constraints(function, inner_constraints)
    if not local_statistics:
        refuse_batch_norms(function)


def _constrains_inner_value(op: DefinedOp) -> bool:
    """An input's or a state's own constraint says how it is stored; any other applies to each micro-batch."""
    return op.DEFINITION is dist.reshard or not is_source(op.operands[0].owner)


def _extend_constraints(function: func.FuncOp, constraints: Sequence[DefinedOp]) -> None:
    """A constraint on an activation, as in sequence parallelism, gets the axis `micro` where its value has that."""
    if not constraints:
        return
    free = _unconstrained_placements(function, constraints)
    for op in constraints:
        if op in free and MICRO in free[op].axes:
            attributes = {**op.call.attributes, "placement": _with_micro(op["placement"], free[op])}
            with Builder(op):
                op.results[0].replace_all_uses_with(op.DEFINITION(op.operands[0], **attributes).value)
            op.detach()
            op.erase()


def _unconstrained_placements(function: func.FuncOp, constraints: Sequence[DefinedOp]) -> dict[Operation, Placement]:
    """Where each constraint's value would be without any of them."""
    copies: dict[SSAValue, SSAValue] = {}
    clone = copy_of(function, copies)
    values = {op: copies[op.operands[0]] for op in constraints}
    bypassed: dict[SSAValue, SSAValue] = {}
    for op in constraints:
        result = copies[op.results[0]]
        assert isinstance(result, OpResult)
        bypassed[result] = values[op] = bypassed.get(values[op], values[op])
        result.replace_all_uses_with(values[op])
        result.op.detach()
        result.op.erase()
    placements = solve(clone)
    made = {
        op: placements[value.op].results[value.index] for op, value in values.items() if isinstance(value, OpResult)
    }
    return {op: placement for op, placement in made.items() if placement is not None}


def _with_micro(asked: Placement, free: Placement) -> Placement:
    """The axes that cut the batch before `micro` does still come before it."""
    dims: list[Axes] = []
    for own, others in zip(asked.dims, free.dims):
        if MICRO in others:
            major = others[: others.index(MICRO)]
            position = max((index + 1 for index, axis in enumerate(own) if axis in major), default=0)
            own = (*own[:position], MICRO, *own[position:])
        dims.append(own)
    return Placement(tuple(dims), asked.partial)


def _batch_dims(function: func.FuncOp, inputs: Mapping[str, Variable]) -> dict[str, int]:
    """The dimension that micro-batches cut, for each input that has one."""
    dims = {name: 0 for name, variable in inputs.items() if variable.meta.ndim and variable.meta.shape[0] != 1}
    for name, dim in settings_of(function).get("batch_dims", {}).items():
        where = f"[pipeline] batch_dims {name!r}"
        if name not in inputs:
            raise PirkitError(f"{where}: there is no such input{suggest(name, inputs)}")
        if dim == "_":
            dims.pop(name, None)
        elif 0 <= dim < inputs[name].meta.ndim:
            dims[name] = dim
        else:
            raise PirkitError(f"{where}: it has no dimension {dim}")
    return dims


def _simplify_scalar_gradient(op: DefinedOp) -> None:
    """The gradient of `loss / count` has the loss as an operand, but does not need it.

    Written as a plain quotient or product, it lets a micro-batch's backward pass start before the whole loss is known.
    """
    used = [result for result in op.results if result.first_use]
    is_scalar = all(is_one_number(op[name]) for name in ("x", "y", "out_grad"))
    if len(used) != 1 or not is_scalar:
        return
    (result,) = used
    is_quotient = op.DEFINITION is pd.divide_grad
    if is_quotient and result.index != 0:  # the divisor's gradient does need both
        return
    declared = meta_of(result)
    other = Symbol(op.operands[1 - result.index])
    incoming = Symbol(op["out_grad"])
    with Builder(op):
        gradient = incoming / other if is_quotient else incoming * other
        if gradient.shape != declared.shape:
            gradient = pd.reshape(gradient, shape=declared.shape)
    if gradient.dtype == declared.dtype:
        result.replace_all_uses_with(gradient.value)
        op.detach()
        op.erase()
