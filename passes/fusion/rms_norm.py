"""A root mean square norm that is spelled out becomes one op."""

from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import as_dtype
from ...dialects.types import is_float
from ...drr import Destination, Source, Value, attribute, one_of, pattern, tensor
from .base import TransformerFusion
from .masks import constant_of
from .spellings import Casts


def _power(src: Source, x: Value, exponent: float) -> Value:
    return src.either(src.pow(x, y=exponent), src.elementwise_pow(x, src.constant(exponent)))


def _normalized(x: Symbol, weight: Symbol | None, epsilon: float, out: Symbol) -> Symbol:
    """The kernel reads x and the weight in one dtype, and always needs a weight."""
    dtype = max((tensor.dtype for tensor in (out, x, weight) if tensor), key=lambda dtype: dtype.itemsize)
    weight = as_dtype(weight, dtype) if weight else pd.full(shape=x.shape[-1:], value=1, dtype=dtype)
    normalized, _ = pd.rms_norm(as_dtype(x, dtype), weight, normalized_shape=x.shape[-1:], epsilon=epsilon)
    return as_dtype(normalized, out.dtype)


@pattern
def rms_norm(
    src: Source,
    dst: Destination,
    x: Value = tensor("... n"),
    weight: Value = tensor("n"),
    epsilon: float = attribute(1e-6, 0.1),
    axis: tuple[int, ...] = attribute((-1,)),
) -> dict[Value, Any]:
    casts = Casts(src)
    wide = casts.optional(x)
    squares = src.either(src.square(wide), _power(src, wide, 2.0), wide * wide)
    mean = src.mean(casts.optional(squares), axis=axis, keepdim=True)
    shifted = src.either(
        src.scale(mean, bias=epsilon, bias_after_scale=one_of(True, False)), mean + src.constant(epsilon)
    )
    root, one = src.sqrt(shifted), src.tensor("one").like("1")
    inverse = src.either(
        src.rsqrt(casts.optional(shifted)), _power(src, shifted, -0.5), src.reciprocal(root), one / root
    )
    again = src.either(wide, casts.optional(x))
    unit = src.either(again * casts.optional(inverse), again / casts.optional(root)).shaped("... n")
    weighted = src.optional(casts.optional(unit) * casts.optional(weight), unit)
    out = casts.optional(weighted)

    src.require("a mean over the last dimension", lambda x, axis: axis in ((-1,), (x.ndim - 1,)), x, axis)
    src.require("floats of a static width", lambda x: is_float(x.dtype) and x.shape[-1] > 0, x)
    src.require("1 over the root", lambda one: one is None or constant_of(one) == 1, one)
    src.require("a positive epsilon", lambda epsilon: epsilon > 0, epsilon)
    src.differs_on("large", "in 16 bits the squares no longer overflow")
    casts.require_no_narrower_than(x, weight, out)
    return {out: dst.compute(_normalized, x, weight, epsilon, out)}


@dataclass(frozen=True)
class FuseRmsNormPass(TransformerFusion):
    """Fuse a root mean square norm and its weight."""

    name = "fuse-rms-norm"
    priority = 44
    patterns = (rms_norm,)
