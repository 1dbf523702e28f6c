"""The sizes of a whole program's dynamic dimensions, as products of a number and of unknowns such as the batch size.

Shape arithmetic is followed too, so the target of a reshape is known even where the program computes it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects.define.definition import AT_RUN_TIME, pd
from ...dialects.define.relation import Relation
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import DYNAMIC, meta_of, meta_of_type, product

Unknown = tuple[int, ...]
"""Dynamic sizes are numbered as they appear. Several numbers stand for the size that those broadcast to."""


class Size(NamedTuple):
    number: int
    unknowns: tuple[Unknown, ...] = ()
    """Sorted."""

    @staticmethod
    def product(sizes: Iterable[Size]) -> Size:
        sizes = list(sizes)
        number = math.prod(size.number for size in sizes)
        unknowns = sorted(unknown for size in sizes for unknown in size.unknowns)
        return Size(number, tuple(unknowns) if number else ())

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if it is a whole number whatever the unknowns are."""
        mine, theirs = Counter(self.unknowns), Counter(divisor.unknowns)
        if not divisor.number or self.number % divisor.number or theirs - mine:
            return None
        return Size(self.number // divisor.number, tuple(sorted((mine - theirs).elements())))

    @property
    def is_unknown(self) -> bool:
        """Whether it is one unknown, and no multiple of it."""
        return self.number == 1 and len(self.unknowns) == 1

    @property
    def factors(self) -> set[Size]:
        """Each of its unknowns alone."""
        return {Size(1, (unknown,)) for unknown in self.unknowns}

    @property
    def declared(self) -> int:
        return DYNAMIC if self.unknowns else self.number


ONE = Size(1)
INFERRED = Size(-1)
"""In a target shape: a reshape works the size out, and an expansion keeps it."""
_Found = Sequence[Size | None]


class SymbolicShapes:
    """`follow` takes a program's ops in order. A dynamic size that nothing explains is a new unknown."""

    def __init__(self) -> None:
        self._shapes: dict[SSAValue, tuple[Size, ...]] = {}
        self._contents: dict[SSAValue, list[Size]] = {}
        """Of the small integer tensors that are made from shapes and constants."""
        self._unknowns = 0

    def of(self, value: SSAValue) -> tuple[Size, ...]:
        return self._shapes.get(value) or self._define(value, [None] * meta_of(value).ndim)

    def content(self, value: SSAValue) -> list[Size] | None:
        return self._contents.get(value)

    def alias(self, value: SSAValue, original: SSAValue) -> None:
        self._shapes[value] = self.of(original)

    def attribute(self, op: DefinedOp, name: str) -> list[Size] | None:
        """A list of sizes that an op holds or is fed, if all are known."""
        if op[name] is not AT_RUN_TIME:
            return [Size(size) for size in op[name]]
        return self._joined(op.call.fed(op.operands)[name])

    def follow(self, op: DefinedOp) -> None:
        content = self._content(op)
        if content is not None:
            self._contents[op.results[0]] = content
        for index, result in enumerate(op.results):
            tensor = meta_of_type(result.type)
            if tensor is not None and not tensor.is_static:
                found = self._result_sizes(op, index)
                if found is not None and len(found) == tensor.ndim:
                    self._define(result, found)

    def _define(self, value: SSAValue, found: _Found) -> tuple[Size, ...]:
        sizes: list[Size] = []
        for declared, size in zip(meta_of(value).shape, found):
            if declared != DYNAMIC:
                size = Size(declared)
            elif size is None or size.number < 0:
                self._unknowns += 1
                size = Size(1, ((self._unknowns,),))
            sizes.append(size)
        self._shapes[value] = tuple(sizes)
        return self._shapes[value]

    def _result_sizes(self, op: DefinedOp, index: int) -> _Found | None:
        definition = op.DEFINITION
        if definition is pd.reshape:
            return self._reshaped(op)
        if definition is pd.flatten:
            return self._flattened(op)
        if definition is pd.expand:
            return self._expanded(op)
        if definition is pd.tile:
            return self._tiled(op)
        if definition is pd.full_with_tensor:
            return self.attribute(op, "shape")
        if definition.forward is not None and len(op.results) == len(definition.results):
            differentiated = op.call.named(op.operands).get(definition.results[index].name.removesuffix("_grad"))
            if isinstance(differentiated, SSAValue):
                return self.of(differentiated)
        relation = op.call.relation
        return None if relation is None else self._by_factor(op, relation, index)

    def _reshaped(self, op: DefinedOp) -> _Found | None:
        own = self.of(op.operands[0])
        target = self.attribute(op, "shape")
        if target is None or any(size.number == 0 for size in own):
            return None
        if not op["allow_zero"]:
            target = [own[dim] if not size.number and dim < len(own) else size for dim, size in enumerate(target)]
        rest = Size.product(own).over(Size.product(size for size in target if size != INFERRED))
        return [rest if size == INFERRED else size for size in target]

    def _flattened(self, op: DefinedOp) -> _Found:
        own = self.of(op.operands[0])
        start, stop = op["start_axis"] % len(own), op["stop_axis"] % len(own) + 1
        return [*own[:start], Size.product(own[start:stop]), *own[stop:]]

    def _expanded(self, op: DefinedOp) -> _Found | None:
        target = self.attribute(op, "shape")
        if target is None:
            return None
        own = padded(self.of(op.operands[0]), len(target))
        return [kept if size == INFERRED else size for kept, size in zip(own, target)]

    def _tiled(self, op: DefinedOp) -> _Found | None:
        repeats = self.attribute(op, "repeat_times")
        if repeats is None:
            return None
        own = padded(self.of(op.operands[0]), len(repeats))
        return list(map(Size.product, zip(own, padded(repeats, len(own)))))

    def _by_factor(self, op: DefinedOp, relation: Relation, index: int) -> _Found:
        """A result has the size of the operands' dimensions in its factor, unless that joins unequal sizes."""
        seen: dict[int, list[Size]] = {}
        for value, factors in zip(op.operands, relation.operands):
            for factor, size in zip(factors, self.of(value)):
                seen.setdefault(factor, []).append(size)
        tensor = relation.result_metas[index]
        found: list[Size | None] = []
        for inferred, factor in zip(tensor.shape if tensor else (), relation.results[index] or ()):
            if inferred != DYNAMIC:
                found.append(Size(inferred))
            elif factor in seen and not relation.factors[factor].divides:
                found.append(_common(seen[factor], may_broadcast=relation.factors[factor].assumed))
            else:
                found.append(None)
        return found

    def _joined(self, values: Sequence[SSAValue]) -> list[Size] | None:
        if not values or not all(value in self._contents for value in values):
            return None
        return [size for value in values for size in self._contents[value]]

    def _content(self, op: DefinedOp) -> list[Size] | None:
        tensor = meta_of_type(op.results[0].type) if len(op.results) == 1 else None
        if tensor is None or tensor.ndim > 1 or tensor.dtype.kind != "i" or tensor.dtype.itemsize < 4:
            return None
        if is_op(op, pd.shape, pd.shape64):
            return list(self.of(op.operands[0]))
        if is_op(op, pd.full) and not op.operands and product(tensor.shape) == 1 and abs(op["value"]) < 2**31:
            return [Size(int(op["value"]))]
        joined = self._joined(op.operands)
        if joined is None or op.call.operand_count != len(op.operands):
            return None
        found = _computed(op, joined)
        return found if found is not None and len(found) == product(tensor.shape) else None


def padded(sizes: Sequence[Size], ndim: int) -> list[Size]:
    """With ones in front, as for broadcasting."""
    return [*[ONE] * (ndim - len(sizes)), *sizes]


def _common(sizes: Sequence[Size], may_broadcast: bool) -> Size:
    """Of sizes that an op needs equal. If they may broadcast, only a bare unknown is suspected of being 1."""
    multiples = [size for size in sizes if not size.is_unknown and size != ONE]
    if multiples or not may_broadcast:
        return (multiples or sizes)[0]
    members = {member for size in sizes for unknown in size.unknowns for member in unknown}
    return Size(1, (tuple(sorted(members)),)) if members else ONE


def _computed(op: DefinedOp, operands: list[Size]) -> list[Size] | None:
    """The elements of an op's result, from those of all its operands in a row."""
    if is_op(op, pd.stack, pd.concat, pd.cast, pd.assign, pd.reshape, pd.unsqueeze, pd.squeeze):
        return operands
    if is_op(op, pd.slice) and len(op["starts"]) == 1:
        return operands[op["starts"][0] : op["ends"][0] or None]
    if is_op(op, pd.scale) and op["bias"] == 0 and float(op["scale"]).is_integer():
        return [Size.product([size, Size(int(op["scale"]))]) for size in operands]
    if is_op(op, pd.multiply) and len(operands) == 2:
        return [Size.product(operands)]
    if is_op(op, pd.floor_divide) and len(operands) == 2:
        quotient = operands[0].over(operands[1])
        return None if quotient is None else [quotient]
    return None
