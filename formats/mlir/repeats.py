"""Parse each distinct line of a `.mlir` file once: layers repeat, and xDSL's parser is slow.

Lines are alike if they differ only in the names of their values, of their inputs and state, and in their attribute
dictionary.
"""

import re
from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation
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


class Repeats:
    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.first: dict[tuple[Any, ...], DefinedOp] = {}
        self.dictionaries: dict[str | None, Any] = {None: {}}

    def parse(self, parse_anew: Callable[[], Operation]) -> Operation:
        parser, source = self.parser, self.parser.lexer.input
        line = _LINE.match(source.content, parser.pos)
        if line is None:
            return parse_anew()
        texts = dict(_NAME.findall(line["call"]))
        fragments = _VALUE.split(_NAME.sub(r'\1 = ""', line["call"]) if texts else line["call"])
        names = _VALUE.findall(line["results"] or "")
        operands = [values[0] for name in fragments[1::2] if (values := parser.ssa_values.get(name))]
        key = (*fragments[::2], *[meta_of_type(value.type) for value in operands], line["types"], len(names), *texts)
        first = self.first.get(key)
        if first is None or not self.is_known(line):
            op = parse_anew()
            is_as_matched = parser.pos == line.end() and list(op.operands) == operands and len(op.results) == len(names)
            is_as_matched = is_as_matched and len(operands) == len(fragments) // 2
            if isinstance(op, DefinedOp) and is_as_matched and _takes_any_text(op, texts):
                self.first[key] = op
            return op
        attributes = self.dictionaries[line["dictionary"]]
        call = first.call.with_attributes(**texts) if texts else first.call
        op = first.from_call(call, operands, first.result_types, first.result_sizes, attributes)
        for name, result in zip(names, op.results):
            define_value(parser, name, result, Span(*line.span("results"), source))
        resume_from(parser, line.end())
        return op

    def is_known(self, line: re.Match[str]) -> bool:
        """Whether the line's dictionary can be had, and ends where it seems to."""
        parser, text = self.parser, line["dictionary"]
        if text not in self.dictionaries:
            resume_from(parser, line.start("dictionary"))
            found, end = parse_dictionary(parser), parser.pos
            resume_from(parser, line.start())
            if end < line.end("dictionary") or parser.lexer.input.content[line.end("dictionary") : end].strip():
                return False
            self.dictionaries[text] = found
        return True
