"""An addition and an activation as one op."""

from ...define.definition import composite, pd
from ...define.kinds import Float, Own, Precise, Tensor, Texts
from ...define.targets import NO_BFLOAT16, SINGLE_AND_DOUBLE, runs_on
from ...errors import require

ADD = "elementwise_add"
_ACTIVATIONS = ("relu", "tanh", "scale")


def _functors(functor_list: Texts, axis: int, x: Tensor, y: Tensor) -> Texts:
    require(len(functor_list) == 2 and ADD in functor_list, f"functor_list must pair {ADD} with an activation")
    require(axis in (-1, abs(x.ndim - y.ndim)), f"broadcasting from axis {axis} is not supported")
    return functor_list


def _apply(functor: str, x: Tensor, scale: float) -> Tensor:
    require(functor in _ACTIVATIONS, f"there is no functor {functor!r}")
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
    outer, inner = _functors(functor_list, axis, x, y)
    between = x + y if inner == ADD else _apply(inner, y, scale)
    return x + between if outer == ADD else _apply(outer, between, scale), between


def _back(functor: str, out: Tensor, out_grad: Tensor, scale: float) -> Tensor:
    require(functor in _ACTIVATIONS, f"there is no functor {functor!r}")
    return pd.scale(out_grad, scale=scale) if functor == "scale" else getattr(pd, f"{functor}_grad")(out, out_grad)


# Not derived: that would trace the forward body on y, which this op may leave unread, and so split in any way.
@fused_elemwise_add_activation.grad("x y")
def _(
    x: Tensor,
    y: Tensor,
    out: Tensor,
    intermediate_out: Tensor | None,
    out_grad: Tensor,
    *,
    functor_list: Texts,
    axis: int = -1,
    scale: Precise = 0.0,
    save_intermediate_out: bool = False,
    general: Own[bool] = False,
) -> tuple[Tensor, Tensor]:
    outer, inner = _functors(functor_list, axis, x, y)
    if inner == ADD:
        return pd.add_grad(x, y, _back(outer, out, out_grad, scale))
    between = _apply(inner, y, scale) if intermediate_out is None else intermediate_out
    x_grad, between_grad = pd.add_grad(x, between, out_grad)
    return x_grad, _back(inner, between, between_grad, scale)


_KERNEL = runs_on(fused_elemwise_add_activation, cpu=SINGLE_AND_DOUBLE, gpu=NO_BFLOAT16)
_KERNEL.needs(lambda: "out intermediate_out")
_KERNEL.of_grad()
