"""Sending tokens to the experts of a mixture, and combining their answers."""

from ...define.definition import composite, pd
from ...define.dims import Dims, Shaped, same, same_dims, same_dtype, shaped
from ...define.kinds import Float, Index, Long, Tensor
from ...errors import require
from ...types import DYNAMIC, product
from ..common.bodies import as_dtype, constant, sum_before


def _flat(x: Tensor) -> Tensor:
    return pd.flatten(x, start_axis=0, stop_axis=1)


def _flipped(x: Tensor) -> Tensor:
    return pd.transpose(x, perm=[1, 0, *range(2, x.ndim)])


def _last(x: Tensor) -> Tensor:
    return pd.unsqueeze(x, axis=[x.ndim])


def _queue_places(hot: Tensor) -> Tensor:
    """For one-hot choices [a, b, experts], how many came before each at its expert, in their flat order."""
    per_row = pd.sum(hot, axis=[1], keepdim=True)
    before = sum_before(per_row, 0) + sum_before(hot, 1)
    return pd.sum(before * hot, axis=[2])


@composite(fused=True, results="y combine_weights scatter_index expert_offset expert_id")
def moe_gate_dispatch(
    x: Float, gate_logits: Float, corr_bias: Float | None = None, *, k: Long, capacity: Long, use_pad: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each token goes to its k best experts. One that finds `capacity` others there gets weight 0 and row 0.

    With `use_pad` every expert has `capacity` rows of y, and all first choices come before any second one.
    `corr_bias` changes the choice, but not the weights.
    """
    require(x.ndim == gate_logits.ndim == 2, "x must be [tokens, width], and gate_logits [tokens, experts]")
    experts = gate_logits.shape[1]
    require(0 < k <= experts and capacity > 0, f"cannot choose {k} of {experts} experts of capacity {capacity}")
    chosen = pd.topk(gate_logits if corr_bias is None else gate_logits + corr_bias, k=k, axis=1)[1]
    hot = pd.cast(pd.one_hot(chosen, num_classes=experts), dtype="int64")
    place = _flipped(_queue_places(_flipped(hot))) if use_pad else _queue_places(hot)
    counts = pd.sum(hot, axis=[0, 1])
    start = chosen * capacity if use_pad else pd.sum(hot * sum_before(counts, 0), axis=[2])
    fits = pd.less_than(place, constant(capacity, place))
    rows = (start + place) * pd.cast(fits, dtype="int64")
    weights = pd.take_along_axis(gate_logits, chosen, axis=1)
    weights = pd.where(fits, weights, pd.full_like(weights, value=0))
    sent = pd.unsqueeze(x, axis=[1]) * _last(pd.cast(fits, dtype=x.dtype))
    if use_pad:
        empty = pd.tile(pd.full_like(pd.sum(x, axis=[0], keepdim=True), value=0), repeat_times=[experts * capacity, 1])
    else:
        empty = pd.full_like(_flat(sent), value=0)
    y = pd.scatter_nd_add(empty, _last(rows), sent)
    return y, weights, _flipped(pd.cast(rows, dtype="int32")), pd.cumsum(counts, axis=0), pd.cast(chosen, dtype="int32")


@moe_gate_dispatch.dims
def _(x: Shaped, gate_logits: Shaped, *, k: int, capacity: int, use_pad: bool) -> Dims:
    tokens, experts = same(x.dims[0], gate_logits.dims[0]), gate_logits.shape[1]
    return Dims(
        x.like([product([experts, capacity] if use_pad else [tokens.size, k]), x.dims[1]]),
        gate_logits.like([tokens, k]),
        shaped([k, tokens], "int32"),
        shaped([experts], "int64"),
        shaped([tokens, k], "int32"),
        whole=[tokens],
    )


@moe_gate_dispatch.grad("x gate_logits")
def _(
    combine_weights: Float,
    scatter_index: Index,
    expert_id: Index,
    y_grad: Float,
    combine_weights_grad: Float,
    *,
    k: Long,
    capacity: Long,
    use_pad: bool = True,
) -> tuple[Tensor, Tensor]:
    """As in Paddle, a weight of exactly 0 counts as a dropped token."""
    require(use_pad and y_grad.shape[0] != DYNAMIC, "only a padded y of known size tells how many experts there are")
    kept = pd.cast(pd.not_equal(combine_weights, constant(0, combine_weights)), dtype=combine_weights.dtype)
    hot = as_dtype(pd.one_hot(expert_id, num_classes=y_grad.shape[0] // capacity), kept.dtype)
    x_grad = moe_combine.kernel(y_grad, as_dtype(kept, y_grad.dtype), _flipped(scatter_index))
    return x_grad, pd.sum(hot * _last(combine_weights_grad * kept), axis=[1])


@composite(fused=True, results="y")
def moe_combine(x: Float, combine_weights: Float, scatter_index: Index) -> Tensor:
    """Each token is the weighted sum of k rows of x. Weights and indices are [tokens, k]."""
    require(x.ndim == combine_weights.ndim == scatter_index.ndim == 2, "every operand must have two dimensions")
    return pd.sum(pd.gather_nd(x, _last(scatter_index)) * _last(combine_weights), axis=[1])


@moe_combine.dims
def _(x: Shaped, combine_weights: Shaped, scatter_index: Shaped) -> Dims:
    tokens, choices = same_dims(combine_weights, scatter_index)
    y = x.like([tokens, x.dims[1]], same_dtype(x, combine_weights))
    return Dims(y, reduced=[choices], linear=[[x], [combine_weights]])


@moe_combine.grad("x combine_weights")
def _(x: Float, combine_weights: Float, scatter_index: Index, y_grad: Float) -> tuple[Tensor, Tensor]:
    index, incoming = _last(scatter_index), pd.unsqueeze(y_grad, axis=[1])
    x_grad = pd.gather_nd_grad(x, index, incoming * _last(combine_weights))
    return x_grad, pd.sum(pd.gather_nd(x, index) * incoming, axis=[2])
