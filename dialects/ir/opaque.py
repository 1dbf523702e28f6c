"""Ops, types and attributes that pirkit does not know. They are carried through and written back intact."""

from typing import Any

from xdsl import irdl
from xdsl.dialects.builtin import BytesAttr, StringAttr
from xdsl.ir import Data, TypeAttribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from ..literals import parse_name, quote, text_of
from .xdsl_internals import FastOperation


class _Json(Data[str]):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parse_name(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{quote(self.data)}>")


@irdl.irdl_attr_definition
class OpaqueType(_Json, TypeAttribute):
    """A type, as Paddle's JSON has it."""

    name = "pd_op.opaque_type"


@irdl.irdl_attr_definition
class OpaqueAttr(_Json):
    """An attribute, as Paddle's JSON has it."""

    name = "pd_op.opaque_attr"


@irdl.irdl_op_definition
class OpaqueOp(FastOperation):
    """An unknown op. It may have any effect, and needs its operands whole.

    `operand_layout` and `result_layout` restore Paddle's lists: `t` is a tensor, `-` is absent, and a number is a
    list of that length. An in-place op has one more result for each operand: that operand, afterwards.
    """

    name = "pd_op.opaque"
    inputs = irdl.var_operand_def()
    outputs = irdl.var_result_def()
    bodies = irdl.var_region_def()
    op_name = irdl.prop_def(StringAttr | BytesAttr)
    operand_layout = irdl.prop_def(StringAttr)
    result_layout = irdl.prop_def(StringAttr)
    traits = irdl.traits_def(NoTerminator())

    @property
    def paddle_name(self) -> str:
        name: Any = self.op_name
        return text_of(name)
