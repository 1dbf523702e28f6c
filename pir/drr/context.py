"""Rewrite rules in Paddle's spelling. These classes only record a rule; pirkit's own matcher runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np

from ...dialects.define import kinds
from ...dialects.define.kinds import Kind, ListKind, checked
from ...dialects.errors import ShapeError, suggest
from ...dialects.ir.builder import Builder
from ...dialects.types import to_dtype
from ...drr.errors import PatternError
from ..building.calls import wrap
from ..errors import NotFoundError
from ..objects.graph import Program
from ..objects.handles import users_line
from .calls import Captured, Constant, FromMatch, Graph, Match, OpCall, Typed
from .result import ASSIGN
from .rule import Rule

Attribute = Captured | Typed | FromMatch
_FLOATS = ListKind(kinds.FLOAT32)
_KINDS: dict[str, Kind] = {
    "bool": kinds.BOOL,
    "int32": kinds.INT32,
    "int64": kinds.INT64,
    "float": kinds.FLOAT32,
    "double": kinds.FLOAT64,
    "str": kinds.TEXT,
    "string": kinds.TEXT,
    "datatype": kinds.DTYPE,
    "place": kinds.PLACE,
    "vector<int32>": kinds.INTS,
    "vector<int64>": kinds.LONGS,
    "vector<float>": _FLOATS,
}
"""By the name that the function of a `ComputeAttr` gives."""


def _typed(kind: Kind, value: Any) -> Typed:
    try:
        return Typed(checked(kind, "value", value), kind)
    except ShapeError as error:
        raise PatternError(f"{users_line()}: {error}") from None


class PatternTensor:
    """A name in a rule. The same name is the same value, in the source and in the result."""

    def __init__(self, name: str | None, graph: Graph) -> None:
        self.name, self._graph = name, graph

    def Assign(self, other: PatternTensor) -> None:
        """In a result pattern: replace this tensor by another, with no op."""
        self._graph.add(OpCall(ASSIGN, {}, [other.name], [self.name], users_line()))


class PatternOp:
    """Call it as `op([inputs], [outputs])`, each list in Paddle's order."""

    def __init__(self, name: str, attributes: Mapping[str, Attribute], graph: Graph) -> None:
        self._name, self._attributes, self._graph = name, attributes, graph

    def __call__(self, input_tensors: Sequence[PatternTensor], output_tensors: Sequence[PatternTensor]) -> None:
        sides = (input_tensors, output_tensors)
        if not all(
            isinstance(side, list | tuple) and all(isinstance(x, PatternTensor) for x in side) for side in sides
        ):
            raise PatternError(f"{users_line()}: {self._name} takes two lists of the pattern's tensors")
        inputs, outputs = ([tensor.name for tensor in side] for side in sides)
        self._graph.add(OpCall(self._name, self._attributes, inputs, outputs, users_line()))


class _Side:
    def __init__(self) -> None:
        self._graph = Graph()

    def Op(self, op_type: str, attributes: Mapping[str, Any] = {}) -> PatternOp:
        given = {name: x if isinstance(x, Attribute) else Typed(x) for name, x in attributes.items()}
        return PatternOp(op_type, given, self._graph)

    def Tensor(self, name: str) -> PatternTensor:
        return PatternTensor(name, self._graph)

    def InputNoneTensor(self) -> PatternTensor:
        return PatternTensor(None, self._graph)

    OutputNoneTensor = InputNoneTensor

    def Attr(self, attr_name: str) -> Attribute:
        return Captured(attr_name)


def _constant(kind: Kind) -> Callable[[Any, Any], Attribute]:
    return lambda self, value: _typed(kind, value)


class ResultSide(_Side):
    """The ops to build. A source output is replaced by the tensor of the same name."""

    StrAttr, DataLayoutAttr, BoolAttr = _constant(kinds.TEXT), _constant(kinds.TEXT), _constant(kinds.BOOL)
    Int32Attr, Int64Attr = _constant(kinds.INT32), _constant(kinds.INT64)
    Float32Attr, DoubleAttr = _constant(kinds.FLOAT32), _constant(kinds.FLOAT64)
    VectorInt32Attr, VectorInt64Attr = _constant(kinds.INTS), _constant(kinds.LONGS)
    VectorFloat32Attr, DataTypeAttr, PlaceAttr = _constant(_FLOATS), _constant(kinds.DTYPE), _constant(kinds.PLACE)

    def ComputeAttr(self, py_func: Callable[[MatchContext], tuple[Any, str]]) -> Attribute:
        """The function gives a value and its type, such as `(2, "int32")` or `([2, 3], "vector<int64>")`."""
        return FromMatch(partial(_computed, py_func, users_line()))


def _computed(function: Callable[[MatchContext], Any], place: str, match: Match) -> Typed:
    answer = function(MatchContext(match))
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[1], str):
        raise PatternError(f'{place}: the function of a ComputeAttr gives (value, "int32") or the like, not {answer!r}')
    return Typed(answer[0], _KINDS.get(answer[1]))


class SourceSide(_Side):
    """The ops to find. An attribute that is not named is not compared."""

    def __init__(self) -> None:
        super().__init__()
        self._result = ResultSide()
        self._constraints: list[Callable[[Match], object]] = []
        self._post_processes: list[Callable[[Match], object]] = []

    def ResultPattern(self) -> ResultSide:
        return self._result

    def AddConstraint(self, function: Callable[[MatchContext], object]) -> None:
        self._constraints.append(wraps(function)(lambda match: function(MatchContext(match))))

    def AddPostProcess(self, function: Callable[[MatchContext], object]) -> None:
        """Call the function for each match that is rewritten, while the matched ops are still there."""
        self._post_processes.append(lambda match: function(MatchContext(match)))


def _getter(convert: Callable[[Any], Any]) -> Callable[[Any, str], Any]:
    return lambda self, value_name: convert(self.Attr(value_name))


class MatchContext:
    """What constraints and computed attributes see of a match."""

    def __init__(self, match: Match) -> None:
        self._match = match

    def Tensor(self, tensor_name: str) -> Any:
        """A `Value`, or a list of them for what Paddle combines."""
        return _as_value(_named("tensor", self._match.tensors, tensor_name))

    def Attr(self, value_name: str) -> Any:
        value = _named("attribute", self._match.attributes, value_name).value
        return list(value) if isinstance(value, tuple) else value

    StrAttr, PlaceAttr, BoolAttr, DataTypeAttr = _getter(str), _getter(str), _getter(bool), _getter(to_dtype)
    Int32Attr, Int64Attr, DoubleAttr = _getter(int), _getter(int), _getter(float)
    Float32Attr = _getter(lambda value: float(np.float32(value)))
    VectorInt32Attr, VectorInt64Attr, VectorFloat32Attr = _getter(list), _getter(list), _getter(list)


def _named(what: str, known: Mapping[str, Any], name: str) -> Any:
    if name not in known:
        raise NotFoundError(f"{users_line()}: the source pattern has no {what} {name!r}{suggest(name, known)}")
    return known[name]


def _as_value(tensor: Any) -> Any:
    """A constant that is an attribute here gets an op, in a program of its own."""
    if isinstance(tensor, Constant):
        with Builder(Program().global_block().block.last_op):
            tensor = tensor.build()
    return list(map(_as_value, tensor)) if isinstance(tensor, list) else wrap(tensor)


class DrrPatternContext:
    """One rewrite rule in Paddle's spelling. `PassManager.register_pass` takes it."""

    def __init__(self) -> None:
        self._source = SourceSide()

    def SourcePattern(self) -> SourceSide:
        return self._source

    def _rule(self, name: str) -> Rule:
        source = self._source
        rule = Rule(name, source._graph, source._result._graph, source._constraints, source._post_processes)
        rule.check()
        return rule
