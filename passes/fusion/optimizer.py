"""The updates of many parameters become one op."""

import math
from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...drr import Destination, Source, Value, attribute, pattern, tensor
from ..base import PatternPass, Phase


def _kind(src: Source, *tensors: Value) -> Any:
    """Members of a group agree on their dtypes, and on which optional operands they have."""
    return src.compute(lambda *tensors: tuple(x and x.dtype.name for x in tensors), *tensors)


def _adam(src: Source) -> tuple[list[Value], Value, dict[str, Any]]:
    """The operands up to the master copy, the learning rate among them, and the attributes that a group shares."""
    rate = src.tensor("learning_rate", positive=True).like("")
    operands = [
        src.tensor("param"),
        src.tensor("grad"),
        rate,
        src.tensor("moment1"),
        src.tensor("moment2", positive=True),
    ]
    operands += [src.tensor("moment2_max", optional=True, positive=True)]
    operands += [src.tensor(f"beta{i}_pow", positive=True).like("1") for i in (1, 2)] + [
        src.tensor("master", optional=True)
    ]
    options = {"beta1": attribute(0.9, 0.5), "beta2": attribute(0.999, 0.8), "epsilon": attribute(1e-8, 0.1)}
    options |= {name: attribute(False, True) for name in ("multi_precision", "use_global_beta_pow", "amsgrad")}
    return operands, rate, options


@pattern
def adamw_group(
    src: Source, dst: Destination, coeff: float = attribute(0.1), decays: bool = attribute(True, False)
) -> dict[Value, Any]:
    operands, rate, options = _adam(src)
    skip = src.tensor("skip_update", dtype="bool", optional=True).like("1")
    old = src.adamw(*operands, skip, **options, coeff=coeff, with_decay=decays)
    src.group_by(rate, skip, coeff, decays, *options.values(), _kind(src, *operands))
    return dict(zip(old, dst.fused_adam(*operands, skip, **options, weight_decay=coeff, use_adamw=decays)))


@pattern
def adam_group(src: Source, dst: Destination) -> dict[Value, Any]:
    operands, _, options = _adam(src)
    src.group_by(*options.values(), _kind(src, *operands))
    return dict(zip(src.adam(*operands, **options), dst.merged_adam(*operands, **options)))


@pattern
def momentum_group(
    src: Source,
    dst: Destination,
    param: Value = tensor(),
    grad: Value = tensor(),
    velocity: Value = tensor(),
    rate: Value = tensor(),
    master: Value = tensor(optional=True),
) -> dict[Value, Any]:
    operands = [param, grad, velocity, rate.like(""), master]
    shared = {"mu": attribute(0.9, 0.5), "rescale_grad": attribute(1.0, 0.5)}
    shared |= {"use_nesterov": attribute(False, True), "multi_precision": attribute(False, True)}
    options = shared | {"regularization_method": attribute("", "l2_decay"), "regularization_coeff": attribute(0.1, 0.3)}
    src.group_by(*shared.values(), _kind(src, *operands))
    return dict(zip(src.momentum(*operands, **options), dst.merged_momentum(*operands, **options)))


def pack(tensors: list[Symbol] | None) -> Symbol | None:
    return pd.coalesce_tensor(tensors, dtype=tensors[0].dtype, copy_data=True, use_align=False)[1] if tensors else None


def unpack(flat: Symbol | None, like: list[Symbol]) -> list[Symbol] | None:
    parts = flat and pd.split(flat, sections=[math.prod(x.shape) for x in like])
    return [part if x.ndim == 1 else pd.reshape(part, shape=x.shape) for part, x in zip(parts, like)] if parts else None


@pattern
def sgd_group(
    src: Source,
    dst: Destination,
    param: Value = tensor(),
    grad: Value = tensor(),
    rate: Value = tensor(),
    master: Value = tensor(optional=True),
    precise: bool = attribute(False, True),
) -> dict[Value, Any]:
    """Paddle has no list form of sgd, so one runs over flat copies."""
    old = src.sgd(param, rate.like(""), grad, master, multi_precision=precise)
    src.require("a static shape that is not empty", lambda param: min(param.shape, default=1) > 0, param)
    src.group_by(rate, precise, _kind(src, param, grad, master))
    new = dst.sgd(
        dst.compute(pack, param), rate, dst.compute(pack, grad), dst.compute(pack, master), multi_precision=precise
    )
    return {value: dst.compute(unpack, flat, param) for value, flat in zip(old, new)}


@dataclass(frozen=True)
class FuseAdamWPass(PatternPass):
    """Merge AdamW updates that share their settings."""

    name = "fuse-adamw"
    phase, priority = Phase.STAGE, 50
    patterns = (adamw_group,)


@dataclass(frozen=True)
class FuseOptimizerPass(PatternPass):
    """Merge Adam, momentum and SGD updates that share their settings."""

    name = "fuse-optimizer"
    phase, priority = Phase.STAGE, 60
    patterns = (adam_group, momentum_group, sgd_group)
