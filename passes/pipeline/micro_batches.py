"""Micro-batching is sharding over an axis that runs in sequence: the same rules say what to accumulate."""

from collections.abc import Mapping
from functools import partial

from xdsl.dialects import func

from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import settings_of
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.types import DYNAMIC, meta_of, product
from ...spmd.annotation.constraints import constrain, insert_after
from ...spmd.moves import split_further
from ...spmd.propagation.solver import solve
from .statistics import refuse_batch_norms


def split_batch(function: func.FuncOp, count: int, local_statistics: bool) -> None:
    """Inputs, state and fetches keep the placements that they would have anyway; each input is then cut once more."""
    for op in list(function.body.block.ops):
        if isinstance(op, DefinedOp) and is_op(op, pd.divide_grad, pd.multiply_grad):
            _simplify_scalar_gradient(op)
    mesh = mesh_of(function)
    named = interface(function)
    placements = solve(function)
    stage_axis = settings_of(function)["axis"]
    batch_dims = _batch_dims(function, named.inputs)
    if not batch_dims and count > 1:
        raise PirkitError(f"{place(function)}: no input has a batch dimension to cut into {count} micro-batches")

    function.attributes[MESH] = MeshAttr(Mesh((*mesh.names, MICRO), (*mesh.sizes, count)))
    for variable in (*named.inputs.values(), *named.state.values(), *named.fetches.values()):
        op, name = variable.op, variable.name
        (placement,) = placements[op].results or placements[op].operands
        assert placement is not None
        if stage_axis in placement.axes:
            raise PirkitError(f"{describe(op)}: {name!r} is split over {stage_axis!r}, the axis of the stages")
        value = constrain(variable, placement)
        if variable is not named.inputs.get(name) or name not in batch_dims:
            continue
        dim = batch_dims[name]
        size = variable.meta.shape[dim]
        parts = mesh.ways(placement.dims[dim]) * count
        if local_statistics and (size == DYNAMIC or size % parts):
            raise PirkitError(f"{describe(op)}: local_statistics needs {parts} equal parts of {name!r}")
        micro_batch = split_further(placement.settled, dim, (MICRO,))
        insert_after(value, partial(dist.reshard, placement=micro_batch))
    if not local_statistics:
        refuse_batch_norms(function)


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
    is_scalar = all(product(meta_of(op[name]).shape) == 1 for name in ("x", "y", "out_grad"))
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
