"""Read what the user's annotations ask for."""

from functools import lru_cache

from xdsl.ir import SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import dist
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe


@lru_cache(maxsize=1 << 12)
def _asked(call: Call, mesh: Mesh) -> Placement:
    call.attributes["placement"].check(mesh, call.metas[0].ndim)
    return call.attributes["placement"].without_trivial_axes(mesh)


def asked_by(annotation: DefinedOp, mesh: Mesh) -> Placement:
    try:
        return _asked(annotation.call, mesh)
    except ShapeError as error:
        raise PirkitError(f"{describe(annotation)}: {error}") from None


def annotation_of(value: SSAValue) -> DefinedOp | None:
    """The one `shard_tensor` that says how an input or a state is stored."""
    readers = [use.operation for use in value.uses]
    annotations = [op for op in readers if isinstance(op, DefinedOp) and op.DEFINITION is dist.shard_tensor]
    if len(annotations) > 1 and len({op["placement"] for op in annotations}) > 1:
        first, second = sorted({str(op["placement"]) for op in annotations})[:2]
        name = value.owner["name"] if isinstance(value.owner, DefinedOp) else ""
        raise PirkitError(f"{describe(annotations[0])}: {name!r} is annotated both {first} and {second}")
    return annotations[0] if annotations else None
