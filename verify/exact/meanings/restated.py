"""Ops in other ops, so that two spellings of one computation meet. Like all bodies, these also run on arrays."""

import math
from collections.abc import Callable
from typing import Any

from ....dialects.define.definition import Op, pd
from ....dialects.define.kinds import Tensor
from ....dialects.pd_op.common.bodies import as_dtype, constant, count_of
from ....dialects.pd_op.random.draws import step_seed
from .table import RESTATED, defining

_ADAM_STATE = (0, 3, 4, 5, 6, 7, 8)
"""The operands that AdamW's results replace."""

RESTATED.update(
    square=lambda x: x * x,
    reciprocal=lambda x: 1 / x,
    rsqrt=lambda x: 1 / pd.sqrt(x),
    square_grad=lambda x, out_grad: 2 * x * out_grad,
    reciprocal_grad=lambda out, out_grad: -out_grad * out * out,
    rsqrt_grad=lambda out, out_grad: -0.5 * out_grad * pd.pow(out, y=3.0),
    exp_grad=lambda out, out_grad: out_grad * out,
    log_grad=lambda x, out_grad: out_grad / x,
    silu=lambda x: x * pd.sigmoid(x),
    sigmoid_grad=lambda out, out_grad: out_grad * out * (1 - out),
    silu_grad=lambda x, out, out_grad: out_grad * (pd.sigmoid(x) * (1 - out) + out),
    squared_l2_norm=lambda x: pd.reshape(pd.sum(x * x), shape=[1]),
    add_grad=lambda x, y, out_grad, axis: _for_each(x, y, out_grad, out_grad),
    subtract_grad=lambda x, y, out_grad, axis: _for_each(x, y, out_grad, -out_grad),
    multiply_grad=lambda x, y, out_grad, axis: _for_each(x, y, out_grad * y, out_grad * x),
    divide_grad=lambda x, y, out, out_grad, axis: _for_each(x, y, out_grad / y, -out_grad * x / (y * y)),
    greater_than=lambda x, y: pd.less_than(y, x),
    greater_equal=lambda x, y: pd.less_equal(y, x),
)


def _for_each(x: Tensor, y: Tensor, for_x: Tensor, for_y: Tensor) -> tuple[Tensor, Tensor]:
    return pd.expand_as_grad(x, for_x), pd.expand_as_grad(y, for_y)


@defining(RESTATED, "where_grad")
def _where_grad(condition: Tensor, x: Tensor, y: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    zero = constant(0, out_grad)
    return _for_each(x, y, pd.where(condition, out_grad, zero), pd.where(condition, zero, out_grad))


def _guarded_mean(total: Tensor, x: Tensor, of_nothing: float) -> Tensor:
    count = count_of(x, [0], total.dtype)
    share = total / pd.maximum(count, constant(1, count))
    return pd.where(pd.equal(count, constant(0, count)), constant(of_nothing, share), share)


OF_SELECTIONS: dict[str, Callable[..., Any]] = {
    "mean": lambda x, keepdim, **_: _guarded_mean(pd.sum(x, keepdim=keepdim), x, math.nan),
    "mean_all": lambda x: _guarded_mean(pd.sum(x), x, math.nan),
    "mean_grad": lambda x, out_grad, **_: pd.expand_as(_guarded_mean(out_grad, x, 0), x),
    "mean_all_grad": lambda x, out_grad: pd.expand_as(_guarded_mean(out_grad, x, 0), x),
}
"""For what `masked_select` gives. These say what happens if it is empty, as the spellings with a mask must."""


def looked_up(ids: Tensor, padding_idx: int) -> Tensor:
    """No table has row -1."""
    ids = as_dtype(ids, "int64")
    return ids if padding_idx == -1 else pd.where(pd.equal(ids, constant(padding_idx, ids)), constant(-1, ids), ids)


@defining(RESTATED, "embedding")
def _embedding(x: Tensor, weight: Tensor, *, padding_idx: int, sparse: bool) -> Tensor:
    return pd.c_embedding(weight, looked_up(x, padding_idx))


@defining(RESTATED, "embedding_grad")
def _embedding_grad(x: Tensor, weight: Tensor, out_grad: Tensor, *, padding_idx: int) -> Tensor:
    return pd.c_embedding_grad(weight, looked_up(x, padding_idx), out_grad)


@defining(RESTATED, "dropout_grad")
def _dropped(mask: Tensor, x: Tensor, *, p: float, is_test: bool, mode: str) -> Tensor:
    upscales = mode == "upscale_in_train"
    if is_test:
        return x if upscales else x * (1 - constant(p, x))
    kept = x * as_dtype(mask, x.dtype)
    return kept / (1 - constant(p, x)) if upscales and p < 1 else kept


@defining(RESTATED, "dropout")
def _dropout(
    x: Tensor, seed_tensor: Tensor | None, *, seed: int, fix_seed: bool, key: int, offset: Any, **rule: Any
) -> tuple[Tensor, Tensor]:
    """The mask depends on the seed, the rate and the positions alone."""
    mask = pd.full_like(x, value=1, dtype="uint8")
    if rule["p"] and not rule["is_test"]:
        if seed_tensor is None:
            seed_tensor = pd.full(shape=[1], value=seed, dtype="int32") if fix_seed else step_seed(key)
        seed_tensor = pd.reshape(seed_tensor, shape=[1])
        mask = pd.dropout(pd.full_like(x, value=0), seed_tensor, p=rule["p"], offset=offset)[1]
    return _dropped(mask, x, **rule), mask


@defining(RESTATED, "check_finite_and_unscale")
def _unscaled(x: list[Tensor], scale: Tensor) -> tuple[list[Tensor], Tensor]:
    """Real numbers do not overflow."""
    divisor = pd.reshape(scale, shape=[])
    return [item / as_dtype(divisor, item.dtype) for item in x], pd.full(shape=[1], value=0, dtype="bool")


@defining(RESTATED, "adam")
def _adam(*operands: Tensor | None, **attributes: Any) -> Any:
    return pd.adamw(*operands, **attributes)


@defining(RESTATED, "adamw")
def _adamw(*operands: Tensor | None, with_decay: bool, coeff: float, **attributes: Any) -> Any:
    *tensors, skip_update = operands
    decay = coeff if with_decay else 0.0
    updated = on_master(pd.adamw)(*tensors, None, with_decay=True, coeff=decay, **attributes)
    if skip_update is None:
        return updated
    skips, old = pd.reshape(skip_update, shape=[]), [tensors[index] for index in _ADAM_STATE]
    return [None if new is None else pd.where(skips, kept, new) for kept, new in zip(old, updated)]


def on_master(update: Op) -> Callable[..., Any]:
    """An optimizer with a master copy does to that copy what it would do to the parameter."""
    names = [spec.name for spec in update.operands]
    results = [spec.name for spec in update.results]

    def restated(*operands: Tensor | None, **attributes: Any) -> Any:
        given = dict(zip(names, operands))
        param, master = given["param"], given["master_param"]
        is_used = master is not None and attributes["multi_precision"]
        given |= {"param": master if is_used else param, "master_param": None}
        made = dict(zip(results, update(**given, **attributes | {"multi_precision": False})))
        assert param is not None
        made["master_param_out"] = made["param_out"] if is_used else master
        made["param_out"] = as_dtype(made["param_out"], param.dtype)
        return list(made.values())

    return restated


def restatement_of(op: Op) -> Callable[..., Any] | None:
    if op.short_name in RESTATED:
        return RESTATED[op.short_name]
    has_master = op.overwrites.get("master_param_out") and op.overwrites.get("param_out") == "param"
    return on_master(op) if has_master and not op.has_list_result and "multi_precision" in op.attribute else None
