"""An edge between ops that share no data."""

from ..define.definition import op
from ..define.dims import Dims, Shaped
from ..define.kinds import Like, Tensor


@op(exact=True)
def depend(x: Tensor, dep: list[Like]) -> Tensor:
    """`x`, once `dep` has been made. Their data is not read, so it is not kept for this op."""
    return x


@depend.dims
def _(x: Shaped) -> Dims:
    return Dims(x.like())


depend.body(lambda x, dep: x)
depend.vjp(lambda out_grad: out_grad)
