"""Initial values of parameters, as in `paddle.nn.initializer`. Any function of a shape and a generator is one too."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

__all__ = [
    "Assign",
    "Constant",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]

Shape = tuple[int, ...]
Initializer = Callable[[Shape, np.random.Generator], ArrayLike]


def _fans(shape: Shape) -> tuple[int, int]:
    """A matrix is [in, out], and a filter [out, in, ...]."""
    if len(shape) <= 2:
        return (max(shape[0], 1), max(shape[-1], 1)) if shape else (1, 1)
    window = math.prod(shape[2:])
    return max(shape[1] * window, 1), max(shape[0] * window, 1)


@dataclass(frozen=True)
class Constant:
    """One number everywhere."""

    value: float = 0.0

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return self.value


@dataclass(frozen=True)
class Assign:
    """A given array."""

    value: ArrayLike

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return self.value


@dataclass(frozen=True)
class Normal:
    """Normally distributed numbers."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return generator.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Uniform:
    """Numbers drawn evenly from a range."""

    low: float = -1.0
    high: float = 1.0

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return generator.uniform(self.low, self.high, shape)


class XavierNormal:
    """Normal, with variance 2 / (fan in + fan out)."""

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return generator.normal(0, math.sqrt(2 / sum(_fans(shape))), shape)


class XavierUniform:
    """Uniform, with variance 2 / (fan in + fan out)."""

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return generator.uniform(-1, 1, shape) * math.sqrt(6 / sum(_fans(shape)))


class KaimingNormal:
    """Normal, with variance 2 / fan in."""

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return generator.normal(0, math.sqrt(2 / _fans(shape)[0]), shape)


class KaimingUniform:
    """Uniform, with variance 2 / fan in."""

    def __call__(self, shape: Shape, generator: np.random.Generator) -> ArrayLike:
        return generator.uniform(-1, 1, shape) * math.sqrt(6 / _fans(shape)[0])
