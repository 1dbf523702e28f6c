"""Micro-batching is sharding over an axis that runs in sequence: the same rules say what to accumulate."""

from xdsl.dialects import func

from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import settings_of
from ...dialects.dist.placement import MICRO, Mesh, Placement
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import ops_in
from ...dialects.types import DYNAMIC, meta_of, product
from ...spmd.annotation.plan import insert_after, pin
from ...spmd.propagation.choice import rule_for
from ...spmd.propagation.solver import solve


def _free_the_loss(function: func.FuncOp) -> None:
    """The gradient of `loss / count` names the loss, but does not need it. Said so, backward need not wait for it."""
    for op in list(function.body.block.ops):
        if not isinstance(op, DefinedOp) or not is_op(op, pd.divide_grad, pd.multiply_grad):
            continue
        used = [index for index, result in enumerate(op.results) if result.first_use]
        shapes = {meta_of(op[name]).shape for name in ("x", "y", "out_grad")}
        if (
            len(used) == 1
            and all(product(shape) == 1 for shape in shapes)
            and (used == [0] or op.DEFINITION is pd.multiply_grad)
        ):
            with Builder(op):
                other, incoming = Symbol(op.operands[1 - used[0]]), Symbol(op["out_grad"])
                gradient = incoming / other if op.DEFINITION is pd.divide_grad else incoming * other
                if gradient.shape != (shape := meta_of(op.results[used[0]]).shape):
                    gradient = pd.reshape(gradient, shape=shape)
            if gradient.dtype == meta_of(op.results[used[0]]).dtype:
                op.results[used[0]].replace_all_uses_with(gradient.value)
                function.body.block.erase_op(op)


def _batch_dims(function: func.FuncOp, inputs: dict[str, Variable]) -> dict[str, int]:
    asked = settings_of(function).get("batch_dims", {})
    for name, dim in asked.items():
        if name not in inputs or not (dim == "_" or 0 <= dim < inputs[name].meta.ndim):
            cause = f"it has no dimension {dim}" if name in inputs else f"there is no such input{suggest(name, inputs)}"
            raise PirkitError(f"[pipeline] batch_dims {name!r}: {cause}")
    default = {name: 0 for name, port in inputs.items() if port.meta.ndim and port.meta.shape[0] != 1}
    return {name: dim for name, dim in (default | asked).items() if dim != "_"}


def split_batch(function: func.FuncOp, count: int, local_statistics: bool) -> None:
    """Ports keep the placements that they would have anyway; each input is then cut once more."""
    _free_the_loss(function)
    mesh, ports, placements = mesh_of(function), interface(function), solve(function)
    stage_axis, dims = settings_of(function)["axis"], _batch_dims(function, ports.inputs)
    if not dims and count > 1:
        raise PirkitError(f"{place(function)}: no input has a batch dimension to cut into {count} micro-batches")
    function.attributes[MESH] = MeshAttr(Mesh((*mesh.names, MICRO), (*mesh.sizes, count)))
    for port in (*ports.inputs.values(), *ports.state.values(), *ports.fetches.values()):
        own = placements[port.op]
        at = (own.results or own.operands)[0]
        assert at is not None
        if stage_axis in at.axes:
            raise PirkitError(
                f"{describe(port.op)}: {port.name!r} is split over {stage_axis!r}, the axis of the stages"
            )
        value = pin(port, at)
        if port is ports.inputs.get(port.name) and (dim := dims.get(port.name)) is not None:
            size, parts = port.meta.shape[dim], mesh.ways(at.dims[dim]) * count
            if local_statistics and (size == DYNAMIC or size % parts):
                raise PirkitError(f"{describe(port.op)}: local_statistics needs {parts} equal parts of {port.name!r}")
            cut = Placement((*at.dims[:dim], (*at.dims[dim], MICRO), *at.dims[dim + 1 :]))
            insert_after(value, lambda x, cut=cut: dist.reshard(x, placement=cut))
    if not local_statistics:
        _refuse_batch_statistics(function)


def _refuse_batch_statistics(function: func.FuncOp) -> None:
    """After lowering, such an op has dissolved into others and could no longer be named."""
    defined = (op for op in ops_in(function.body.block) if isinstance(op, DefinedOp))
    norms = {op for op in defined if any(spec.name == "saved_mean" for spec in op.DEFINITION.results)}
    for op, placement in solve(function).items() if norms else ():
        if isinstance(op, DefinedOp) and op in norms:
            rule = rule_for(op.call)
            split = rule.assignment_of(placement).items() if rule else ()
            if rule and any(MICRO in axes and rule.relation.factors[factor].cooperative for factor, axes in split):
                raise PirkitError(
                    f"{describe(op)}: it takes statistics over the whole batch, which micro-batches cannot give; "
                    "set local_statistics = true to take them over each micro-batch"
                )
