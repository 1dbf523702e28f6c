"""The order of the collectives becomes part of the dataflow."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import producers
from ...dialects.define.definition import pd
from ...dialects.dist.program import has_sub_meshes
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import Builder
from ...dialects.ir.control_flow import IfOp, WhileOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of_type
from ..base import Phase, Report
from .base import CommunicationPass, is_between_ranks, is_collective


def _communicates(op: Operation) -> bool:
    """A branch or a loop counts as one collective if it holds any. A pipeline's schedule orders its jobs."""
    if isinstance(op, IfOp | WhileOp):
        return any(map(_communicates, (inner for region in op.regions for inner in region.block.ops)))
    return isinstance(op, DefinedOp) and is_collective(op) and bool(op.operands) and is_between_ranks(op["over"])


def _chain(block: Block, report: Report) -> None:
    """Each collective follows the one before it. An edge that the dataflow has already is not added."""
    last: SSAValue | None = None
    count, follows = 0, dict[Operation, int]()
    for op in list(block.ops):
        follows[op] = max((follows[other] for other in producers(op)), default=0)
        if not _communicates(op):
            continue
        if last is not None and follows[op] < count:
            with Builder(op):
                op.operands[0] = pd.depend(op.operands[0], [last]).value
            report.count("dependencies")
        if result := next((value for value in op.results if meta_of_type(value.type)), None):
            last, count = result, count + 1
            follows[op] = count
        else:
            report.notes.append(f"{describe(op)}: it has no result, so later collectives cannot be made to follow it")


@dataclass(frozen=True)
class AutoParalSupplementDepPass(CommunicationPass):
    """Chain the collectives, so that any legal order of the ops runs them in one order."""

    name = "auto-parallel-supplement-explicit-dependencies"
    phase, priority, tolerance = Phase.STAGE, 90, 0

    def run(self, function: func.FuncOp, report: Report) -> None:
        if has_sub_meshes(function):
            raise PirkitError(f"{place(function)}: {self.name} cannot chain the collectives of several sub-meshes")
        body = function.body.block
        for block in [body, *(inner for op in ops_in(body) for region in op.regions for inner in region.blocks)]:
            _chain(block, report)
