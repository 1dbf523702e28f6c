"""Parse each distinct line of a `.mlir` file once: layers repeat, and xDSL's parser is slow.

Lines are alike if they differ only in the names of their values, of their inputs and state, and in their attribute
dictionary.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.parser import Parser
from xdsl.utils.lexer import Span

from ...dialects.define.kinds import TEXT
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.syntax import parse_dictionary
from ...dialects.ir.xdsl_internals import define_value, resume_from
from ...dialects.types import meta_of_type

_LINE = re.compile(
    r"""(?:(?P<results>%\w+(?:,\ %\w+)*)\ =\ )?
    (?P<call>[a-z_]+\.\w+\([^()\n]*\))
    (?:\ (?P<dictionary>\{[^{}\n]*\}))?
    (?P<types>\ :\ [^()/\n]*)?
    \n\s*(?=[%}]|[a-z_]+\.)""",
    re.VERBOSE | re.ASCII,
)
_VALUE = re.compile(r"%(\w+)", re.ASCII)
_NAME = re.compile(r'\b(name|initial_from) = "([\w.@/-]+)"', re.ASCII)


def _takes_any_text(op: DefinedOp, texts: dict[str, str]) -> bool:
    specs = op.DEFINITION.attribute
    return all(key in specs and specs[key].kind is TEXT and op[key] == text for key, text in texts.items())


class _Line(NamedTuple):
    match: re.Match[str]
    key: tuple[Any, ...]
    """Equal for lines that are alike."""
    results: list[str]
    operands: list[SSAValue]
    texts: dict[str, str]


class Repeats:
    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.first: dict[tuple[Any, ...], DefinedOp] = {}
        self.dictionaries: dict[str | None, Any] = {None: {}}

    def parse_first(self, parse: Callable[[], Operation]) -> Operation:
        """The op at the parser's position, which later lines may then repeat."""
        line = self._line_at(self.parser.pos)
        op = parse()
        if line is not None and isinstance(op, DefinedOp) and self.parser.pos == line.match.end():
            is_as_matched = list(op.operands) == line.operands and len(op.results) == len(line.results)
            if is_as_matched and _takes_any_text(op, line.texts):
                self.first[line.key] = op
        return op

    def repeat_at(self, position: int) -> tuple[Operation, int] | None:
        """The op of a line that repeats an earlier one, and where the next line starts."""
        line = self._line_at(position)
        if line is None or (first := self.first.get(line.key)) is None or not self._has_dictionary(line.match):
            return None
        call = first.call.with_attributes(**line.texts) if line.texts else first.call
        attributes = self.dictionaries[line.match["dictionary"]]
        op = first.from_call(call, line.operands, first.result_types, first.result_sizes, attributes)
        for name, result in zip(line.results, op.results):
            define_value(self.parser, name, result, Span(*line.match.span("results"), self.parser.lexer.input))
        return op, line.match.end()

    def _line_at(self, position: int) -> _Line | None:
        match = _LINE.match(self.parser.lexer.input.content, position)
        if match is None:
            return None
        results, call, _, types = match.groups()
        texts: dict[str, str] = {}
        if '"' in call:
            parts = _NAME.split(call)
            call, texts = "\n".join(parts[::3]), dict(zip(parts[1::3], parts[2::3]))
        fragments = _VALUE.split(call)
        try:
            operands = [self.parser.ssa_values[name][0] for name in fragments[1::2]]
        except LookupError:
            return None
        names = _VALUE.findall(results or "")
        key = (*fragments[::2], *[meta_of_type(value.type) for value in operands], types, len(names), *texts)
        return _Line(match, key, names, operands, texts)

    def _has_dictionary(self, line: re.Match[str]) -> bool:
        """Whether the line's dictionary can be had, and ends where it seems to."""
        parser, text = self.parser, line["dictionary"]
        if text not in self.dictionaries:
            resume_from(parser, line.start("dictionary"))
            found, end = parse_dictionary(parser), parser.pos
            if end < line.end("dictionary") or parser.lexer.input.content[line.end("dictionary") : end].strip():
                return False
            self.dictionaries[text] = found
        return True
