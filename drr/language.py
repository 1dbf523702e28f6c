"""The pattern language. A pattern is a function that runs once, on symbols, and leaves data behind."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, overload

from ..dialects.define.definition import OPS, Op, pd
from ..dialects.define.kinds import checked
from ..dialects.define.signature import REQUIRED
from ..dialects.errors import ShapeError, suggest
from .errors import refuse
from .graph import (
    ANY,
    Capture,
    Computed,
    Either,
    Input,
    Outline,
    Result,
    Size,
    SourceOp,
    Value,
    origin_of,
    reachable,
    terms_in,
)
from .operators import spelled, with_formulas
from .shapes import ShapeSpec

# Attributes that change no result, so a pattern need not mention them.
_INERT = {"place", "infer_flags", "sparse", "min_row_size_to_use_multithread"}
EDGE_CASES = ("zero", "tied", "tiny", "large", "infinite", "empty", "dynamic", "integer")


def tensor(
    shape: str | None = None,
    dtype: str | None = None,
    *,
    optional: bool = False,
    positive: bool = False,
    weight: bool | None = None,
    many: bool = False,
) -> Any:
    """A pattern's input, as a parameter's default. `positive` only guides the data of the pattern's check.

    A `weight` is a constant, a parameter that the program never writes, or computed from those alone; False asks
    for any other tensor. With `many`, the input is a list of any length, and each of its tensors is as described.
    """
    return Input(shape, dtype, optional, positive, weight, many)


def attribute(*samples: Any) -> Any:
    """An attribute of any value, as a parameter's default. The samples are what the pattern's check tries."""
    return Capture(samples)


def one_of(*values: Any) -> Any:
    """An attribute that must have one of these values."""
    return Capture(values, is_closed=True)


def _definition(name: str) -> Op:
    found = OPS.get(name) or OPS.get(f"pd_op.{name}")
    return found or refuse(f"there is no op {name}{suggest(name, dir(pd))}")


def _bind(definition: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    try:
        operands, attributes = definition.bind(args, keywords)
        for spec in definition.attributes:
            if spec.name not in attributes and spec.default is REQUIRED:
                raise ShapeError(f"{definition.name} needs attribute {spec.name}")
            if spec.name in attributes and not list(terms_in(attributes[spec.name])):
                attributes[spec.name] = checked(spec.kind, spec.name, attributes[spec.name])
    except ShapeError as error:
        refuse(error)
    return operands, attributes


def _check_source_call(definition: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    for spec, operand in zip(definition.operands, operands):
        if operand is None:
            continue
        is_spelled_out = isinstance(operand, list) and spec.is_list
        items = operand if is_spelled_out else [operand]
        wants_list = spec.is_list and not is_spelled_out
        if not all(isinstance(item, Value) and item.is_list == wants_list for item in items):
            wanted = "a list of source values" if spec.is_list else "a source value"
            refuse(f"operand {spec.name} of {definition.name} must be {wanted}, not {operand!r}")
    for name, value in attributes.items():
        if not isinstance(value, Capture) and list(terms_in(value)):
            refuse(f"attribute {name} of {definition.name} must be a constant, attribute(...), one_of(...) or ANY")


def _check_result_call(definition: Op, operands: Sequence[Any]) -> None:
    for spec, operand in zip(definition.operands, operands):
        items = operand if isinstance(operand, list | tuple) else [operand]
        if operand is not None and not all(isinstance(item, Value | Computed) for item in items):
            refuse(f"operand {spec.name} of {definition.name} must be a tensor, not {operand!r}")
    for operand in terms_in(operands):
        if isinstance(operand, Result) and not operand.op.is_kept and operand.formula is None:
            refuse(f"{operand.op.definition.name} is removed by the rewrite, so the result cannot read it")


def _keys_left_out(definition: Op, given: Mapping[str, Any]) -> list[str]:
    return [name for name in definition.random_keys if name not in given]


def _key_at(position: int, keys: Sequence[int | None]) -> int:
    """None is the key of an op that was not matched. A new op beyond the matched ones gets a stream beside theirs."""
    found = [key for key in keys if key is not None]
    return found[position] if position < len(found) else max(found, default=0) + (position << 32)


class Source:
    """`src`: the ops to look for, as `src.matmul(x, w)`. An attribute that is left out must have its default."""

    def __init__(self) -> None:
        self.ops: list[SourceOp] = []
        self.conditions: list[tuple[str, Computed]] = []
        self.observers: list[Computed] = []
        self.group_key: list[Any] | None = None
        self.size_names: set[str] = set()
        self.differences: dict[str, str] = {}
        self.from_operators: set[SourceOp] = set()
        self.random_keys: list[Capture] = []
        """Of the random ops whose key the pattern leaves out. New random ops take them over."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self.op(name)

    def op(self, name: str) -> Callable[..., Any]:
        definition = _definition(name)
        if definition.effect:
            refuse(f"{definition.name} has an effect, so a pattern cannot replace it")

        def add(*args: Any, **keywords: Any) -> Any:
            operands, given = _bind(definition, args, keywords)
            _check_source_call(definition, operands, given)
            attributes = {
                spec.name: given.get(spec.name, spec.default)
                for spec in definition.attributes
                if spec.name in given or spec.name not in _INERT
            }
            for name in _keys_left_out(definition, given):
                attributes[name] = Capture((None,), name=name)
                self.random_keys.append(attributes[name])
            made = SourceOp(definition, operands, attributes)
            self.ops.append(made)
            results = [self._own(Result(made, index)) for index in range(len(definition.results))]
            return results[0] if len(results) == 1 else tuple(results)

        return add

    def arithmetic(self, function: Callable[..., Any], left: Any, right: Any) -> Value:
        first = len(self.ops)
        value = spelled(self, function, left, right)
        value.formula = Computed(function, [left, right])
        self.from_operators.update(self.ops[first:])
        return value

    def _own(self, value: Any) -> Any:
        value.source = self
        return value

    def shape(self, text: str, binds: bool = True) -> ShapeSpec:
        try:
            spec = ShapeSpec.parse(text)
        except ValueError as error:
            refuse(error)
        self.size_names.update(spec.names if binds else ())
        return spec

    def size(self, name: str) -> Any:
        """The size that a name in a shape stands for."""
        return Size(name)

    def either(self, *spellings: Value, **named: Value) -> Either:
        """The first spelling that fits and can be rewritten. Its `which` is that spelling's name, or its position."""
        options: dict[Any, Value] = {**dict(enumerate(spellings)), **named}
        if not options or not all(isinstance(option, Value) for option in options.values()):
            refuse("either takes source values")
        return self._own(Either(options, Capture(tuple(options), name="which")))

    def together(self, **spellings: Sequence[Value]) -> tuple[Either, ...]:
        """Like `either`, for several values that must all take the same spelling."""
        which = Capture(tuple(spellings), name="which")
        columns = zip(*spellings.values(), strict=True)
        return tuple(self._own(Either(dict(zip(spellings, column)), which)) for column in columns)

    def tensor(self, name: str, shape: str | None = None, **options: Any) -> Any:
        """An input, for helpers that build a part of several patterns."""
        return self.adopt(name, tensor(shape, **options))

    def adopt(self, name: str, term: Input | Capture) -> Any:
        term = copy.copy(term)
        term.name = name
        if isinstance(term, Input):
            term.source = self
            term.spec = None if term.shape is None else self.shape(term.shape)
        return term

    def optional(self, present: Value, absent: Value) -> Either:
        """`present` if it fits, or else `absent`. Its `which` is True for the first."""
        return self._own(Either({True: present, False: absent}, Capture((False, True), name="present")))

    def reshaped(self, x: Value, shape: str) -> Value:
        """A reshape to a shape, however its target is spelled."""
        return self.reshape(x, shape=ANY).shaped(shape)

    def constant(self, value: Any) -> Value:
        """A tensor of one element."""
        return self.full(shape=one_of((), (1,)), value=value, dtype=ANY)

    def keep(self, value: Any) -> Any:
        """Let the op that makes this value have other readers. It then stays, and the result may use the value."""
        if not isinstance(value, Result):
            refuse("keep takes the result of a source op")
        value.op.is_kept = True
        return value

    def require(self, condition: str, test: Callable[..., Any], *arguments: Any) -> None:
        """Match only if the test holds. `condition` says what it asks, for `--explain`."""
        self.conditions.append((condition, Computed(test, arguments)))

    def differs_on(self, case: str, reason: str) -> None:
        """Say that the rewrite changes results in an edge case, on purpose. The pattern's check then leaves it out."""
        if case not in EDGE_CASES:
            refuse(f"there is no edge case {case!r}; there are {', '.join(EDGE_CASES)}")
        self.differences[case] = reason

    def on_rewrite(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a function for each match that is rewritten, while the matched ops are still there."""
        self.observers.append(Computed(function, arguments))

    def compute(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return Computed(function, arguments, keywords)

    def group_by(self, *key: Any) -> None:
        """Rewrite together all matches that agree on the key. In the result, every other term is a list."""
        self.group_key = list(key)


class Destination:
    """`dst`: the ops to build, as `dst.fused_gemm_epilogue(x, w, b)`."""

    def __init__(self, random_keys: Sequence[Capture] = ()) -> None:
        self._random_keys = random_keys
        self._keys_taken = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self.op(name)

    def op(self, name: str) -> Callable[..., Any]:
        definition = _definition(name)

        def add(*args: Any, **keywords: Any) -> Any:
            operands, attributes = _bind(definition, args, keywords)
            _check_result_call(definition, operands)
            for name in _keys_left_out(definition, attributes):
                attributes[name] = Computed(_key_at, [self._keys_taken, self._random_keys])
                self._keys_taken += 1
            made = Computed(definition, operands, attributes)
            count = len(definition.results)
            return made if count == 1 else tuple(made[index] for index in range(count))

        return add

    def compute(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """An attribute, or values built from ops. Tensors arrive as symbols, and what was not matched as None."""
        return Computed(function, arguments, keywords)

    def same_shape(self, value: Any) -> Any:
        """A replacement that has only the shape and dtype of the old value. Readers of its data block the match."""
        return Outline(lambda value: value, [value])


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """A rewrite, as `@pattern` leaves it: a source graph, and what replaces its results."""

    name: str
    source: Source
    inputs: tuple[Input, ...]
    replacements: Mapping[Value, Any]
    benefit: int = 1
    doc: str | None = None

    @cached_property
    def root(self) -> Value:
        return next(iter(self.replacements))

    @cached_property
    def root_ops(self) -> list[tuple[Op, Result]]:
        """The results at which a match can start."""
        return [(result.op.definition, result) for result in _spellings(self.root)]

    @cached_property
    def further_roots(self) -> list[Value]:
        """Replaced values that do not feed the first. They are found through the uses of what is already bound."""
        covered = reachable(self.root)
        roots: list[Value] = []
        for value in self.replacements:
            if origin_of(value) not in covered:
                roots.append(value)
                covered |= reachable(value)
        return roots

    @cached_property
    def arithmetic(self) -> list[tuple[Value, ShapeSpec]]:
        """The shapes that can be checked only when all their names are bound."""
        values = (term for term in reachable(list(self.replacements)) if isinstance(term, Value))
        return [(value, value.spec) for value in values if value.spec and value.spec.has_arithmetic]

    @cached_property
    def derives_backward(self) -> bool:
        """Not for a group, nor for a pattern that spells out grad ops or keeps the program's own working."""
        has_outline = any(isinstance(new, Outline) for new in self.replacements.values())
        has_gradients = any(op.definition.forward for op in self.source.ops)
        return self.source.group_key is None and not has_outline and not has_gradients

    @cached_property
    def fewest_ops(self) -> int:
        """The size of the source graph's smallest spelling."""

        @cache
        def least(value: Any) -> frozenset[SourceOp]:
            if isinstance(value, Either):
                return min(map(least, value.options.values()), key=len)
            if isinstance(value, Result):
                above = map(least, terms_in(value.op.operands))
                return frozenset({value.op}).union(*above)
            return frozenset()

        return len(frozenset().union(*map(least, self.replacements)))

    def __repr__(self) -> str:
        return f"Pattern({self.name})"

    def __str__(self) -> str:
        lines = [f"  {old!r} -> {new!r}" for old, new in self.replacements.items()]
        return "\n".join([f"{self.name}:", *lines])


def _spellings(value: Value) -> Iterator[Result]:
    if isinstance(value, Either):
        for option in value.options.values():
            yield from _spellings(option)
    elif isinstance(value, Result):
        yield value


def _parameters(function: Callable[..., Any], source: Source) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[2:]:
        default = Input(None) if parameter.default is parameter.empty else parameter.default
        if not isinstance(default, Input | Capture):
            refuse(f"the default of {name} must be tensor(...), attribute(...) or one_of(...)")
        found[name] = source.adopt(name, default)
    return found


def _validate(made: Pattern) -> None:
    if not all(
        isinstance(old, Result | Either) and any(True for _ in terms_in(new)) for old, new in made.replacements.items()
    ):
        refuse(f"{made.name} must return a table from results of source ops to their replacements")
    matched = reachable(list(made.replacements))
    for op in made.source.ops:
        if op not in matched:
            refuse(f"in {made.name}, source op {op.definition.name} leads to nothing that is replaced")
    connected = set(reachable(made.root))
    for root in made.further_roots:
        if not any(isinstance(term, Value) and term in connected for term in reachable(root)):
            refuse(f"in {made.name}, {root!r} shares no value with the roots before it")
        connected.update(reachable(root))
    tests = [test for _, test in made.source.conditions]
    used = [list(made.replacements.values()), tests, made.source.group_key]
    for term in reachable(used, into=Computed):
        if isinstance(term, Size):
            is_bound = term.name in made.source.size_names
        else:
            is_bound = isinstance(term, Computed) or origin_of(term) in matched
        if not is_bound:
            refuse(f"in {made.name}, {getattr(term, 'name', term)} is used, but the source graph does not bind it")


@overload
def pattern(function: Callable[..., Any], /) -> Pattern: ...
@overload
def pattern(*, benefit: int = 1, name: str | None = None) -> Callable[[Callable[..., Any]], Pattern]: ...
def pattern(function: Callable[..., Any] | None = None, /, *, benefit: int = 1, name: str | None = None) -> Any:
    """Define a pattern from `function(src, dst, inputs and attributes...)`, which returns `{old: new}`.

    Patterns of greater benefit are applied first.
    """

    def define(function: Callable[..., Any]) -> Pattern:
        source = Source()
        parameters = _parameters(function, source)
        replacements = function(source, Destination(source.random_keys), **parameters)
        if not isinstance(replacements, dict) or not replacements:
            refuse(f"{function.__name__} must return a table, such as {{out: fused}}")
        matched = reachable(list(replacements))
        source.ops = [op for op in source.ops if op in matched or op not in source.from_operators]
        replacements, *_ = with_formulas([replacements, source.conditions, source.observers], matched)
        inputs = tuple(term for term in matched if isinstance(term, Input))
        made = Pattern(name or function.__name__, source, inputs, replacements, benefit, function.__doc__)
        _validate(made)
        return made

    return define(function) if function else define
