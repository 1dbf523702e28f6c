"""The region that holds a heterogeneous worker's ops."""

from typing import Self

from xdsl import irdl
from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ..define.kinds import INT64, TEXT
from ..ir.control_flow import yielded
from ..ir.syntax import parse_dictionary, parse_results, show_dictionary, show_results
from ..literals import parse_literal, quote


@irdl.irdl_op_definition
class HeterStageOp(irdl.IRDLOperation):
    """`ps.heter_listen_and_serv(stage = 1, device = "gpu:0") { ... }` runs its region once its operands have come."""

    name = "ps.heter_listen_and_serv"
    outputs = irdl.var_result_def()
    body = irdl.region_def("single_block")
    stage = irdl.prop_def(IntegerAttr)
    device = irdl.prop_def(StringAttr)
    traits = irdl.traits_def(RecursiveMemoryEffect())

    @staticmethod
    def labels(stage: int, device: str) -> dict:
        return {"stage": INT64.encode(stage), "device": TEXT.encode(device)}

    def verify_(self) -> None:
        if [value.type for value in yielded(self.body)] != list(self.result_types):
            raise VerifyException("its results are not of the types that it yields")

    def print(self, printer: Printer) -> None:
        printer.print_string(f"(stage = {self.stage.value.data}, device = {quote(self.device.data)}) ")
        printer.print_region(self.body)
        printer.print_string(show_dictionary(self.attributes) + show_results(self.results))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        for token in ("(", "stage", "="):
            parser.parse_characters(token)
        stage = parser.parse_integer(allow_boolean=False, allow_negative=False)
        for token in (",", "device", "="):
            parser.parse_characters(token)
        labels = cls.labels(stage, str(parse_literal(parser)))
        parser.parse_punctuation(")")
        regions, attributes = [parser.parse_region()], parse_dictionary(parser)
        return cls.create(properties=labels, regions=regions, attributes=attributes, result_types=parse_results(parser))
