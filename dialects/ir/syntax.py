"""The custom syntax of every defined op. It reads like a Python call:

    %y = pd_op.sum(%x, axis = [0]) {struct_name = "/Net/"} : tensor<4xf32>

An absent operand or result is `none`, a list is in brackets, and attributes at their default are left out.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from xdsl.dialects.builtin import BytesAttr, StringAttr, UnitAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer

from ..define.call import Call
from ..define.definition import AT_RUN_TIME, Op, map_tensors
from ..define.dims import flatten
from ..define.kinds import TEXT
from ..define.signature import REQUIRED
from ..errors import ShapeError, suggest
from ..literals import quote, show_name, text_of
from ..types import meta_of, meta_of_type
from .xdsl_internals import resume_from

if TYPE_CHECKING:
    from .operation import DefinedOp

_T = TypeVar("_T")
_OpT = TypeVar("_OpT", bound="DefinedOp")
_TENSOR_TYPE = re.compile(r"tensor<[^<>\n]*>")
_DICTIONARY = re.compile(r"\{[^{}\n]*\}")
_KEYWORDS = re.compile(r"[a-z_][^()%\n]*\)")
_NEXT_IS_KEYWORD = re.compile(r"\w+\s*=")


@lru_cache(maxsize=1 << 16)
def _template(call: Call) -> list[str]:
    """The argument list, cut where the operands' names go."""

    def show(entry: Any) -> str:
        return f"[{', '.join(entry)}]" if isinstance(entry, list) else entry or "none"

    holes = ["\0"] * len(call.metas)
    parts = [show(entry) for entry in call.nest(holes)]
    while parts and parts[-1] == "none":
        parts.pop()
    fed = call.fed(holes)
    for spec in call.op.attributes:
        if spec.name in fed:
            parts.append(f"{spec.name} = {show(fed[spec.name] if len(fed[spec.name]) > 1 else holes[0])}")
        elif spec.default is REQUIRED or repr(call.attributes[spec.name]) != repr(spec.default):
            parts.append(f"{spec.name} = {spec.kind.show(call.attributes[spec.name])}")
    return f"({', '.join(parts)})".split("\0")


def show_type(type: Attribute) -> str:
    found = meta_of_type(type)
    return found.text if found and found.type is type else str(type)


def show_attribute(attribute: Any) -> str:
    if (text := attribute.__dict__.get("text")) is None:
        text = quote(text_of(attribute)) if isinstance(attribute, StringAttr | BytesAttr) else str(attribute)
        object.__setattr__(attribute, "text", text)
    return text


def show_dictionary(attributes: Mapping[str, Attribute]) -> str:
    entries = (
        show_name(name) if isinstance(value, UnitAttr) else f"{show_name(name)} = {show_attribute(value)}"
        for name, value in attributes.items()
    )
    return f" {{{', '.join(entries)}}}" if attributes else ""


def show_results(entries: Sequence[Any]) -> str:
    shown = (
        f"[{', '.join(show_type(value.type) for value in entry)}]" if isinstance(entry, list) else show_type(entry.type)
        for entry in entries
    )
    return f" : {', '.join(shown)}" if entries else ""


def print_op(op: DefinedOp, printer: Printer) -> None:
    try:
        pieces = _template(op.call)
        is_flat = not any(spec.is_list for spec in op.DEFINITION.results)
        results = show_results(op.results if is_flat else op.nested_results())
    except ShapeError:
        # xDSL prints an op that does not verify as part of the diagnostic.
        printer.print_op_with_default_format(op)
        return
    for piece, operand in zip(pieces, op.operands):
        printer.print_string(piece)
        printer.print_ssa_value(operand)
    printer.print_string(pieces[-1] + show_dictionary(op.attributes) + results)


def _remembered(parser: Parser, extent: re.Pattern[str], parse: Callable[[], _T], context: object = None) -> _T:
    """Parse a piece of text once for each file: layers repeat, and xDSL's parser is slow."""
    found = extent.match(parser.lexer.input.content, parser.pos)
    if found is None:
        return parse()
    memory, key = parser.__dict__.setdefault("_remembered", {}), (found[0], context)
    if key in memory:
        resume_from(parser, found.end())
        return memory[key]
    value = parse()
    if parser.pos >= found.end() and not parser.lexer.input.content[found.end() : parser.pos].strip():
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


def _peek(parser: Parser, pattern: re.Pattern[str]) -> bool:
    return pattern.match(parser.lexer.input.content, parser.pos) is not None


def parse_entry(parser: Parser, item: Callable[[Parser], _T]) -> _T | list[_T]:
    found = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, lambda: item(parser))
    return item(parser) if found is None else found


def parse_results(parser: Parser) -> list[Any]:
    if parser.parse_optional_punctuation(":") is None:
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_entry(parser, parse_type))


_FED = re.compile(r"\[?\s*%")
_CLOSE = re.compile(r"\)")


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
        if op.attribute[name].fed and _peek(parser, _FED):
            values[name], fed[name] = AT_RUN_TIME, list(flatten([parse_entry(parser, parse_value)]))
        else:
            values[name] = op.attribute[name].kind.parse(parser)
        if not _peek(parser, _CLOSE):
            parser.parse_punctuation(",")
    return values, fed


def parse_op(cls: type[_OpT], parser: Parser) -> _OpT:
    op, start = cls.DEFINITION, parser.pos
    parser.parse_punctuation("(")
    operands: list[Any] = []
    while not _peek(parser, _CLOSE) and not _peek(parser, _NEXT_IS_KEYWORD):
        operands.append(None if parser.parse_optional_keyword("none") else parse_entry(parser, parse_value))
        if not _peek(parser, _CLOSE):
            parser.parse_punctuation(",")
    values, fed = _remembered(parser, _KEYWORDS, lambda: _parse_keywords(op, parser), op)
    try:
        attributes, results = parse_dictionary(parser), parse_results(parser)
        operands, _ = op.bind(operands, {})
        for spec, entry in (*zip(op.operands, operands), *zip(op.results, results)):
            if entry is not None and isinstance(entry, list) != spec.is_list:
                raise ShapeError(f"{spec.name} is {'a list, in brackets' if spec.is_list else 'not a list'}")
        supplied = [fed.get(spec.name, []) for spec in op.fed]
        call = Call.of(op, map_tensors(meta_of, operands), values, map_tensors(meta_of, supplied))
    except ShapeError as error:
        parser.raise_error(f"{op.name}: {str(error).removeprefix(op.name).lstrip()}", start)
    flat = [value for value in flatten([*operands, *supplied]) if value is not None]
    sizes = [len(entry) if isinstance(entry, list) else 1 for entry in results]
    return cls.from_call(call, flat, list(flatten(results)), sizes, attributes)
