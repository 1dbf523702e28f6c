"""The custom syntax of every defined op. It reads like a Python call:

    %y = pd_op.sum(%x, axis = [0]) {struct_name = "/Net/"} : tensor<4xf32>

An absent operand or result is `none`, a list is in brackets, and attributes at their default are left out.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import BytesAttr, StringAttr, UnitAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer

from ..caching import CACHE_SIZE
from ..define.call import Call, flatten_with_sizes
from ..define.definition import AT_RUN_TIME, Op
from ..define.dims import flatten
from ..define.kinds import TEXT
from ..define.signature import REQUIRED
from ..errors import ShapeError, suggest
from ..literals import quote, show_name, text_of
from ..types import meta_of, meta_of_type
from .xdsl_internals import resume_from

_T = TypeVar("_T")
_TENSOR_TYPE = re.compile(r"tensor<[^<>\n]*>")
_DICTIONARY = re.compile(r"\{[^{}\n]*\}")
_RESULTS = re.compile(r"[^\n]*(?=\n\s*[%}])")
_KEYWORDS = re.compile(r"[a-z_][^()%\n]*\)")
_NEXT_IS_KEYWORD = re.compile(r"\w+\s*=")
_NEXT_IS_VALUE = re.compile(r"\[?\s*%")
_PLAIN_VALUES = re.compile(r"\(%(\w+(?:, %\w+)*)\)", re.ASCII)
_CLOSE = re.compile(r"\)")
_HOLE = "\0"


@lru_cache(maxsize=CACHE_SIZE)
def _template(call: Call) -> list[str]:
    """The argument list, cut where the operands' names go."""
    holes = [_HOLE] * len(call.metas)
    arguments = [_show_holes(entry) for entry in call.nest(holes)]
    while arguments and arguments[-1] == "none":
        arguments.pop()
    fed = call.fed(holes)
    for spec in call.op.attributes:
        value = call.attributes[spec.name]
        if spec.name in fed:
            shown = _show_holes(fed[spec.name]) if len(fed[spec.name]) > 1 else _HOLE
            arguments.append(f"{spec.name} = {shown}")
        elif spec.default is REQUIRED or repr(value) != repr(spec.default):
            arguments.append(f"{spec.name} = {spec.kind.show(value)}")
    return f"({', '.join(arguments)})".split(_HOLE)


def _show_holes(entry: str | list[str] | None) -> str:
    if isinstance(entry, list):
        return f"[{', '.join(entry)}]"
    return entry or "none"


def show_type(type: Attribute) -> str:
    found = meta_of_type(type)
    return found.text if found and found.type is type else str(type)


def show_attribute(attribute: Any) -> str:
    """The text is kept on the attribute, which is immutable and shared by many ops."""
    text = attribute.__dict__.get("text")
    if text is None:
        text = quote(text_of(attribute)) if isinstance(attribute, StringAttr | BytesAttr) else str(attribute)
        object.__setattr__(attribute, "text", text)
    return text


def show_dictionary(attributes: Mapping[str, Attribute]) -> str:
    entries: list[str] = []
    for name, value in attributes.items():
        if isinstance(value, UnitAttr):
            entries.append(show_name(name))
        else:
            entries.append(f"{show_name(name)} = {show_attribute(value)}")
    return " {" + ", ".join(entries) + "}" if entries else ""


def show_results(entries: Sequence[Any]) -> str:
    shown: list[str] = []
    for entry in entries:
        if isinstance(entry, list):
            shown.append(f"[{', '.join(show_type(value.type) for value in entry)}]")
        else:
            shown.append(show_type(entry.type))
    return f" : {', '.join(shown)}" if shown else ""


def print_call(
    printer: Printer,
    call: Call,
    operands: Sequence[SSAValue],
    attributes: Mapping[str, Attribute],
    results: Sequence[Any],
) -> None:
    """`results` has a value or a list of values for each declared result."""
    texts = _template(call)
    for text, operand in zip(texts, operands):
        printer.print_string(text)
        printer.print_ssa_value(operand)
    printer.print_string(texts[-1] + show_dictionary(attributes) + show_results(results))


def _remembered(parser: Parser, extent: re.Pattern[str], parse: Callable[[], _T], context: object = None) -> _T:
    """Parse each text once for each file: layers repeat, and xDSL's parser is slow. `extent` guesses where it ends."""
    content = parser.lexer.input.content
    found = extent.match(content, parser.pos)
    if found is None:
        return parse()
    memory = vars(parser).setdefault("_remembered", {})
    key = (found[0], context)
    if key in memory:
        resume_from(parser, found.end())
        return memory[key]
    value = parse()
    ended_as_guessed = parser.pos >= found.end() and not content[found.end() : parser.pos].strip()
    if ended_as_guessed:
        memory[key] = value
    return value


def parse_type(parser: Parser) -> Attribute:
    def parse() -> Attribute:
        type = parser.parse_type()
        found = meta_of_type(type)
        return found.type if found and found.type == type else type

    return _remembered(parser, _TENSOR_TYPE, parse)


def parse_dictionary(parser: Parser) -> dict[str, Attribute]:
    def parse() -> dict[str, Attribute]:
        found = parser.parse_optional_attr_dict()
        return {key: TEXT.encode(text_of(v)) if isinstance(v, BytesAttr) else v for key, v in found.items()}

    return _remembered(parser, _DICTIONARY, parse)


def parse_value(parser: Parser) -> SSAValue:
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"value {operand.span.text} is used before it is defined", operand.span)
    return values[operand.index]


def parse_values(parser: Parser) -> list[SSAValue]:
    """In parentheses. A stage of a pipeline yields thousands, which are too many for the lexer."""
    if found := _PLAIN_VALUES.match(parser.lexer.input.content, parser.pos):
        known = [parser.ssa_values.get(name, ()) for name in found[1].split(", %")]
        if all(known):
            resume_from(parser, found.end())
            return [values[0] for values in known]
    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parse_value(parser))


def _peek(parser: Parser, pattern: re.Pattern[str]) -> bool:
    return pattern.match(parser.lexer.input.content, parser.pos) is not None


def parse_entry(parser: Parser, item: Callable[[Parser], _T]) -> _T | list[_T]:
    found = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, lambda: item(parser))
    return item(parser) if found is None else found


def parse_results(parser: Parser) -> list[Any]:
    def parse() -> list[Any]:
        return parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_entry(parser, parse_type))

    if parser.parse_optional_punctuation(":") is None:
        return []
    return list(_remembered(parser, _RESULTS, parse, context="results"))


def _parse_keywords(op: Op, parser: Parser) -> tuple[dict[str, Any], dict[str, list[SSAValue]]]:
    values: dict[str, Any] = {}
    fed: dict[str, list[SSAValue]] = {}
    while parser.parse_optional_punctuation(")") is None:
        start = parser.pos
        name = parser.parse_identifier()
        if name not in op.attribute or name in values:
            cause = "is given twice" if name in values else f"does not exist{suggest(name, op.attribute)}"
            parser.raise_error(f"{op.name}: attribute {name} {cause}", start)
        parser.parse_punctuation("=")
        if op.attribute[name].fed and _peek(parser, _NEXT_IS_VALUE):
            values[name] = AT_RUN_TIME
            fed[name] = list(flatten([parse_entry(parser, parse_value)]))
        else:
            values[name] = op.attribute[name].kind.parse(parser)
        if not _peek(parser, _CLOSE):
            parser.parse_punctuation(",")
    return values, fed


def _parse_operands(parser: Parser) -> list[Any]:
    """A value, a list or None for each, up to the first keyword or the closing bracket."""
    operands: list[Any] = []
    while not _peek(parser, _CLOSE) and not _peek(parser, _NEXT_IS_KEYWORD):
        if parser.parse_optional_keyword("none"):
            operands.append(None)
        else:
            operands.append(parse_entry(parser, parse_value))
        if not _peek(parser, _CLOSE):
            parser.parse_punctuation(",")
    return operands


class ParsedCall(NamedTuple):
    call: Call
    operands: list[SSAValue]
    result_types: list[Attribute]
    result_sizes: tuple[int, ...]
    attributes: dict[str, Attribute]


def parse_call(op: Op, parser: Parser) -> ParsedCall:
    """All that follows the op's name."""
    start = parser.pos
    parser.parse_punctuation("(")
    operands = _parse_operands(parser)
    values, fed = _remembered(parser, _KEYWORDS, lambda: _parse_keywords(op, parser), op)
    try:
        attributes = parse_dictionary(parser)
        results = parse_results(parser)
        operands, _ = op.bind(operands, {})
        for spec, entry in (*zip(op.operands, operands), *zip(op.results, results)):
            if entry is not None and isinstance(entry, list) != spec.is_list:
                raise ShapeError(f"{spec.name} is {'a list, in brackets' if spec.is_list else 'not a list'}")
        supplied = [fed.get(spec.name, []) for spec in op.fed]
        sizes, flat = flatten_with_sizes([*operands, *supplied])
        call = Call.flat(op, sizes, tuple(map(meta_of, flat)), values)
    except ShapeError as error:
        cause = str(error).removeprefix(op.name).lstrip()
        parser.raise_error(f"{op.name}: {cause}", start)
    result_sizes, result_types = flatten_with_sizes(results)
    return ParsedCall(call, flat, result_types, result_sizes, attributes)
