"""Ops with regions: `if`, `while` and `cinn_op.group`. A region reads outer values freely and ends in a yield."""

from collections.abc import Sequence
from typing import Self

from xdsl import irdl
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ..types import DYNAMIC, meta_of_type, product
from .syntax import parse_dictionary, parse_results, parse_values, show_dictionary, show_results
from .xdsl_internals import FastOperation


@irdl.irdl_op_definition
class YieldOp(FastOperation):
    """Hands a region's values to its op. In a loop, the first is the next condition."""

    name = "pd_op.yield"
    values = irdl.var_operand_def()
    traits = irdl.traits_def(IsTerminator(), Pure())

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        printer.print_string(show_dictionary(self.attributes))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.create(operands=parse_values(parser), attributes=parse_dictionary(parser))


def yielded(region: Region) -> Sequence[SSAValue]:
    last = region.block.last_op if len(region.blocks) == 1 else None
    if not isinstance(last, YieldOp):
        raise VerifyException("a region must be one block that ends in pd_op.yield")
    return tuple(last.operands)


def _expect_types(what: str, values: Sequence[SSAValue], wanted: Sequence[SSAValue]) -> None:
    if len(values) != len(wanted):
        raise VerifyException(f"there are {len(values)} {what}, but {len(wanted)} results")
    for value, other in zip(values, wanted):
        given = meta_of_type(value.type)
        declared = meta_of_type(other.type)
        fits = given.admits(declared.shape, declared.dtype) if given and declared else value.type == other.type
        if not fits:
            raise VerifyException(f"one of the {what} is {value.type}, but its result is {other.type}")


def _expect_condition(values: Sequence[SSAValue]) -> None:
    found = meta_of_type(values[0].type) if values else None
    if found is None or found.dtype.kind != "b" or product(found.shape) not in (1, DYNAMIC):
        raise VerifyException(f"the condition must be one boolean, not {values[0].type if values else 'missing'}")


class _RegionOp(FastOperation):
    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        for index, region in enumerate(self.regions):
            printer.print_string(" else " if index else " ")
            printer.print_region(region)
        printer.print_string(show_dictionary(self.attributes) + show_results(self.results))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parse_values(parser)
        regions = [parser.parse_region()]
        if parser.parse_optional_keyword("else"):
            regions.append(parser.parse_region())
        attributes = parse_dictionary(parser)
        types = parse_results(parser)
        if not all(isinstance(type, Attribute) for type in types):
            parser.raise_error(f"{cls.name} has no list among its results")
        return cls.create(operands=operands, regions=regions, attributes=attributes, result_types=types)


@irdl.irdl_op_definition
class IfOp(_RegionOp):
    name = "pd_op.if"
    condition = irdl.operand_def()
    outputs = irdl.var_result_def()
    then_region = irdl.region_def("single_block")
    else_region = irdl.region_def("single_block")
    traits = irdl.traits_def(RecursiveMemoryEffect())

    def verify_(self) -> None:
        _expect_condition(self.operands)
        for region in self.regions:
            _expect_types("yielded values", yielded(region), self.results)
            _expect_types("block arguments", region.block.args, ())


@irdl.irdl_op_definition
class WhileOp(_RegionOp):
    name = "pd_op.while"
    condition = irdl.operand_def()
    inputs = irdl.var_operand_def()
    outputs = irdl.var_result_def()
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(RecursiveMemoryEffect())

    @property
    def block(self) -> Block:
        return self.body.block

    def verify_(self) -> None:
        _expect_condition(self.operands)
        _expect_condition(yielded(self.body))
        _expect_types("inputs", self.inputs, self.results)
        _expect_types("block arguments", self.block.args, self.results)
        _expect_types("yielded values", yielded(self.body)[1:], self.results)


@irdl.irdl_op_definition
class GroupOp(_RegionOp):
    """A cluster of ops for a kernel compiler. It runs its region once."""

    name = "cinn_op.group"
    outputs = irdl.var_result_def()
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(RecursiveMemoryEffect())

    def verify_(self) -> None:
        _expect_types("yielded values", yielded(self.body), self.results)
        _expect_types("block arguments", self.body.block.args, ())
