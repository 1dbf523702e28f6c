"""The choices that make an instance of a pattern, and what an attribute may be where the pattern leaves it open."""

import itertools
import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..dialects.define.kinds import BOOL, DTYPE, TEXT, FloatKind, IntKind, ListKind
from ..dialects.define.signature import REQUIRED, AttrSpec

_T = TypeVar("_T")

_REDRAWN_ON_RETRY = 0.4
_WORDS = (
    ("NCHW", "NHWC"),
    ("NCDHW", "NDHWC"),
    ("EXPLICIT", "SAME", "VALID"),
    ("upscale_in_train", "downgrade_in_infer"),
    ("max", "avg"),
    ("mean", "sum", "none"),
    ("relu", "gelu"),
    ("constant", "reflect", "replicate", "circular"),
    ("zeros", "border", "reflection"),
    ("bilinear", "nearest"),
    ("assign", "add", "mul"),
    ("L", "U"),
)
"""A text attribute may be any word that stands here beside one that it is known to take."""
_FRACTIONS = ("p", "rate", "prob", "probability", "momentum", "mu", "beta1", "beta2", "rho")
"""The last words of the names of attributes that lie between 0 and 1."""


class Choices:
    """Each choice has a key and options, the simplest first.

    Without `draw`, it repeats those that were `taken`, and is else simplest. With both, it draws a share of them again,
    `redrawn`. Those that are `fixed` are never drawn.
    """

    def __init__(
        self,
        draw: random.Random | None = None,
        taken: Mapping[Hashable, int] = {},
        fixed: Mapping[Hashable, int] = {},
        redrawn: float = 0.15,
    ) -> None:
        self.draw = draw
        self._given = {**taken, **fixed}
        self._fixed = fixed
        self._redrawn = redrawn
        self.taken: dict[Hashable, int] = {}
        self.counts: dict[Hashable, int] = {}
        """How many options each choice had."""
        self.settings: set[Hashable] = set()
        """The choices of attributes and of optional inputs, which often change no result."""

    def pick(
        self, key: Hashable, options: Sequence[_T], weights: Sequence[float] | None = None, is_retry: bool = False
    ) -> _T:
        """`is_retry` says that what was picked for an op did not fit it."""
        redrawn = _REDRAWN_ON_RETRY if is_retry else self._redrawn
        if self.draw is None or key in self._fixed or (key in self._given and self.draw.random() >= redrawn):
            index = min(self._given.get(key, 0), len(options) - 1)
        else:
            (index,) = self.draw.choices(range(len(options)), weights)
        self.taken[key] = index
        self.counts[key] = len(options)
        return options[index]


def open_values(spec: AttrSpec, known: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    """Values to try beside the `known` ones, for an op whose first operand has this shape. Some will not fit it."""
    usual = [*known] if spec.default is REQUIRED else [*known, spec.default]
    return [value for value in dict.fromkeys(_candidates(spec, usual, shape)) if value not in known]


def _candidates(spec: AttrSpec, usual: Sequence[Any], shape: Sequence[int]) -> Sequence[Any]:
    kind = spec.kind
    if kind is BOOL:
        return [False, True]
    if kind is DTYPE:
        return ["float32", "float64", "float16", "int32", "bool"]
    if kind is TEXT and spec.name == "equation":
        return [near for equation in usual for near in _equations_near(equation)]
    if kind is TEXT:
        return [word for words in _WORDS if any(value in words for value in usual) for word in words]
    if isinstance(kind, FloatKind):
        return _numbers(spec.name)
    if isinstance(kind, IntKind):
        is_axis = "axis" in spec.name or "dim" in spec.name or any(value < 0 for value in usual)
        return range(-len(shape), len(shape)) if is_axis else [0, 1, 2, 3]
    if isinstance(kind, ListKind) and isinstance(kind.item, IntKind):
        return _lists(spec.name, usual, shape)
    return []


def _numbers(name: str) -> list[float]:
    if "eps" in name:
        return [0.5, 1e-3, 1e-8]
    if name.rpartition("_")[2] in _FRACTIONS:
        return [0.0, 1.0, 0.25, 0.75]
    return [0.0, 1.0, -1.0, 0.5, 2.5, -0.25, 30.0, math.inf]


def _equations_near(equation: str) -> Iterator[str]:
    """With two neighbouring letters swapped, or a letter left out or replaced by the one before it."""
    for at, letter in enumerate(equation):
        if not letter.isalpha():
            continue
        before, after = equation[:at], equation[at + 1 :]
        yield before + after
        if before[-1:].isalpha():
            yield before[:-1] + letter + before[-1] + after
            yield before + before[-1] + after


def _lists(name: str, usual: Sequence[Any], shape: Sequence[int]) -> list[tuple[int, ...]]:
    rank = len(shape)
    if name == "perm":
        return list(itertools.islice(itertools.permutations(range(rank)), 120))
    if "axis" in name or "axes" in name or name == "dims":
        return [(), *((axis,) for axis in range(-rank, rank + 1)), *itertools.combinations(range(rank), 2)]
    if name == "shape":
        return [(-1,), (math.prod(shape),), tuple(shape), tuple(shape[::-1]), (1, *shape), (0, -1), (-1, *shape[-1:])]
    lengths = {len(value) for value in usual if value} or {1, rank}
    lowest = 1 if name in ("strides", "dilations", "kernel_size") else 0
    evens = [(number,) * length for length in lengths for number in range(lowest, 3)]
    return [*evens, *((*value[:-1], value[-1] + 1) for value in evens if value)]
