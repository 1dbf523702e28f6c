"""The names of Paddle's sharding rules, as calls of our ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...dialects.define.definition import Op, pd
from ...dialects.errors import PirkitError, require

Adapter = Callable[[Sequence[Any], dict[str, Any]], tuple[Op, dict[str, Any]]]
"""From a question's inputs and attributes to the op that answers it, and that op's attributes."""


@dataclass(frozen=True)
class Alias:
    """`renamed` gives our name of an attribute, or None if it has no bearing. `defaults` fills in what is left out."""

    op: Op
    renamed: Mapping[str, str | None] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    adapt: Adapter | None = None
    keeps_partial: bool = True
    least_shard: float = 0
    """An `aware` dimension is split only into shards of at least this size."""

    def translate(self, inputs: Sequence[Any], given: Mapping[str, Any]) -> tuple[Op, dict[str, Any]]:
        attributes = dict(self.defaults)
        for key, value in given.items():
            if name := self.renamed.get(key, key):
                attributes[name] = value
        if self.adapt:
            return self.adapt(inputs, attributes)
        return self.op, attributes


ALIASES: dict[str, Alias] = {}


def alias_rule(name: str, op: Op, **renamed: str) -> None:
    """Let `get_rule(name)` answer for `op`. Each keyword is an attribute's name there, and its value the op's."""
    if name in ALIASES:
        raise PirkitError(f"the rule name {name!r} already stands for {ALIASES[name].op.name}")
    ALIASES[name] = Alias(op, renamed)


def _define(names: str, op: Op, renamed: Mapping[str, str | None] | None = None, **options: Any) -> None:
    ALIASES.update(dict.fromkeys(names.split(), Alias(op, renamed or {}, **options)))


for _old, _op in {
    "elementwise_add": pd.add,
    "elementwise_mul": pd.multiply,
    "elementwise_div": pd.divide,
    "reshape2": pd.reshape,
    "transpose2": pd.transpose,
    "unsqueeze2": pd.unsqueeze,
    "expand_as_v2": pd.expand_as,
    "lookup_table_v2": pd.embedding,
    "softmax_with_cross_entropy": pd.cross_entropy_with_softmax,
    "fused_rms_norm": pd.fused_rms_norm_ext,
}.items():
    _define(_old, _op)

# These answers hold for any element-wise function, so they stand on ops that are linear in nothing.
_define("elementwise_unary", pd.sign)
_define("elementwise_binary", pd.heaviside)
_define("assign", pd.assign, keeps_partial=False)
_define("scale", pd.scale, defaults={"bias": 1.0})
_define("clip", pd.clip, defaults={"min": 0.0, "max": 0.0})

_KEEP = {"keep_dim": "keepdim"}
for _op in (pd.sum, pd.max, pd.min, pd.amax, pd.amin, pd.prod, pd.all, pd.any):
    _define(_op.short_name, _op, _KEEP)
_define("reduce_sum", pd.sum, _KEEP)
_define("reduce_max", pd.max, _KEEP)
_define("p_norm", pd.p_norm, {"keepdims": "keepdim"})
_define("logsumexp", pd.logsumexp, {"keepdims": "keepdim"})
_define("matmul matmul_v2", pd.matmul, {"trans_x": "transpose_x", "trans_y": "transpose_y"})
_define("flash_attention", pd.flash_attn, {"return_softmax": None}, defaults={"return_softmax": True})
_define("group_norm", pd.group_norm, defaults={"groups": 1})
for _op in (pd.c_softmax_with_cross_entropy, pd.c_softmax_with_multi_label_cross_entropy):
    _define(_op.short_name, _op, dict.fromkeys(("ring_id", "rank", "nranks")))

# An answer cannot say that an attribute must change, as it must for split groups or for a shard of size 1.
_define("squeeze", pd.squeeze, least_shard=2)
for _op in (pd.conv2d, pd.conv3d, pd.depthwise_conv2d, pd.conv2d_transpose):
    _define(_op.short_name, _op, least_shard=math.inf)

_REDUCE_TYPES = (pd.sum, pd.max, pd.min, pd.prod, pd.mean, pd.any, pd.all)


def _reduce_base(inputs: Sequence[Any], attributes: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    kind = attributes.pop("reduce_type", 0)
    require(kind in range(len(_REDUCE_TYPES)), f"there is no reduce_type {kind!r}")
    return _REDUCE_TYPES[kind], attributes


def _sum_of_squares(inputs: Sequence[Any], attributes: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    """Paddle's rule takes a reduction's attributes, which its op lacks."""
    return pd.sum if attributes else pd.squared_l2_norm, attributes


def _triangle(inputs: Sequence[Any], attributes: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    return pd.tril if attributes.pop("lower", False) else pd.triu, attributes


def _instance_norm(inputs: Sequence[Any], attributes: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    """Paddle's rule places the statistics as [batch, channels], though its op flattens them."""
    shape = inputs[0].shape if inputs and inputs[0] else ()
    channels = shape[1] if len(shape) > 1 else 1
    return pd.group_norm, {**attributes, "groups": max(channels, 1)}


_define("reduce_base", pd.sum, _KEEP, adapt=_reduce_base)
_define("tril_triu", pd.triu, adapt=_triangle)
_define("instance_norm", pd.instance_norm, adapt=_instance_norm)
_define("squared_l2_norm", pd.squared_l2_norm, _KEEP, adapt=_sum_of_squares, keeps_partial=False)
