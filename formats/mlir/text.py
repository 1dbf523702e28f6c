"""The `.mlir` form."""

import io
from collections.abc import Sequence
from typing import Any

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp, UnknownLoc
from xdsl.ir import Block, Dialect, Operation, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError

from ...dialects.errors import PirkitError, suggest
from ...dialects.ir.xdsl_internals import append, location, resume_from
from ...dialects.registration import DIALECT_ATTRIBUTES, LazyContext, op_names
from ..limits import MAX_NESTING
from .repeats import Repeats
from .signatures import read_signatures, with_signatures


def new_context(allow_unregistered: bool = False) -> Context:
    context = LazyContext(allow_unregistered=allow_unregistered)
    for name, factory in get_all_dialects().items():
        context.register_dialect(name, factory)
    for name, attributes in DIALECT_ATTRIBUTES.items():
        context.load_dialect(Dialect(name, [], attributes))
    return context


class _Parser(Parser):
    """Gives each op its line, and suggests a name for an unknown one."""

    def __init__(self, context: Context, text: str, name: str, first_line: int) -> None:
        super().__init__(context, text, name)
        self._line, self._counted, self._depth = first_line, 0, 0
        self._repeats = Repeats(self)
        self.spellings: dict[SSAValue, str] = {}
        """The names of functions' arguments, of which xDSL keeps only the stem."""

    def parse_operation(self) -> Operation:
        here = self._location_of(self.pos)
        self._depth += 1
        if self._depth > MAX_NESTING + 3:  # the module, the function and the op itself
            self.raise_error(f"regions are nested more than {MAX_NESTING} deep")
        op = self._repeats.parse_first(super().parse_operation)
        self._depth -= 1
        if isinstance(op.location, UnknownLoc):
            op.location = here
        return op

    def _parse_block_body(self, block: Block) -> None:
        """Lines that repeat do not go through the lexer."""
        while True:
            position = self.pos
            while repeated := self._repeats.repeat_at(position):
                op, end = repeated
                op.location = self._location_of(position)
                append(block, op)
                position = end
            resume_from(self, position)
            if (op := self.parse_optional_operation()) is None:
                return
            block.add_op(op)

    def _location_of(self, start: int) -> FileLineColLoc:
        source = self.lexer.input
        self._line += source.content.count("\n", self._counted, start)
        self._counted = start
        return location(source.name, self._line, start - source.content.rfind("\n", 0, start))

    def parse_optional_region(self, arguments: Sequence[Parser.Argument] | None = None) -> Region | None:
        region = super().parse_optional_region(arguments)
        if region is not None and arguments:
            self.spellings.update(zip(region.blocks[0].args, (argument.name.text[1:] for argument in arguments)))
        return region

    def _get_op_by_name(self, name: str) -> type[Operation]:
        found = self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
        return found or self.raise_error(f"there is no op {name}{suggest(name, op_names())}")


def parse_mlir(text: str, name: str, context: Context | None = None, first_line: int = 1) -> ModuleOp:
    parser: Any = None
    try:
        parser = _Parser(context or new_context(), text, name, first_line)
        module = parser.parse_module()
    except ParseError as error:
        position, cause = error.span.start, error.msg
    except RecursionError:
        position, cause = parser.pos, "regions or attributes are nested too deeply"
    except (DiagnosticException, PirkitError, ValueError, OverflowError) as error:
        position, cause = parser.pos if parser else 0, str(error)
    else:
        if isinstance(module.location, UnknownLoc):
            module.location = location(name, 0, 0)
        read_signatures(module, parser.spellings)
        return module
    line, column = first_line + text.count("\n", 0, position), position - text.rfind("\n", 0, position)
    raise PirkitError(f"{name}:{line}:{column}: {cause[:500]}")


def print_mlir(module: ModuleOp, generic: bool = False) -> str:
    stream = io.StringIO()
    Printer(stream, print_generic_format=generic).print_op(with_signatures(module, generic))
    return stream.getvalue() + "\n"
