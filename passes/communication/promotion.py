"""A row-parallel layer's bias joins its matrix product, before the partial results are summed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitError
from ...drr import ANY, Destination, Pattern, Source, Value, attribute, pattern, tensor
from .base import CollectiveRewrite, Replicas


def _promotion(replicas: Replicas, collective: str) -> Pattern:
    @pattern(name=f"bias_before_{collective}")
    def promote(
        src: Source,
        dst: Destination,
        x: Value = tensor("... _ _"),
        w: Value = tensor("_ _"),
        b: Value = tensor("n"),
        over: Mesh = attribute(),
    ) -> dict[Value, Any]:
        product = src.keep(src.matmul(x, w, transpose_x=ANY, transpose_y=ANY).shaped("... _ n"))
        options: dict[str, Any] = {"over": over}
        if collective == "reduce_scatter":
            options["dim"] = src.adopt("dim", attribute())
            src.require("whole rows", lambda x, dim: dim % x.ndim < x.ndim - 1, x, options["dim"])
        total = src.op(f"dist.{collective}")(product, **options)
        out = total + b
        src.require("one dtype", lambda x, b: x.dtype == b.dtype, x, b)
        src.require("a group of ranks that all run it", lambda total: replicas.may_change(total.value), total)
        src.require("one bias on all ranks", lambda b, over: replicas.agree(b.value, over), b, over)

        new = dst.op(f"dist.{collective}")(dst.add(product, dst.op("dist.to_partial")(b, over=over)), **options)
        return {out: new, total: dst.same_shape(new)}

    return promote


@dataclass(frozen=True)
class FusedLinearPromotionPass(CollectiveRewrite):
    """Add a row-parallel layer's bias on one rank, before the sum, so that the layer can be fused."""

    name = "auto-parallel-fused-linear-promotion"
    priority = 5

    enable_sp: bool = True
    """Also where the sum is a reduce-scatter, as under sequence parallelism."""
    amp_level: str = "o0"
    """Accepted as in Paddle. The rewrite is the same at every level."""

    def __post_init__(self) -> None:
        if self.amp_level.lower() not in ("o0", "o1", "o2", "o3"):
            raise PirkitError(f"option amp_level of {self.name} must be o0, o1, o2 or o3, not {self.amp_level!r}")

    def patterns(self, replicas: Replicas) -> Sequence[Pattern]:
        return [_promotion(replicas, name) for name in ["all_reduce", *["reduce_scatter"] * self.enable_sp]]
