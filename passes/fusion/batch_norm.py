"""A training-mode batch norm takes in the relu after it, and a shortcut."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...drr import ANY, Destination, Source, Value, attribute, pattern, tensor
from .base import GraphFusion

LAYOUTS = ("NCHW", "NHWC")


class Norm(NamedTuple):
    """A matched batch norm, with its operands in the order of the fused ops."""

    out: Any
    statistics: list[Any]
    vectors: list[Any]
    options: dict[str, Any]


def training_norm(src: Source, x: Value, layout: Any, name: str = "") -> Norm:
    vectors = [src.tensor(f"{name}{role}", positive=True).like("c") for role in ("scale", "bias", "mean", "variance")]
    options = {"momentum": attribute(0.9, 0.5), "epsilon": attribute(1e-5, 0.1), "data_format": layout}
    out, *statistics = src.batch_norm(x, *vectors[2:], *vectors[:2], **options, trainable_statistics=ANY)
    return Norm(out, statistics, vectors, options)


@pattern
def batch_norm_relu(
    src: Source, dst: Destination, x: Value = tensor(), layout: str = attribute(*LAYOUTS)
) -> dict[Value, Any]:
    norm = training_norm(src, x.like("_ c _ c"), layout)
    return dict(zip([src.relu(norm.out), *norm.statistics], dst.fused_batch_norm_act(x, *norm.vectors, **norm.options)))


@pattern
def batch_norm_add_relu(
    src: Source, dst: Destination, x: Value = tensor(), z: Value = tensor(), layout: str = attribute(*LAYOUTS)
) -> dict[Value, Any]:
    norm = training_norm(src, x.like("n c h c"), layout)
    out = src.relu(norm.out + z.like("n c h c"))
    src.require("a shortcut of the same type as x", lambda x, z: (x.shape, x.dtype) == (z.shape, z.dtype), x, z)
    return dict(zip([out, *norm.statistics], dst.fused_bn_add_activation(x, z, *norm.vectors, **norm.options)))


@dataclass(frozen=True)
class FuseBatchNormActPass(GraphFusion):
    """Fuse a training-mode batch norm and a relu."""

    name = "fuse-bn-act"
    priority = 40
    patterns = (batch_norm_relu,)


@dataclass(frozen=True)
class FuseBatchNormAddActPass(GraphFusion):
    """Fuse a training-mode batch norm, a shortcut and a relu."""

    name = "fuse-bn-add-act"
    priority = 30
    patterns = (batch_norm_add_relu,)
