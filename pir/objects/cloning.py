"""Copy ops, within a program or into another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from xdsl import ir

from ..building.builder import CursorBuilder
from ..errors import EditError, NotFoundError
from .handles import users_line
from .value import ValueBase

_V = TypeVar("_V", bound=ValueBase)


class IrMapping:
    """From old values to new ones."""

    def __init__(self) -> None:
        self._values: dict[ir.SSAValue, ir.SSAValue] = {}

    def add(self, old: ValueBase, new: ValueBase) -> None:
        self._values[old.ssa] = new.ssa

    def has(self, old: ValueBase) -> bool:
        return old._node in self._values

    def look_up(self, old: _V) -> _V:
        if not self.has(old):
            raise NotFoundError(f"{users_line()}: the mapping has no {old}")
        return type(old)(self._values[old._node])

    def size(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class CloneOptions:
    """What a copy takes along. The IR has no op without its operands or regions, so asking for one raises."""

    clone_regions: bool = True
    clone_operands: bool = True
    clone_successors: bool = True


def clone_op(op: ir.Operation, mapping: IrMapping, options: CloneOptions) -> ir.Operation:
    if op.regions and not options.clone_regions or op.operands and not options.clone_operands:
        missing = "regions" if op.regions and not options.clone_regions else "operands"
        raise EditError(f"{users_line()}: {op.name} cannot be cloned without its {missing}")
    inner = list(op.walk())
    outer = {x for reader in inner for x in reader.operands if x.owner is not op and not op.is_ancestor(x.owner)}
    with CursorBuilder() as builder:
        values = {x: builder.admit(mapping._values.get(x, x)) for x in outer}
        copy = op.clone(values)
        for made in copy.walk():
            builder.renew_keys(made)
        builder.insert(copy)
    mapping._values.update((old, new) for old, new in values.items() if old not in outer)
    return copy
