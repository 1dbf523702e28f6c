"""What may change the gradients before an update: clipping, and then weight decay."""

from dataclasses import dataclass

import numpy as np

from ...dialects.define.definition import pd
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import as_dtype, widen
from ..objects.handles import users_line


class GradientClip:
    def _clipped(self, gradients: list[Symbol]) -> list[Symbol]:
        raise NotImplementedError


@dataclass(frozen=True)
class _ByNorm(GradientClip):
    clip_norm: float

    def __post_init__(self) -> None:
        if not self.clip_norm > 0:
            raise PirkitError(f"{users_line()}: clip_norm must be positive, not {self.clip_norm!r}")


class ClipGradByGlobalNorm(_ByNorm):
    """Scale all the gradients by one factor, so that their joint norm is at most `clip_norm`."""

    def _clipped(self, gradients: list[Symbol]) -> list[Symbol]:
        squares = [pd.squared_l2_norm(widen(gradient)) for gradient in gradients]
        dtype = np.result_type(*{square.dtype for square in squares})
        norm = pd.sqrt(pd.sum(pd.stack([as_dtype(square, dtype) for square in squares])))
        limit = pd.full(shape=(), value=self.clip_norm, dtype=dtype)
        factor = limit / pd.maximum(norm, limit)
        factors = {own: as_dtype(factor, own) for own in dict.fromkeys(gradient.dtype for gradient in gradients)}
        return [gradient * factors[gradient.dtype] for gradient in gradients]


class ClipGradByNorm(_ByNorm):
    """Scale each gradient so that its own norm is at most `clip_norm`."""

    def _clipped(self, gradients: list[Symbol]) -> list[Symbol]:
        return [pd.clip_by_norm(gradient, max_norm=self.clip_norm) for gradient in gradients]


class ClipGradByValue(GradientClip):
    """Keep each element between `min`, by default `-max`, and `max`."""

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max, self.min = max, -max if min is None else min
        if not self.min <= self.max:
            raise PirkitError(f"{users_line()}: the range from {self.min} to {self.max} is empty")

    def _clipped(self, gradients: list[Symbol]) -> list[Symbol]:
        return [pd.clip(gradient, min=self.min, max=self.max) for gradient in gradients]


@dataclass(frozen=True)
class L2Decay:
    """Add `coeff` times the parameter to its gradient. A number given as `weight_decay` means this."""

    coeff: float = 0.0

    def _term(self, parameter: Symbol) -> Symbol:
        return pd.scale(parameter, scale=self.coeff)


@dataclass(frozen=True)
class L1Decay:
    """Add `coeff` times the parameter's sign to its gradient."""

    coeff: float = 0.0

    def _term(self, parameter: Symbol) -> Symbol:
        return pd.scale(pd.sign(parameter), scale=self.coeff)
