"""What a pass changed, as a unified diff. Values keep their names, or each removed op would renumber all the rest."""

import difflib
import io
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.printer import Printer

from ...dialects.ir.places import place
from ...formats.mlir.signatures import with_signatures


class _Origin(NamedTuple):
    """New ops take the place of the op that they stand for, so a value can be followed when its op is made anew."""

    place: str
    position: int
    op_name: str


class _Printer(Printer):
    names: Mapping[SSAValue, str]

    def print_ssa_value(self, value: SSAValue) -> str:
        name = self.names.get(value, "<erased>")
        self.print_string(f"%{name}")
        return name


def _values_of(op: Operation) -> Iterator[SSAValue]:
    yield from op.results
    for region in op.regions:
        for block in region.blocks:
            yield from block.args


def _origins(module: ModuleOp) -> dict[SSAValue, _Origin]:
    return {
        value: _Origin(place(op), position, op.name)
        for op in module.walk()
        for position, value in enumerate(_values_of(op))
    }


class Differ:
    """Holds a program's text, and compares each later form with the one before."""

    def __init__(self, module: ModuleOp) -> None:
        self._names: dict[SSAValue, str] = {}
        self._origins: dict[SSAValue, _Origin] = {}
        self._used: set[str] = set()
        self._numbers = itertools.count()
        self._lines = self._read(module)

    def changes(self, module: ModuleOp, pass_name: str) -> str:
        before, self._lines = self._lines, self._read(module)
        lines = difflib.unified_diff(before, self._lines, f"before {pass_name}", f"after {pass_name}", n=2, lineterm="")
        return "".join(f"{line}\n" for line in lines)

    def _read(self, module: ModuleOp) -> list[str]:
        module = with_signatures(module)
        origins = _origins(module)
        self._hand_on_names(origins)
        self._names = {value: self._names.get(value) or self._new_name(value) for value in origins}
        self._origins = origins
        stream = io.StringIO()
        printer = _Printer(stream)
        printer.names = self._names
        printer.print_op(module)
        return stream.getvalue().split("\n")

    def _hand_on_names(self, origins: Mapping[SSAValue, _Origin]) -> None:
        """A value that is gone leaves its name to the last new one from its place; first to one of the same op."""
        for key_length in (3, 2):
            left: dict[Hashable, deque[SSAValue]] = defaultdict(deque)
            for value, origin in self._origins.items():
                if value not in origins and value in self._names:
                    left[origin[:key_length]].append(value)
            for value, origin in reversed(list(origins.items())):
                if value not in self._names and (gone := left[origin[:key_length]]):
                    self._names[value] = self._names.pop(gone.pop())

    def _new_name(self, value: SSAValue) -> str:
        name = value.name_hint
        if not name or name in self._used:
            name = str(next(self._numbers))
        self._used.add(name)
        return name
