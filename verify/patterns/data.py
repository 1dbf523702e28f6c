"""The data on which a pattern is tried: ordinary numbers, and the ones that expose a careless rewrite."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.define.dims import flatten
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import finfo, is_float, to_dtype
from ...drr.instances import Feed

Tensors = dict[str, np.ndarray]
Shape = tuple[int, ...]

_LARGE = (10.0, 200.0, 1e4, 1e9, 1e25)
_TINY = (1e-2, 1e-3, 1e-5, 1e-10, 1e-25)
_AROUND = (1.0, 1.0, 0.99, 1.01, 0.5, 2.0, -1.0)
"""Multiples of a constant that an op holds."""
_MOST_CONSTANTS = 3
_MOST_INTEGER = 9


@dataclass(frozen=True)
class Case:
    """A kind of data. `edge` is its name in `src.differs_on`, if it has one."""

    words: str
    edge: str | None
    draw: Callable[[np.random.Generator, Shape], np.ndarray]
    size: float = 1.0
    """Of its numbers."""
    dynamic_size: int | None = None

    def inputs(self, feeds: Mapping[str, Feed], rng: np.random.Generator) -> Tensors:
        """All inputs are of this kind, or one is, or some are. The others are ordinary."""
        names = [name for name, feed in feeds.items() if not (feed.is_weight and self.edge == "infinite")]
        count = rng.choice([len(names), len(names), 1, int(rng.integers(len(names) + 1)) or 1])
        chosen = set(rng.permutation(names)[:count])
        sized = {name: feed._replace(shape=feed.shape_with(self.dynamic_size)) for name, feed in feeds.items()}
        return {name: _drawn(self if name in chosen else ORDINARY, feed, rng) for name, feed in sized.items()}


def _drawn(case: Case, feed: Feed, rng: np.random.Generator) -> np.ndarray:
    dtype = to_dtype(feed.dtype)
    if not is_float(dtype):
        low, high = (0, 1) if feed.is_index or dtype.kind != "i" else (-_MOST_INTEGER, _MOST_INTEGER)
        return np.asarray(rng.integers(1 if feed.is_positive else low, high + 1, feed.shape)).astype(dtype)
    with np.errstate(all="ignore"):
        values = np.asarray(case.draw(rng, feed.shape))
        if feed.is_positive:
            usual = rng.uniform(0.2, 0.9, feed.shape)
            values = usual if case is ORDINARY else np.where(values.astype(dtype) == 0, usual, np.abs(values))
        return np.asarray(values).astype(dtype)


def _normal(rng: np.random.Generator, shape: Shape, size: float = 1.0) -> np.ndarray:
    return rng.standard_normal(shape) * size


def _among(rng: np.random.Generator, shape: Shape, values: Sequence[float], share: float = 1.0) -> np.ndarray:
    return np.where(rng.random(shape) < share, rng.choice(values, shape), _normal(rng, shape))


ORDINARY = Case("ordinary data", None, _normal)
OTHER_SIZES = tuple(Case(f"dynamic sizes of {size}", "dynamic", _normal, dynamic_size=size) for size in (1, 2))
"""One that broadcasts, and one that has halves."""
_FIXED = (
    Case("zeros", "zero", partial(_among, values=[0.0], share=0.5)),
    Case("zeros", "zero", partial(_among, values=[0.0])),
    Case("tied values", "tied", partial(_among, values=[1.0, 1.0, -1.0, 2.0])),
    Case("infinite values", "infinite", partial(_among, values=[np.inf, -np.inf], share=0.25)),
)


def constants_in(*programs: ModuleOp) -> list[float]:
    """The finite numbers other than 0 that ops hold as attributes."""
    ops = (op for program in programs for op in program.walk() if isinstance(op, DefinedOp))
    held = flatten(value for op in ops for value in op.call.attributes.values())
    return sorted({value for value in held if isinstance(value, float) and value and np.isfinite(value)})


def _around(constant: float, excused: Container[str]) -> Case:
    size = abs(constant)
    edge = "large" if size >= _LARGE[0] else "tiny" if size <= _TINY[0] else None
    if "tied" in excused:
        return Case(f"values around {constant:.7g}", edge, partial(_normal, size=size), size)
    values = [constant * factor for factor in _AROUND]
    return Case(f"values around {constant:.7g}", edge or "tied", partial(_among, values=values), size)


def cases(constants: Sequence[float], dtype: str, turn: int, excused: Container[str]) -> Iterator[Case]:
    """One of each kind that is not `excused`. Successive turns take the other sizes and constants."""
    limits = finfo(dtype) if is_float(to_dtype(dtype)) else finfo("float32")
    found = [ORDINARY, *_FIXED]
    for edge, sizes in (("large", _LARGE), ("tiny", _TINY)):
        held = [size for size in sizes if float(limits.tiny) * 10 < size < float(limits.max) / 100]
        size = held[turn % len(held)]
        found.append(Case(f"{edge} values", edge, partial(_normal, size=size), size))
    for index in range(min(len(constants), _MOST_CONSTANTS)):
        constant = constants[(turn * _MOST_CONSTANTS + index) % len(constants)]
        if abs(constant) < float(limits.max) / 2:
            found.append(_around(constant, excused))
    return (case for case in found if case.edge is None or case.edge not in excused)
