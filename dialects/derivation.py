"""How derived state is computed: a small program over other state, which the state's op holds as text.

As text it follows the op through every pass, and no pass or count takes its ops for the step's.
"""

import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError

from .caching import CACHE_SIZE
from .define.definition import pd
from .define.dims import flatten
from .define.kinds import TextKind
from .errors import ShapeError, require
from .ir.operation import DefinedOp, is_op
from .ir.xdsl_internals import resume_from
from .registration import LazyContext
from .types import DYNAMIC, meta_of_type

_BRACE_OR_TEXT = re.compile(r'[{}]|"(?:[^"\\\n]|\\.)*"|//.*')


class _OpsKind(TextKind):
    """The text of some ops, which is shown in braces as a region is."""

    def show(self, value: str) -> str:
        return "{\n" + textwrap.indent(value, "  ") + "\n}"

    def parse(self, parser: AttrParser) -> Any:
        assert isinstance(parser, Parser)
        content, start, depth = parser.lexer.input.content, parser.pos + 1, 1
        parser.parse_punctuation("{")
        for token in _BRACE_OR_TEXT.finditer(content, start):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if depth == 0:
                resume_from(parser, token.end())
                return textwrap.dedent(content[start : token.start()]).strip()
        parser.raise_error("this brace is never closed")


OpsText = Annotated[str, _OpsKind()]


def is_foldable(op: Operation) -> bool:
    """Whether the op gives the same tensors, of known shapes, whenever its operands are the same."""
    if not isinstance(op, DefinedOp) or op.DEFINITION.effect or not op.name.startswith("pd_op."):
        return False
    is_random = any(spec.is_random_key or spec.name == "seed" for spec in op.DEFINITION.attributes)
    if is_random or "ring_id" in op.DEFINITION.attribute or op.call.operand_count != len(op.operands):
        return False
    tensors = [meta_of_type(result.type) for result in op.results]
    return all(tensor is None or DYNAMIC not in tensor.shape for tensor in tensors)


class Derivation(NamedTuple):
    """It is shared, so nothing may edit its ops."""

    sources: list[DefinedOp]
    """The ops that read state."""
    steps: list[DefinedOp]
    result: SSAValue

    def evaluate(self, sources: Mapping[str, np.ndarray]) -> np.ndarray:
        values: dict[SSAValue, np.ndarray] = {op.results[0]: sources[op["name"]] for op in self.sources}
        with np.errstate(all="ignore"):
            for op in self.steps:
                operands = op.call.nest([values[value] for value in op.operands])
                values.update(zip(op.results, flatten(op.DEFINITION.run(operands, dict(op.call.attributes)))))
        return values[self.result]


def derivation_text(ops: Sequence[DefinedOp], result: SSAValue) -> str:
    """`ops` are all that `result` depends on, in order."""
    block, copies = Block(), dict[SSAValue, SSAValue]()
    for op in ops:
        copy = op.from_call(op.call, [copies[value] for value in op.operands], op.result_types, op.result_sizes)
        copies.update(zip(op.results, copy.results))
        block.add_op(copy)
    stream = io.StringIO()
    printer = Printer(stream)
    for op in block.ops:
        printer.print_op(op)
        printer.print_string("\n")
    printer.print_op(func.ReturnOp(copies[result]))
    return stream.getvalue()


@lru_cache(maxsize=CACHE_SIZE)
def parse_derivation(text: str) -> Derivation:
    context = LazyContext()
    context.load_dialect(func.Func)
    try:
        ops = list(Parser(context, f"{{{text}\n}}").parse_region().ops)
    except (ParseError, DiagnosticException, ValueError, OverflowError, RecursionError) as error:
        raise ShapeError(f"its derivation cannot be read: {getattr(error, 'msg', error)}") from None
    is_ended = bool(ops) and isinstance(ops[-1], func.ReturnOp) and len(ops[-1].operands) == 1
    require(is_ended, "its derivation must end by returning one tensor")
    found = Derivation([], [], ops[-1].operands[0])
    require(meta_of_type(found.result.type) is not None, "its derivation must end by returning one tensor")
    defined: set[SSAValue] = set()
    for op in ops:
        require(defined.issuperset(op.operands), "its derivation reads a value before it is defined")
        defined.update(op.results)
    for op in ops[:-1]:
        is_source = is_op(op, pd.parameter, pd.data) and isinstance(op, DefinedOp) and _is_persistable(op)
        require(is_source or is_foldable(op), f"its derivation holds {op.name}, which differs from step to step")
        assert isinstance(op, DefinedOp)
        op.check()
        (found.sources if is_source else found.steps).append(op)
    return found


def _is_persistable(op: DefinedOp) -> bool:
    return op.DEFINITION is pd.parameter or op["persistable"]
