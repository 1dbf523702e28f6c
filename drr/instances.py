"""Programs that are instances of a pattern's source graph, for checking the pattern."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ..dialects.autodiff import NoGradient, backpropagate
from ..dialects.define.definition import pd
from ..dialects.define.dims import flatten
from ..dialects.define.kinds import DTYPE, checked
from ..dialects.define.signature import REQUIRED, AttrSpec
from ..dialects.errors import ShapeError
from ..dialects.ir.builder import Builder, Symbol
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.program import new_program
from ..dialects.types import DYNAMIC, is_float
from .draws import Choices, open_values
from .graph import ANY, Capture, Either, Input, Outline, Result, SourceOp, Value, origin_of, terms_in
from .language import Pattern
from .shapes import ShapeSpec

_REDRAWS = 8
_OPEN = 5
"""Stands for a size that is declared dynamic, and is its usual value at run time. No other size is a multiple."""
_SIZES = (1, 2, 3, 4, _OPEN, 0)
_SIZE_WEIGHTS = {
    "usual": (0, 1, 1, 1, 0, 0),
    "single": (2, 1, 1, 1, 0, 0),
    "dynamic": (0, 1, 1, 1, 4, 0),
    "empty": (0, 1, 1, 1, 0, 1),
}
_ANY_SHAPE = tuple(map(ShapeSpec.parse, ("rows columns", "columns", "", "rows 1", "1 columns", "depth rows columns")))
_GROUP_SIZE = 3
_CHANNELS_LAST = ("NHWC", "NDHWC")
ONE_SIZE = "one size for all"
"""The choice that makes all sizes equal. Far more shapes then fit each other."""

OPEN_SIZES = "sizes left open"
"""The choice that declares sizes dynamic, so that no type gives a wrong rewrite away."""


class Feed(NamedTuple):
    """An input of an instance. `shape` is the one at run time."""

    shape: tuple[int, ...]
    dtype: str
    is_positive: bool = False
    is_weight: bool = False
    is_index: bool = False

    def shape_with(self, dynamic_size: int | None) -> tuple[int, ...]:
        """Its shape if dynamic sizes are not their usual one."""
        if dynamic_size is None or self.is_weight:
            return self.shape
        return tuple(_at_run_time(size, dynamic_size) for size in self.shape)


@dataclass(frozen=True)
class Instance:
    program: ModuleOp
    feeds: dict[str, Feed]
    gradients: frozenset[str]
    """The fetches that are gradients."""
    edges: frozenset[str]
    """The edge cases that its sizes, dtypes and attributes are."""


class _Sampler:
    """`sizes` is a key of `_SIZE_WEIGHTS`. Other than usual sizes come with other ranks, and with broadcasting."""

    def __init__(self, pattern: Pattern, choices: Choices, dtype: str, sizes: str) -> None:
        self.pattern = pattern
        self.choices = choices
        self.sizes = sizes
        self.member = 0
        """Which match of a group is being built."""
        self.known: dict[Any, Any] = {}
        self.feeds: dict[str, Feed] = {}
        self.tensors: list[Symbol] = []
        self.edges: set[str] = set()
        self.is_retry = False
        attributes = (value for op in pattern.source.ops for value in op.attributes.values())
        open_count = sum(isinstance(value, Capture) and not value.is_closed for value in attributes)
        self.daring = min(0.6, 2 / max(open_count, 1))
        """How often an open attribute leaves its samples. If many did so at once, few instances would be rewritten."""
        self.dtype = choices.pick("dtype", (dtype, _other_float(dtype), "int32"), (1, 0, 0))
        self.one_size = choices.pick(ONE_SIZE, (None, 2, 3, 4, _OPEN), (1, 0, 0, 0, 0))
        self.open_from = choices.pick(OPEN_SIZES, (None, 2, 0), (1, 0, 0))
        """From this dimension on, inputs are declared dynamic."""
        has_layout = any(isinstance(op.attributes.get("data_format"), Capture) for op in pattern.source.ops)
        self.is_channels_last = has_layout and choices.pick("channels last", (False, True), (1, 0))

    def pick(self, key: Hashable, options: Sequence[Any], weights: Sequence[float] | None = None) -> Any:
        return self.choices.pick((self.member, key), options, weights, self.is_retry)

    def setting(self, key: Hashable, options: Sequence[Any], weights: Sequence[float] | None = None) -> Any:
        self.choices.settings.add((self.member, key))
        return self.pick(key, options, weights)

    def shape(self, spec: ShapeSpec, owner: Hashable) -> tuple[int, ...]:
        def size(name: Hashable) -> int:
            return self.one_size or self.pick((owner, name), _SIZES, _SIZE_WEIGHTS[self.sizes])

        def rank() -> int:
            return self.pick("rank", range(4), (0, 1, 1, 0) if self.sizes == "usual" else None)

        return spec.sample(self.known, size, rank, lambda place: self.pick((owner, "is 1", place), (True, False)))

    def feed(self, name: str, feed: Feed, is_filter: bool = False) -> Symbol:
        name = name if name not in self.feeds else f"{name}.{len(self.feeds)}"
        declared = feed.shape if feed.is_weight else _declared(feed.shape)
        if self.open_from is not None and not (feed.is_weight or is_filter):
            declared = tuple(DYNAMIC if size > 1 and at >= self.open_from else size for at, size in enumerate(declared))
        if 0 in declared:
            self.edges.add("empty")
        if DYNAMIC in declared:
            self.edges.add("dynamic")
        self.feeds[name] = feed
        return (pd.parameter if feed.is_weight else pd.data)(name=name, shape=declared, dtype=feed.dtype)

    def get(self, term: Any) -> Any:
        if isinstance(term, list):
            return [self.get(item) for item in term]
        if not isinstance(term, Value):
            return term
        if term not in self.known:
            made = self.make(term)
            self.known[term] = made
        return self.known[term]

    def make(self, term: Value) -> Any:
        if isinstance(term, Either):
            if term.which not in self.known:
                self.known[term.which] = self.pick(term.which, term.which.samples[::-1])
            return self.get(term.options[self.known[term.which]])
        if isinstance(term, Input):
            if term.optional and self.setting((term, "is absent"), (True, False)):
                return None
            if term.is_list:
                return [self.input(term, item) for item in range(self.pick((term, "length"), (1, 2, 3, 4)))]
            return self.input(term)
        assert isinstance(term, Result)
        if term.op not in self.known:
            built = self.build(term.op, term)
            self.known[term.op] = built
        entry = self.known[term.op][term.index]
        if term.item is None:
            return entry
        if not -len(entry) <= term.item < len(entry):
            raise ShapeError(f"{term.op.definition.name} gives only {len(entry)} tensors")
        return entry[term.item]

    def input(self, term: Input, item: int = 0) -> Symbol:
        specs = term.examples or ([term.spec] if term.spec else _ANY_SHAPE)
        weights = None
        if specs is _ANY_SHAPE:
            others = 0 if self.sizes == "usual" else 1 / (len(self.pattern.inputs) + 1)
            weights = [1, *[others] * (len(specs) - 1)]
        shape = self.shape(self.pick((term, item, "shape"), specs, weights), (term, item))
        if term.examples and self.one_size:
            shape = tuple(self.one_size if size > 1 else size for size in shape)
        if term.examples:
            shape = self.altered(shape, (term, item))
        if self.is_channels_last and len(shape) > 3 and not self.is_filter(term):
            shape = (shape[0], *shape[2:], shape[1])
        dtype = term.dtype or self.pick((term, "dtype"), (self.dtype, _other_float(self.dtype)), (1, 0))
        if not term.dtype and dtype == "int32":
            self.edges.add("integer")
        feed = Feed(shape, dtype, term.positive, bool(term.weight), is_index=bool(term.dtype))
        self.tensors.append(self.feed(term.name, feed, self.is_filter(term)))
        return self.tensors[-1]

    def is_filter(self, term: Input) -> bool:
        roles = (zip(op.definition.operands, op.operands) for op in self.pattern.source.ops)
        return any(spec.name == "filter" and operand is term for pairs in roles for spec, operand in pairs)

    def altered(self, shape: tuple[int, ...], owner: Hashable) -> tuple[int, ...]:
        """Now and then, a shape near the one that the pattern's author thought of."""
        others = [shape[1:], (1, *shape), (2, *shape), shape[::-1]]
        others += [(*shape[:axis], size, *shape[axis + 1 :]) for axis in range(len(shape)) for size in (1, 3)]
        weights = [len(others) * len(self.pattern.inputs) / 2, *[self.sizes != "usual"] * len(others)]
        return self.pick((owner, "is altered"), [shape, *others], weights)

    def build(self, op: SourceOp, wanted: Result) -> tuple[Any, ...]:
        """Attributes and sizes that this op is the first to draw are drawn again until they fit its operands."""
        operands = [self.get(operand) for operand in op.operands]
        before = dict(self.known)
        for _ in range(_REDRAWS if self.choices.draw else 0):
            try:
                return self.build_once(op, operands, wanted)
            except ShapeError:
                self.known = dict(before)
                self.is_retry = True
        return self.build_once(op, operands, wanted)

    def build_once(self, op: SourceOp, operands: list[Any], wanted: Result) -> tuple[Any, ...]:
        shape = next((tensor.shape for tensor in flatten(operands) if tensor is not None), ())
        attributes = dict(op.attributes)
        for name, term in op.attributes.items():
            if not isinstance(term, Capture):
                continue
            key = (op, name) if term is ANY else term
            if term is ANY and name == "dtype" and not operands:
                self.known[key] = self.dtype  # a constant, which its readers need in their own dtype
            elif key not in self.known:
                self.known[key] = self.attribute(key, term, op.definition.attribute[name], shape, wanted)
            attributes[name] = self.known[key]
        self.is_retry = False
        made = op.definition(*operands, **attributes)
        if any(attributes[name] == math.inf for name, term in op.attributes.items() if isinstance(term, Capture)):
            self.edges.add("infinite")
        return made if isinstance(made, tuple) else (made,)

    def attribute(self, key: Hashable, term: Capture, spec: AttrSpec, shape: Sequence[int], wanted: Result) -> Any:
        if spec.is_random_key and term.samples in ((), (None,)):
            return len(self.known)
        usual = [checked(spec.kind, spec.name, sample) for sample in term.samples]
        if not usual and spec.kind is DTYPE:
            usual = [self.dtype]
        elif not usual and spec.default is not REQUIRED:
            usual = [spec.default]
        elif not usual and spec.name == "shape" and wanted.spec:
            return _declared(self.shape(wanted.spec, key))
        others = [] if term.is_closed else open_values(spec, usual, shape)
        if not usual and not others:
            raise ShapeError(f"attribute {spec.name} needs samples: write attribute(...)")
        if self.is_channels_last and (layouts := [value for value in (*usual, *others) if value in _CHANNELS_LAST]):
            return layouts[0]
        weights = [(1 - self.daring) / len(usual) for _ in usual] + [self.daring / len(others) for _ in others]
        return self.setting(key, [*usual, *others], weights)

    def outputs(self) -> list[Symbol]:
        """A replaced value that only one spelling has is fetched only if that spelling was drawn."""
        for root in (self.pattern.root, *self.pattern.further_roots):
            self.get(root)
        real = (old for old, new in self.pattern.replacements.items() if not isinstance(new, Outline))
        present = (old for old in real if origin_of(old) in self.known)
        outputs = [tensor for tensor in flatten(map(self.get, present)) if tensor is not None]
        # The engine refuses a rewrite that loses a result, but only if something reads it.
        reads_all = len(outputs) < 2 or self.choices.pick("all results are read", (True, False), (3, 1))
        return outputs if reads_all else outputs[:1]

    def further_members(self, key: Sequence[Any]) -> list[Symbol]:
        shared = set(terms_in(key))
        outputs: list[Symbol] = []
        for member in range(1, _GROUP_SIZE):
            self.member = member
            self.known = {term: value for term, value in self.known.items() if term in shared}
            outputs += self.outputs()
        return outputs

    def gradients(self, out: Symbol, forward: Sequence[DefinedOp]) -> list[Symbol]:
        """Of the first output, for some of the inputs."""
        floats = [x.value for x in self.tensors if is_float(x.dtype)]
        odds = self.pick("odds of being frozen", ((1, 6), (1, 1)))
        sources = [x for at, x in enumerate(floats) if self.pick(("is frozen", at), (True, False), odds) is False]
        if floats and not sources:
            raise ShapeError("every input is frozen")
        shape = tuple(_OPEN if size == DYNAMIC else size for size in out.shape)
        seed = self.feed("out_grad", Feed(shape, out.dtype.name))
        try:
            found = backpropagate(forward, {out.value: seed.value}, sources)
        except NoGradient:
            return []
        return [Symbol(gradient) for gradient in found if gradient is not None]


def _declared(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(DYNAMIC if size and size % _OPEN == 0 else size for size in shape)


def _at_run_time(size: int, actual: int) -> int:
    """With each dynamic factor of the size as `actual`."""
    return actual * _at_run_time(size // _OPEN, actual) if size and size % _OPEN == 0 else size


def _other_float(dtype: str) -> str:
    return "float16" if dtype == "float32" else "float32"


def sample_instance(pattern: Pattern, choices: Choices, dtype: str, sizes: str, with_backward: bool) -> Instance:
    """Raises ShapeError if the spellings, sizes and attributes that were chosen do not fit together."""
    block = Block()
    sampler = _Sampler(pattern, choices, dtype, sizes)
    spells_gradients = any(op.definition.forward for op in pattern.source.ops)
    with Builder(block) as builder:
        outputs = sampler.outputs()
        gradients: list[Symbol] = []
        if pattern.source.group_key is not None:
            outputs += sampler.further_members(pattern.source.group_key)
        elif with_backward and not spells_gradients and is_float(outputs[0].dtype):
            gradients = sampler.gradients(outputs[0], [op for op in builder.ops if isinstance(op, DefinedOp)])
        names = [f"out{index}" for index in range(len(outputs) + len(gradients))]
        for index, output in enumerate([*outputs, *gradients]):
            pd.fetch(output, name=names[index], col=index)
    gradient_names = names if spells_gradients else names[len(outputs) :]
    return Instance(new_program(block), sampler.feeds, frozenset(gradient_names), frozenset(sampler.edges))
