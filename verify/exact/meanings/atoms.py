"""Any other op is a function of which only its dimension relation is known."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from ....dialects.define.call import Call
from ....dialects.define.dims import flatten
from ....dialects.define.kinds import DTYPE, PLACE
from ....dialects.types import DYNAMIC, Meta, is_float, to_dtype
from ..algebra.numbers import Number, exact, is_unknown
from ..algebra.terms import Head, Term, Terms, broadcast

_HINTS = {"infer_flags", "lazy_mode", "min_row_size_to_use_multithread", "vocab_size"}
"""Attributes that no kernel reads."""


def kind_of(dtype: np.dtype) -> str:
    """Dtypes of one kind hold the same numbers, as far as the verifier goes."""
    if is_float(dtype):
        return "complex" if dtype.kind == "c" else "real"
    return "integer" if dtype.kind == "i" and dtype.itemsize >= 4 else dtype.name


def exact_attributes(call: Call) -> dict[str, Any]:
    dtypes = [*(tensor.dtype.name for tensor in call.metas), call.attributes.get("dtype")]
    is_double = "float64" in dtypes or "complex128" in dtypes
    return {
        name: tuple(exact(item, is_double) for item in value) if type(value) is tuple else exact(value, is_double)
        for name, value in call.attributes.items()
    }


class Function:
    """What all uses of one call share."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.relation = call.relation
        self.is_random = bool(call.op.random_keys)

    @cached_property
    def head(self) -> Head:
        call, attributes = self.call, list[Any]()
        for spec, value in zip(call.op.attributes, exact_attributes(call).values()):
            if spec.kind is not PLACE and spec.name not in _HINTS:
                attributes.append(kind_of(to_dtype(value)) if spec.kind is DTYPE and value else value)
        return call.op.name, call.sizes, tuple(kind_of(tensor.dtype) for tensor in call.metas), tuple(attributes)

    @cached_property
    def linear_groups(self) -> Sequence[Sequence[int]]:
        """A factor that all operands of one group have is a factor of every result."""
        call, relation = self.call, self.relation
        if relation is None:
            return ()
        tensors = [*call.metas, *filter(None, relation.result_metas)]
        results_are_real = all(kind_of(tensor.dtype) == "real" for tensor in filter(None, relation.result_metas))
        if not results_are_real or any(tensor.dtype.kind == "c" for tensor in tensors):
            return ()
        if call.op.forward is not None:
            incoming = {f"{spec.name}_grad" for spec in call.op.forward.results}
            names = [spec.name for spec, size in zip(call.op.operands, call.sizes) for _ in range(size)]
            return [group] if (group := [index for index, name in enumerate(names) if name in incoming]) else ()
        return relation.linear if "sum" in relation.commutes else ()

    @cached_property
    def batch_factors(self) -> frozenset[int]:
        """Along these, the op treats each index alike and by itself."""
        relation = self.relation
        if relation is None or self.is_random:
            return frozenset()
        reduced = {factor for pending in relation.pending for factor, _ in pending}
        plain = (index for index, x in enumerate(relation.factors) if not (x.whole or x.aware or x.divides))
        return frozenset(plain) - reduced

    @cached_property
    def is_pointwise(self) -> bool:
        relation = self.relation
        if relation is None or len(relation.results) != 1 or not self.read:
            return False
        out, result = relation.results[0], relation.result_metas[0]
        if out is None or result is None:
            return False
        for factors, tensor in zip((*relation.operands, out), (*self.call.metas, result)):
            aligned = zip(factors[::-1], tensor.shape[::-1], (*out[::-1], *[None] * len(factors)))
            if any(size != 1 and (own != paired or own not in self.batch_factors) for own, size, paired in aligned):
                return False
        return not self.is_random and all(tensor.ndim <= result.ndim for tensor in self.call.metas)

    @cached_property
    def read(self) -> list[int]:
        return [index for index in range(len(self.call.metas)) if index not in self.call.shape_only]

    def results(
        self, terms: Terms, operands: Sequence[Term], declared: Sequence[Meta | None], moment: Head
    ) -> list[Term | None]:
        """`moment` tells the draws of one iteration of a loop from another's."""
        operands = list(operands)
        common: Number = 1
        for group in self.linear_groups:
            first = next((operands[index].scale for index in group if operands[index].scale), 0)
            common *= first
            for index in group if first else ():
                operands[index] = operands[index].over(first)
        if self.is_pointwise:
            found = [self._pointwise(terms, operands)]
        else:
            found = self._general(terms, operands, declared, moment if self.is_random else ())
        return [x and (x.times(common) if common else terms.constant(0, x.shape)) for x in found]

    def _pointwise(self, terms: Terms, operands: Sequence[Term]) -> Term:
        assert self.relation and (result := self.relation.result_metas[0])
        shape = broadcast(*(x.shape for x in operands))
        read = [operands[index] for index in self.read]
        if not is_float(result.dtype) and all(x.is_uniform and not is_unknown(x.scale) for x in operands):
            return terms.constant(self._computed(operands), shape)
        if self.call.op.commutative:
            read.sort(key=lambda x: (x.node.number, x.scale))
        return terms.pointwise(self.head, read).stretched(shape)

    def _computed(self, operands: Sequence[Term]) -> int:
        """Counters and flags are known, step by step."""
        call, arrays = self.call, list[np.ndarray]()
        for x, tensor in zip(operands, call.metas):
            value = float(x.scale) if isinstance(x.scale, Fraction) or is_float(tensor.dtype) else x.scale
            arrays.append(np.full((1,) * tensor.ndim, value, np.float64 if is_float(tensor.dtype) else tensor.dtype))
        with np.errstate(all="ignore"):
            return int(next(flatten(call.op.run(call.nest(arrays), call.attributes))).item())

    def _general(
        self, terms: Terms, operands: Sequence[Term], declared: Sequence[Meta | None], moment: Head
    ) -> list[Term | None]:
        """Along a batch factor in which every operand repeats itself, so do the results."""
        relation = self.relation
        labels = relation.operands if relation else [(None,) * len(x.shape) for x in operands]
        sizes: dict[int | None, int] = {}
        repeated = set(self.batch_factors)
        for x, factors in zip(operands, labels):
            sizes.update(zip(factors, x.shape))
            repeated -= {factor for factor, stored in zip(factors, x.stored) if stored != 1}
        repeated &= sizes.keys()
        narrow = [
            x.stretched([1 if factor in repeated else size for factor, size in zip(factors, x.shape)])
            for x, factors in zip(operands, labels)
        ]

        head = (*self.head, moment)
        found: list[Term | None] = []
        for index, tensor in enumerate(relation.result_metas if relation else declared):
            if tensor is None:
                found.append(None)
                continue
            factors = (relation and relation.results[index]) or (None,) * tensor.ndim
            shape = list(tensor.shape)
            for dim, factor in enumerate(factors):
                if shape[dim] == DYNAMIC:
                    is_copied = relation and factor in sizes and not relation.factors[factor or 0].divides
                    name = (head, tuple(narrow), factor if relation else (index, dim))
                    shape[dim] = sizes[factor] if is_copied else terms.size(name)
            stored = [1 if factor in repeated else size for factor, size in zip(factors, shape)]
            found.append(terms.atom((*head, index), narrow, stored).stretched(shape))
        return found
