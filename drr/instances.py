"""Random programs that are instances of a pattern's source graph, for checking the pattern."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ..dialects.autodiff import NoGradient, backpropagate
from ..dialects.define.definition import pd
from ..dialects.define.dims import flatten
from ..dialects.define.kinds import DTYPE
from ..dialects.define.signature import REQUIRED
from ..dialects.errors import ShapeError
from ..dialects.ir.builder import Builder, Symbol
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.program import new_program
from ..dialects.types import is_float, to_dtype
from .graph import ANY, Capture, Either, Input, Outline, Result, SourceOp, Value, origin_of, terms_in
from .language import Pattern
from .shapes import ShapeSpec

_REDRAWS = 8
_MATRIX = ShapeSpec(("rows", "columns"))


@dataclass(frozen=True)
class Instance:
    program: ModuleOp
    inputs: dict[str, np.ndarray]


class _Sampler:
    def __init__(self, draw: random.Random, dtype: str) -> None:
        self.draw = draw
        self.dtype = dtype
        self.rng = np.random.default_rng(draw.getrandbits(64))
        self.known: dict[Any, Any] = {}
        self.inputs: dict[str, np.ndarray] = {}
        self.tensors: list[Symbol] = []

    def data(self, name: str, shape: tuple[int, ...], dtype: str, positive: bool = False) -> Symbol:
        name = name if name not in self.inputs else f"{name}.{len(self.inputs)}"
        if positive:
            values = self.rng.uniform(0.2, 0.9, shape)
        elif is_float(to_dtype(dtype)):
            values = self.rng.standard_normal(shape)
        else:
            values = self.rng.integers(2, size=shape)
        self.inputs[name] = np.asarray(values).astype(dtype)
        return pd.data(name=name, shape=shape, dtype=dtype)

    def get(self, term: Any) -> Any:
        if isinstance(term, list):
            return [self.get(item) for item in term]
        if not isinstance(term, Value | Capture):
            return term
        if term not in self.known:
            made = self.make(term)
            self.known[term] = made
        return self.known[term]

    def make(self, term: Value | Capture) -> Any:
        if isinstance(term, Capture):
            return self.draw.choice(term.samples) if term.samples else ANY
        if isinstance(term, Either):
            return self.get(term.options[self.get(term.which)])
        if isinstance(term, Input):
            if term.optional and self.draw.random() < 0.5:
                return None
            specs = term.examples or [term.spec or _MATRIX]
            shape = self.draw.choice(specs).sample(self.known, self.draw)
            self.tensors.append(self.data(term.name, shape, term.dtype or self.dtype, term.positive))
            return self.tensors[-1]
        assert isinstance(term, Result)
        if term.op not in self.known:
            built = self.build(term.op, term)
            self.known[term.op] = built
        entry = self.known[term.op][term.index]
        return entry if term.item is None else entry[term.item]

    def build(self, op: SourceOp, wanted: Result) -> tuple[Any, ...]:
        """Attributes and sizes that this op is the first to draw are drawn again until they fit its operands."""
        operands = [self.get(operand) for operand in op.operands]
        before = dict(self.known)
        for _ in range(_REDRAWS):
            try:
                return self.build_once(op, operands, wanted)
            except ShapeError:
                self.known = dict(before)
        return self.build_once(op, operands, wanted)

    def build_once(self, op: SourceOp, operands: list[Any], wanted: Result) -> tuple[Any, ...]:
        attributes = {name: self.get(value) for name, value in op.attributes.items()}
        for name in [name for name, value in attributes.items() if value is ANY]:
            spec = op.definition.attribute[name]
            if spec.kind is DTYPE:
                attributes[name] = self.dtype
            elif spec.default is REQUIRED and wanted.spec:
                attributes[name] = wanted.spec.sample(self.known, self.draw)
            else:
                del attributes[name]
        made = op.definition(*operands, **attributes)
        return made if isinstance(made, tuple) else (made,)

    def outputs(self, pattern: Pattern) -> list[Symbol]:
        """A replaced value that only one spelling has is fetched only if that spelling was drawn."""
        for root in (pattern.root, *pattern.further_roots):
            self.get(root)
        real = (old for old, new in pattern.replacements.items() if not isinstance(new, Outline))
        present = (old for old in real if origin_of(old) in self.known)
        return [tensor for tensor in flatten(map(self.get, present)) if tensor is not None]


def sample_instance(pattern: Pattern, draw: random.Random, dtype: str, with_backward: bool) -> Instance:
    """Raises ShapeError if the spellings, sizes and attributes that were drawn do not fit together."""
    block = Block()
    sampler = _Sampler(draw, dtype)
    spells_gradients = any(op.definition.forward for op in pattern.source.ops)
    with Builder(block) as builder:
        outputs = sampler.outputs(pattern)
        if (key := pattern.source.group_key) is not None:
            for _ in range(2):
                shared = set(terms_in(key))
                sampler.known = {term: value for term, value in sampler.known.items() if term in shared}
                outputs += sampler.outputs(pattern)
        elif with_backward and not spells_gradients and is_float(outputs[0].dtype):
            forward = [op for op in builder.ops if isinstance(op, DefinedOp)]
            seed = sampler.data("out_grad", outputs[0].shape, outputs[0].dtype.name)
            sources = [x.value for x in sampler.tensors if is_float(x.dtype) and draw.random() < 0.85]
            try:
                gradients = backpropagate(forward, {outputs[0].value: seed.value}, sources)
            except NoGradient:
                return sample_instance(pattern, draw, dtype, with_backward=False)
            outputs += [Symbol(gradient) for gradient in gradients if gradient is not None]
        for index, output in enumerate(outputs):
            pd.fetch(output, name=f"out{index}", col=index)
    return Instance(new_program(block), sampler.inputs)
