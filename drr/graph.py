"""What a pattern is made of. These are plain data, built once when the pattern is defined."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, Protocol

from ..dialects.define.definition import Op
from .errors import refuse
from .shapes import ShapeSpec


class SourceGraph(Protocol):
    """What a value needs of the `Source` that it belongs to."""

    def shape(self, text: str, binds: bool = True) -> ShapeSpec: ...
    def arithmetic(self, function: Callable[..., Any], left: Any, right: Any) -> Any: ...


def _operators(function: Callable[..., Any]) -> tuple[Callable[[Term, Any], Any], Callable[[Term, Any], Any]]:
    """The methods for a term on the left and on the right of an operator."""
    return (
        lambda term, other: term._operate(function, term, other),
        lambda term, other: term._operate(function, other, term),
    )


class Term:
    """Anything that has a value once a pattern has matched."""

    def parts(self) -> Iterator[Any]:
        return iter(())

    @cached_property
    def terms(self) -> list[Term]:
        return list(terms_in(list(self.parts())))

    def _operate(self, function: Callable[..., Any], left: Any, right: Any) -> Any:
        tensor = next((side for side in (left, right) if isinstance(side, Value)), None)
        if tensor is None or isinstance(left, Computed | Size) or isinstance(right, Computed | Size):
            return Computed(function, [left, right])
        return tensor.source.arithmetic(function, left, right)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __matmul__, __rmatmul__ = _operators(operator.matmul)
    __pow__, __rpow__ = _operators(operator.pow)

    def __neg__(self) -> Any:
        return self._operate(operator.mul, self, -1)


class Deferred(Term):
    """A term that Python cannot test. An `if` on one would take one branch for every match."""

    def _unknown(self, *_: object) -> NoReturn:
        refuse(f"{self!r:.60} has no value until a match: test it in src.require or dst.compute")

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown


@dataclass(eq=False, repr=False)
class Capture(Deferred):
    """An attribute's value. `samples` serve the pattern's check; the first stands in if nothing was captured."""

    samples: tuple[Any, ...]
    is_closed: bool = False
    name: str = "attribute"

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class Size(Deferred):
    name: str


ANY: Any = Capture((), name="any")
"""An attribute whose value does not matter."""


class Value(Term):
    """A tensor of the source graph. Arithmetic on values adds ops to that graph."""

    spec: ShapeSpec | None = None
    examples: Sequence[ShapeSpec] = ()
    source: SourceGraph
    formula: Computed | None = None
    """For the value of an operator: how to build it, should it turn out to belong to the result."""

    @property
    def is_list(self) -> bool:
        """Whether it stands for any number of tensors."""
        return False

    def like(self, *shapes: str) -> Value:
        """Give the pattern's check shapes to try for an input. It requires nothing."""
        self.examples = [self.source.shape(shape, binds=False) for shape in shapes]
        return self

    def shaped(self, shape: str) -> Value:
        """Require a shape."""
        self.spec = self.source.shape(shape)
        return self


@dataclass(eq=False, repr=False)
class Input(Value):
    shape: str | None
    dtype: str | None = None
    optional: bool = False
    positive: bool = False
    weight: bool | None = None
    many: bool = False
    name: str = "input"

    @property
    def is_list(self) -> bool:
        return self.many

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class SourceOp(Term):
    definition: Op
    operands: Sequence[Any]
    attributes: Mapping[str, Any]
    is_kept: bool = False
    """It may have other readers, and stays if it has."""

    @property
    def is_shared(self) -> bool:
        """Whether a match leaves it in place. A constant is always left, for its other readers."""
        return self.is_kept or not self.operands

    def parts(self) -> Iterator[Any]:
        yield from (self.operands, self.attributes)

    def __repr__(self) -> str:
        required = {name: value for name, value in self.attributes.items() if value is not ANY}
        return _show_call(self.definition.short_name, self.operands, required)


@dataclass(eq=False, repr=False)
class Result(Value):
    op: SourceOp
    index: int
    item: int | None = None

    @property
    def is_list(self) -> bool:
        return self.item is None and self.op.definition.results[self.index].is_list

    def __getitem__(self, item: int) -> Result:
        """One tensor of a list result."""
        made = Result(self.op, self.index, item)
        made.source = self.source
        return made

    __iter__ = None

    def parts(self) -> Iterator[Any]:
        yield self.op

    def __repr__(self) -> str:
        text = repr(self.op)
        if self.index:
            text += f".{self.op.definition.results[self.index].name}"
        if self.item is not None:
            text += f"[{self.item}]"
        return text


@dataclass(eq=False, repr=False)
class Either(Value):
    """The first of several spellings that fits. `which` is its name."""

    options: Mapping[Any, Value]
    which: Capture

    def parts(self) -> Iterator[Any]:
        yield from (list(self.options.values()), self.which)

    def __repr__(self) -> str:
        return f"either({' | '.join(map(repr, self.options.values()))})"


@dataclass(eq=False, repr=False)
class Computed(Deferred):
    """A function of the match. It may be an op, or a function that calls ops."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: Any) -> Computed:
        return Computed(_item, [self, key])

    __iter__ = None

    def parts(self) -> Iterator[Any]:
        yield from (self.arguments, self.keywords)

    def __repr__(self) -> str:
        if self.function is _item:
            return f"{self.arguments[0]!r}[{self.arguments[1]!r}]"
        if isinstance(self.function, Op):
            return _show_call(self.function.short_name, self.arguments, self.keywords)
        return _show_call(getattr(self.function, "__name__", "compute"), self.arguments, self.keywords)


class Outline(Computed):
    """A replacement for readers that need only a value's shape and dtype."""


def _show_call(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    shown = [repr(argument) for argument in arguments]
    shown += [f"{key}={value!r}" for key, value in keywords.items()]
    return f"{name}({', '.join(shown)})"


def _item(items: Any, key: Any) -> Any:
    return None if items is None else items[key]


def origin_of(term: Term) -> Term:
    """A result stands or falls with its op."""
    return term.op if isinstance(term, Result) else term


def terms_in(item: Any) -> Iterator[Term]:
    """The terms that an argument holds directly, in lists and tables too."""
    if isinstance(item, Term):
        yield item
    elif isinstance(item, list | tuple | dict):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from terms_in(inner)


def reachable(roots: Any, into: type | tuple[type, ...] = Term) -> dict[Term, None]:
    """Every term behind the roots, looking only into those of some classes."""
    found: dict[Term, None] = {}
    waiting = list(terms_in(roots))
    while waiting:
        if (term := waiting.pop()) not in found:
            found[term] = None
            if isinstance(term, into):
                waiting += term.terms
    return found


def evaluate(item: Any, known: dict[Any, Any], lookup: Callable[[Term], Any]) -> Any:
    """An argument with its terms replaced by their values. Each computation runs once."""
    if isinstance(item, Computed):
        if item not in known:
            arguments = [evaluate(inner, known, lookup) for inner in item.arguments]
            keywords = {key: evaluate(inner, known, lookup) for key, inner in item.keywords.items()}
            known[item] = item.function(*arguments, **keywords)
        return known[item]
    if isinstance(item, Term):
        return lookup(item)
    if isinstance(item, (list, tuple)):
        return type(item)([evaluate(inner, known, lookup) for inner in item])
    if isinstance(item, dict):
        return {key: evaluate(inner, known, lookup) for key, inner in item.items()}
    return item
