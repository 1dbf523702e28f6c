"""Rotary position embedding."""

import itertools
import math

from ...define.definition import composite, pd
from ...define.dims import Dims, Shaped, broadcast, same, same_dims
from ...define.kinds import Float, Index, Tensor
from ...define.targets import ALL_FLOATS, runs_on
from ...errors import require
from ...types import wide
from ..common.bodies import as_dtype, narrow, positions, widen


def _turned(x: Tensor, in_pairs: bool) -> Tensor:
    """A quarter turn of each pair: of neighbours, or of elements half the width apart."""
    require(x.shape[3] > 0 and x.shape[3] % 2 == 0, "the width of a head must be known, and even")
    first, second = pd.split_with_num(
        pd.reshape(x, shape=[0, 0, 0, x.shape[3] // 2, 2]) if in_pairs else x, num=2, axis=3 + in_pairs
    )
    turned = pd.concat([-second, first], axis=-1)
    return pd.flatten(turned, start_axis=3, stop_axis=4) if in_pairs else turned


def _tables(
    x: Tensor, sin: Tensor | None, cos: Tensor | None, position_ids: Tensor | None, time_major: bool, base: float
) -> list[Tensor]:
    """The sines and cosines, in a shape that broadcasts against x."""
    require(x.ndim == 4, "q, k and v must have four dimensions")
    require((sin is None) == (cos is None), "sin and cos come together")
    dtype, width = wide(x.dtype), x.shape[3]
    if position_ids is not None and time_major:
        position_ids = pd.transpose(position_ids, perm=[1, 0])
    if sin is None:
        at = positions(x, 0 if time_major else 1) if position_ids is None else pd.unsqueeze(position_ids, axis=[2, 3])
        rates = pd.assign_value(
            shape=[width], dtype=dtype, values=[base ** (-(i - i % 2) / width) for i in range(width)]
        )
        angles = pd.cast(at, dtype=dtype) * rates
        return [pd.sin(angles), pd.cos(angles)]

    def arranged(table: Tensor) -> Tensor:
        require(table.ndim == 2 or table.ndim == 4, "sin and cos must have two or four dimensions")
        if position_ids is not None:
            rows = pd.flatten(table, start_axis=0, stop_axis=-2)
            return pd.gather_nd(rows, pd.unsqueeze(position_ids, axis=[2, 3]))
        table = pd.unsqueeze(table, axis=[0, 2]) if table.ndim == 2 else table
        return pd.transpose(table, perm=[1, 0, 2, 3]) if time_major else table

    return [arranged(as_dtype(table, dtype)) for table in (sin, cos)]


@composite(fused=True, results="out_q out_k out_v")
def fused_rotary_position_embedding(
    q: Float,
    k: Float | None = None,
    v: Float | None = None,
    sin: Float | None = None,
    cos: Float | None = None,
    position_ids: Index | None = None,
    *,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Tensor | None, ...]:
    """As in Paddle, `use_neox_rotary_style` pairs neighbours."""

    def rotated(x: Tensor) -> Tensor:
        sines, cosines = _tables(x, sin, cos, position_ids, time_major, rotary_emb_base)
        return narrow(widen(x) * cosines + _turned(widen(x), use_neox_rotary_style) * sines, x)

    return tuple(None if x is None else rotated(x) for x in (q, k, v))


@fused_rotary_position_embedding.dims
def _rotary_dims(
    q: Shaped,
    k: Shaped | None,
    v: Shaped | None,
    sin: Shaped | None,
    cos: Shaped | None,
    position_ids: Shaped | None,
    *,
    time_major: bool,
) -> Dims:
    present = list(filter(None, (q, k, v)))
    first, second, width = (same(*(x.dims[i] for x in present)) for i in (0, 1, 3))
    batch, sequence = (second, first) if time_major else (first, second)
    # The heads are independent, but only dimensions of one factor can be split over the same axis.
    for heads, other in itertools.combinations((x.dims[2] for x in present if x.shape[2] > 1), 2):
        heads.join(other, 0 if heads.size == other.size else math.gcd(heads.size, other.size))
    table = same_dims(sin, cos) if sin else []
    if table:
        same(table[-1], width)
    if position_ids is not None:
        broadcast(position_ids.dims, [batch, sequence])
    elif table:
        broadcast(table[:-1], [sequence] if len(table) == 2 else [batch, sequence, q.dims[2]])
    whole = [width] if table or position_ids else [width, sequence]
    return Dims(*(x and x.like() for x in (q, k, v)), whole=whole, linear=[present])


@fused_rotary_position_embedding.grad("q k v")
def rotary_grad(
    sin: Float | None,
    cos: Float | None,
    position_ids: Index | None,
    out_q_grad: Float,
    out_k_grad: Float | None = None,
    out_v_grad: Float | None = None,
    *,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Tensor | None, ...]:
    def restored(x: Tensor) -> Tensor:
        sines, cosines = _tables(x, sin, cos, position_ids, time_major, rotary_emb_base)
        return narrow(widen(x) * cosines - _turned(widen(x) * sines, use_neox_rotary_style), x)

    return tuple(None if x is None else restored(x) for x in (out_q_grad, out_k_grad, out_v_grad))


rotary_grad.dims(
    lambda sin, cos, position_ids, out_q_grad, out_k_grad, out_v_grad, time_major: _rotary_dims(
        out_q_grad, out_k_grad, out_v_grad, sin, cos, position_ids, time_major=time_major
    )
)


_KERNEL = runs_on(fused_rotary_position_embedding, gpu=ALL_FLOATS)


@_KERNEL.condition
@_KERNEL.of_grad().condition
def _(sin: Tensor | None) -> None:
    is_shared = sin is None or sin.ndim == 2 or sin.shape[0] == sin.shape[2] == 1
    require(is_shared, "the kernel takes one table of sines for all samples and heads")
