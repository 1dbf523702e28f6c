"""Sharding constraints: `dist.shard_tensor` and `dist.reshard` ops that say where a value must be."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import cast

from xdsl.ir import Operation, SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import Op, active_builder, dist
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.interface import Variable
from ...dialects.ir.builder import ON, Builder, Symbol
from ...dialects.ir.operation import DefinedOp, set_call
from ...dialects.ir.places import describe
from ...dialects.ir.xdsl_internals import replace_operands, uses_of
from ...dialects.types import Meta, meta_of


@lru_cache(maxsize=1 << 12)
def _checked_placement(call: Call, mesh: Mesh) -> Placement:
    placement: Placement = call.attributes["placement"]
    placement.check(mesh, call.metas[0].ndim)
    return placement.without_trivial_axes(mesh)


def requested_placement(annotation: DefinedOp, mesh: Mesh) -> Placement:
    """What a `shard_tensor` or a `reshard` asks for, less the axes of size 1."""
    try:
        return _checked_placement(annotation.call, mesh)
    except ShapeError as error:
        raise PirkitError(f"{describe(annotation)}: {error}") from None


def annotation_of(value: SSAValue) -> DefinedOp | None:
    """The one `shard_tensor` that says how an input or a state is stored."""
    annotations = [op for op, _ in uses_of(value) if isinstance(op, DefinedOp) and op.DEFINITION is dist.shard_tensor]
    if len(annotations) < 2:
        return annotations[0] if annotations else None
    placements = {op["placement"] for op in annotations}
    if len(placements) > 1:
        first, second, *_ = sorted(map(str, placements))
        name = value.owner["name"] if isinstance(value.owner, DefinedOp) else ""
        raise PirkitError(f"{describe(annotations[0])}: {name!r} is annotated both {first} and {second}")
    return annotations[0]


def insert_after(value: SSAValue, build: Callable[[SSAValue], Symbol]) -> SSAValue:
    """Let all of a value's readers read what `build` makes of it."""
    owner = cast(Operation, value.owner)
    readers = dict(uses_of(value))
    with Builder(owner.next_op, like=owner):
        made = build(value).value
    for reader in readers:
        replace_operands(reader, {value: made})
    return made


@lru_cache(maxsize=1 << 12)
def _constraint(kind: Op, tensor: Meta, placement: Placement) -> Call:
    return Call.of(kind, [tensor], {"placement": placement})


def add_constraint(kind: Op, placement: Placement, value: SSAValue) -> Symbol:
    """As a call of `kind`, a `shard_tensor` or a `reshard`. A step has one for each of thousands of state tensors."""
    call = _constraint(kind, meta_of(value), placement)
    return Symbol(active_builder.get().add(call, [value], *call.result_types))


def constrain(variable: Variable, placement: Placement) -> SSAValue:
    """Fix how an input, a state or a fetch is split, in place of any earlier choice. Gives the annotated value."""
    op = variable.op
    if not op.results:
        with Builder(op):
            annotated = dist.shard_tensor(op.operands[0], placement=placement).value
        op.operands = [annotated]
        return annotated
    earlier = annotation_of(variable.value)
    stands_alone = earlier is op.next_op and len(uses_of(variable.value)) == 1
    if earlier and stands_alone and earlier.attributes.get(ON) == op.attributes.get(ON):
        set_call(earlier, _constraint(dist.shard_tensor, meta_of(variable.value), placement))
        return earlier.results[0]
    while earlier:
        if ON in earlier.attributes:  # only the split is replaced, not the ranks that hold it
            op.attributes[ON] = earlier.attributes[ON]
        earlier.results[0].replace_all_uses_with(variable.value)
        earlier.detach()
        earlier.erase()
        earlier = annotation_of(variable.value)
    return insert_after(variable.value, partial(add_constraint, dist.shard_tensor, placement))
