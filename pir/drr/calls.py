"""A rule in Paddle's spelling, as data: calls of ops on named tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from ...dialects.define.definition import OPS, Op, pd
from ...dialects.define.kinds import IntKind, Kind, ListKind, fits_float32
from ...dialects.define.signature import AttrSpec
from ...dialects.errors import suggest
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...drr.errors import PatternError
from ..objects import index

COMBINE, SPLIT, SLICE = "builtin.combine", "builtin.split", "builtin.slice"
CONSTANTS = (pd.full, pd.full_int_array, pd.assign_value)


@dataclass(frozen=True)
class Captured:
    """The attribute that the source pattern bound to this name."""

    name: str


@dataclass(frozen=True)
class Typed:
    """An attribute's value. Its kind matters only to an op that pirkit does not define."""

    value: Any
    kind: Kind | None = None


@dataclass(frozen=True)
class FromMatch:
    function: Callable[[Match], Typed]


@dataclass(frozen=True, eq=False)
class OpCall:
    """None stands for an absent input, or an output that has no name."""

    name: str
    attributes: Mapping[str, Captured | Typed | FromMatch]
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]
    place: str

    def refuse(self, cause: str) -> NoReturn:
        raise PatternError(f"{self.place}: {self.name}: {cause}")

    @cached_property
    def definition(self) -> Op | None:
        """The IR is pure, so an in-place op is its plain form."""
        if self.name == "pd_op.rms_norm" and len(self.inputs) == len(pd.fused_rms_norm_quant.operands):
            return pd.fused_rms_norm_quant  # which had that name in older releases
        return OPS.get(self.name) or OPS.get(self.name.removesuffix("_"))

    @cached_property
    def fed(self) -> dict[str, str | None]:
        """The inputs that follow the op's operands in Paddle, by the attribute that they are here."""
        assert self.definition is not None
        operands = self.definition.operands
        names = [spec.name for spec in self.definition.fed if not spec.own and spec.name not in self.attributes]
        if len(self.inputs) != len(operands) + len(names):
            wanted = [*(spec.name for spec in operands), *names]
            self.refuse(f"it takes {len(wanted)} inputs ({', '.join(wanted)}), not {len(self.inputs)}")
        return dict(zip(names, self.inputs[len(operands) :]))

    def check(self) -> None:
        if self.name in (SPLIT, SLICE) and (len(self.inputs) != 1 or None in self.inputs):
            self.refuse("it takes one input, a list")
        if self.name in (COMBINE, SLICE) and (len(self.outputs) != 1 or None in self.inputs):
            self.refuse("it has one output, and no absent input")
        if self.name == SLICE and "index" not in self.attributes:
            self.refuse("it needs attribute index")
        if (definition := self.definition) is None:
            return
        if definition.effect:
            self.refuse("it has an effect, so a rule can neither replace nor add it")
        for name in self.attributes:
            if name not in definition.attribute:
                self.refuse(f"it has no attribute {name}{suggest(name, definition.attribute)}")
        for spec, name in zip(definition.operands, self.inputs[: len(self.inputs) - len(self.fed)]):
            if name is None and not spec.optional:
                self.refuse(f"its input {spec.name} cannot be absent")


@dataclass
class Graph:
    """One side of a rule. Its calls may come in any order."""

    calls: list[OpCall] = field(default_factory=list)
    producers: dict[str, tuple[OpCall, int]] = field(default_factory=dict)
    readers: dict[str, list[OpCall]] = field(default_factory=dict)

    def add(self, call: OpCall) -> None:
        call.check()
        named = {name: at for at, name in enumerate(call.outputs) if name is not None}
        for name in named:
            if name in self.producers or call.outputs.count(name) > 1:
                call.refuse(f"tensor {name!r} is already the output of an op")
        for name in named.keys() & {name for above in self.above([call]) for name in above.inputs}:
            call.refuse(f"tensor {name!r} would depend on itself")
        self.calls.append(call)
        self.producers.update((name, (call, at)) for name, at in named.items())
        for name in filter(None, call.inputs):
            self.readers.setdefault(name, []).append(call)

    def producer(self, name: str | None) -> OpCall | None:
        return self.producers[name][0] if name in self.producers else None

    def above(self, calls: Iterable[OpCall]) -> set[OpCall]:
        """The calls, and all that lead to their inputs."""
        found, waiting = set[OpCall](), list(calls)
        while waiting:
            if (call := waiting.pop()) not in found:
                found.add(call)
                waiting += filter(None, map(self.producer, call.inputs))
        return found


@dataclass(frozen=True, eq=False)
class Constant:
    """What Paddle holds in an op such as `full`. It becomes an attribute or an op, as each reader needs."""

    definition: Op
    attributes: Mapping[str, Any]

    @staticmethod
    def of_attribute(spec: AttrSpec, value: Any) -> Constant:
        """The op in which Paddle has a folded attribute."""
        if isinstance(spec.kind, ListKind):
            return Constant(pd.full_int_array, pd.full_int_array.complete({"value": value}))
        is_int = isinstance(spec.kind, IntKind)
        dtype = f"int{getattr(spec.kind, 'bits', 64)}" if is_int else "float32" if fits_float32(value) else "float64"
        return Constant(pd.full, pd.full.complete({"shape": [1], "value": value, "dtype": dtype, "place": "cpu"}))

    @staticmethod
    def of(item: object) -> Constant | None:
        """The item itself, or the constant that a tensor is."""
        op = item.value.owner if isinstance(item, Symbol) else None
        if isinstance(op, DefinedOp) and op.DEFINITION in CONSTANTS:
            return Constant(op.DEFINITION, op.call.attributes)
        return item if isinstance(item, Constant) else None

    @cached_property
    def numbers(self) -> list[Any]:
        return self.definition.run([], self.attributes)[0].ravel().tolist()

    def spelled(self, definition: Op) -> Constant | None:
        """The same numbers from another of the ops, if it can give them. Folding forgets which one Paddle had."""
        if definition is self.definition:
            return self
        numbers, given = self.numbers, {name: self.attributes[name] for name in ("dtype", "place")}
        if definition is pd.full and len(set(numbers)) == 1:
            given |= {"shape": [len(numbers)], "value": numbers[0]}
        elif definition is pd.assign_value:
            given |= {"shape": [len(numbers)], "values": numbers}
        elif definition is pd.full_int_array and all(isinstance(number, int) for number in numbers):
            given |= {"value": numbers}
        else:
            return None
        return Constant(definition, definition.complete(given))

    def items(self) -> list[Constant]:
        given = {"shape": [1], "dtype": self.attributes["dtype"], "place": "cpu"}
        return [Constant(pd.full, pd.full.complete({**given, "value": number})) for number in self.numbers]

    def build(self) -> Symbol:
        return self.definition(**self.attributes)


def key_names(definition: Op) -> list[str]:
    """The attributes that name an op's streams of random numbers. Paddle has none, so no rule mentions them."""
    return [name for name in index.key_names(definition.forward or definition) if name in definition.attribute]


@dataclass
class Match:
    """By the rule's names. A tensor is a Symbol, a Constant, a list of those, or None if it is absent."""

    tensors: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Typed] = field(default_factory=dict)
    ops: list[DefinedOp] = field(default_factory=list)
    spare_keys: list[int] = field(default_factory=list)
    """The random streams of the ops that go."""
