"""What is known before a run is computed before it: sizes, and everything that follows from the weights."""

from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ...analysis.dead_code import erase_dead_chains, remove_dead_code
from ...analysis.shapes.facts import Fact, known_attributes, results_of
from ...analysis.shapes.symbolic import SymbolicShapes
from ...analysis.weights import fold_constants
from ...dialects.define.definition import pd
from ...dialects.errors import ShapeError
from ...dialects.ir.builder import Builder, named_symbols
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of, meta_of_type
from ...formats.paddle.read.reshape_targets import fold_reshape_targets
from ..base import Form, Pass, Report


@dataclass(frozen=True)
class ConstantFoldingPass(Pass):
    """Compute once, on loading, whatever depends only on weights and constants."""

    name = "constant-folding-pass"
    needs = Form.WHOLE

    def run(self, function: func.FuncOp, report: Report) -> None:
        remove_dead_code(function.body.block)
        report.count("folded", fold_constants(function))


def _with_attributes(op: DefinedOp, known: dict[str, Any]) -> DefinedOp:
    """The op that takes over, or the same one if the values do not fit it."""
    operands, attributes = op.DEFINITION.bind((), named_symbols(op) | known)
    builder = Builder(op)
    builder.attributes = dict(op.attributes)
    try:
        builder.apply(op.DEFINITION, operands, attributes, op.result_types)
        made = builder.ops[-1]
        assert isinstance(made, DefinedOp)
        made.check()
    except ShapeError:
        builder.discard()
        return op
    for old, new in zip(op.results, made.results):
        old.replace_all_uses_with(new)
    return made


def _as_constant(op: DefinedOp, numbers: list[int]) -> DefinedOp:
    tensor = meta_of(op.results[0])
    with Builder(op):
        constant = pd.assign_value(shape=tensor.shape, dtype=tensor.dtype, values=numbers).value
    op.results[0].replace_all_uses_with(constant)
    return constant.owner


def _facts_of(op: DefinedOp, operands: list[Fact]) -> list[Fact]:
    try:
        return results_of(op.call, tuple(meta_of_type(value.type) for value in op.results), *operands)
    except ShapeError:
        return []  # a run reports it, if the op is ever reached


@dataclass(frozen=True)
class ShapeOptimizationPass(Pass):
    """Replace arithmetic on static sizes by constants, and operands that are then constant by attributes."""

    name = "shape-optimization-pass"
    needs = Form.WHOLE

    def run(self, function: func.FuncOp, report: Report) -> None:
        shapes = SymbolicShapes()
        facts: dict[SSAValue, Fact] = {}
        replaced: list[DefinedOp] = []

        def operands_of(op: DefinedOp) -> list[Fact]:
            return [facts.get(value) or Fact(meta_of_type(value.type)) for value in op.operands]

        for op in [op for op in ops_in(function.body.block) if isinstance(op, DefinedOp)]:
            known = known_attributes(op.call, operands_of(op))
            made = _with_attributes(op, known) if known else op
            shapes.follow(made)
            sizes = shapes.content(made.results[0]) if made.operands and made.results else None
            if sizes and not any(size.unknowns for size in sizes):
                replaced.append(made)
                made = _as_constant(made, [size.number for size in sizes])
                shapes.follow(made)
            if made is not op:
                replaced.append(op)
            facts.update(zip(made.results, _facts_of(made, operands_of(made))))
        report.count("simplified", len(set(replaced)))
        erase_dead_chains(replaced)
        if replaced:
            fold_reshape_targets(function.body.block)
