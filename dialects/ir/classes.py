"""Make the xDSL class of an op definition, so that xDSL's own passes and tools work on it."""

from typing import Any

from xdsl import irdl
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.traits import HasCanonicalizationPatternsTrait, MemoryWriteEffect, OpTrait, Pure

from ..define.call import has_operand_segments, has_result_segments
from ..define.definition import Op
from ..define.signature import call_by_name, parameter_names
from .builder import Builder, Symbol, named_symbols, value_of
from .operation import DefinedOp

_RESERVED = ("parent", "location", "attributes")
"""Fields of an op that its class does not list."""


class _Simplify(RewritePattern):
    """Replace an op by the simpler form that its definition knows."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, DefinedOp):
            return
        function = op.DEFINITION.simplify_function
        if function is None or op.call.operand_count != len(op.operands):
            return
        values = named_symbols(op)
        if "out" in parameter_names(function):
            values.setdefault("out", Symbol(op.results[0]))
        with Builder(like=op) as builder:
            simpler = call_by_name(function, values)
        if simpler is None or value_of(simpler).type != op.results[0].type:
            builder.discard()
        else:
            rewriter.replace(op, builder.ops, [value_of(simpler)])


class _Simplifiable(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return (_Simplify(),)


def make_class(op: Op) -> type[DefinedOp]:
    fields: dict[str, Any] = {"name": op.name, "__doc__": op.__doc__}
    for name, field in _declarations(op):
        while name in fields or name in _RESERVED or hasattr(DefinedOp, name):
            name += "_"
        fields[name] = field
    fields["irdl_options"] = _options(op)
    fields["traits"] = irdl.traits_def(*_traits(op))

    class_name = op.short_name.title().replace("_", "") + "Op"
    cls: type[DefinedOp] = irdl.irdl_op_definition(type(class_name, (DefinedOp,), fields))
    cls.DEFINITION = op
    # Ours checks all that IRDL's verifier does, and remembers the answer for each signature.
    cls.verify_ = DefinedOp.verify_
    return cls


def _declarations(op: Op) -> list[tuple[str, Any]]:
    """IRDL's field for each operand, result and attribute. It constrains no types: the op's relation does."""
    anything = irdl.AnyAttr()
    found: list[tuple[str, Any]] = []
    for operand in op.operands:
        if operand.is_list:
            found.append((operand.name, irdl.var_operand_def(anything)))
        elif operand.optional:
            found.append((operand.name, irdl.opt_operand_def(anything)))
        else:
            found.append((operand.name, irdl.operand_def(anything)))
    for attribute in op.fed:
        found.append((f"{attribute.name}_tensors", irdl.var_operand_def(anything)))
    for result in op.results:
        declare = irdl.var_result_def if result.is_list else irdl.result_def
        found.append((result.name, declare(anything)))
    for attribute in op.attributes:
        found.append((attribute.name, irdl.opt_prop_def(anything, prop_name=attribute.name)))
    return found


def _options(op: Op) -> tuple[irdl.IRDLOption, ...]:
    options: list[irdl.IRDLOption] = []
    if has_operand_segments(op):
        options.append(irdl.AttrSizedOperandSegments(as_property=True))
    if has_result_segments(op):
        options.append(irdl.AttrSizedResultSegments(as_property=True))
    return tuple(options)


def _traits(op: Op) -> list[OpTrait]:
    traits: list[OpTrait] = [MemoryWriteEffect() if op.effect else Pure()]
    if op.simplify_function:
        traits.append(_Simplifiable())
    return traits
