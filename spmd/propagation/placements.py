"""What propagation gives, and the few operations on placements that it needs."""

from collections.abc import Iterable
from functools import lru_cache

from xdsl.ir import Operation, SSAValue

from ...dialects.dist.placement import OpPlacement, Placement
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of_type
from ..moves import common_prefix

Placements = dict[Operation, OpPlacement]


def replicated(value: SSAValue) -> Placement | None:
    """The placement at which every rank holds the whole value. None if it is no tensor."""
    tensor = meta_of_type(value.type)
    return None if tensor is None else Placement.replicated(tensor.ndim)


def data_needs(op: Operation, placement: OpPlacement) -> Iterable[tuple[SSAValue, Placement | None]]:
    """The operands whose data the op reads, not only their shape, and where it needs them."""
    needs = zip(operands_of(op), placement.operands)
    shape_only = op.call.shape_only if isinstance(op, DefinedOp) else ()
    if not shape_only:
        return needs
    return [need for index, need in enumerate(needs) if index not in shape_only]


@lru_cache(maxsize=1 << 12)
def common_splits(first: Placement, second: Placement) -> Placement:
    """The splits that both have, so that either follows by slicing."""
    return Placement(tuple(map(common_prefix, first.dims, second.dims)))


@lru_cache(maxsize=1 << 12)
def combined_splits(base: Placement, more: Placement) -> Placement:
    """The splits of `base`, and the further ones of `more` that fit in."""
    dims = list(base.dims)
    for dim, axes in enumerate(more.dims):
        length = len(dims[dim])
        used = {axis for own in dims for axis in own}
        if axes[:length] == dims[dim] and used.isdisjoint(axes[length:]):
            dims[dim] = axes
    return Placement(tuple(dims))
