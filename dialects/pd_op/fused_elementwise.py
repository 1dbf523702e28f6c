"""An addition and an activation as one op."""

from ..definition import composite, pd
from ..errors import require
from ..kinds import Float, Own, Precise, Tensor, Texts
from ._derived import derive_grad

ADD = "elementwise_add"


def _apply(functor: str, x: Tensor, scale: float) -> Tensor:
    require(functor in ("relu", "tanh", "scale"), f"there is no functor {functor!r}")
    return pd.scale(x, scale=scale) if functor == "scale" else getattr(pd, functor)(x)


@composite(fused=True, results="out intermediate_out")
def fused_elemwise_add_activation(
    x: Float,
    y: Float,
    *,
    functor_list: Texts,
    axis: int = -1,
    scale: Precise = 0.0,
    save_intermediate_out: bool = False,
    general: Own[bool] = False,
) -> tuple[Tensor, Tensor]:
    """The outer functor comes first. `general` marks a broadcast or a pair of functors that Paddle's kernel lacks."""
    require(len(functor_list) == 2 and ADD in functor_list, f"functor_list must pair {ADD} with an activation")
    require(axis in (-1, abs(x.ndim - y.ndim)), f"broadcasting from axis {axis} is not supported")
    outer, inner = functor_list
    between = x + y if inner == ADD else _apply(inner, y, scale)
    return x + between if outer == ADD else _apply(outer, between, scale), between


derive_grad(fused_elemwise_add_activation, "x y out intermediate_out? out_grad", of="x y")
