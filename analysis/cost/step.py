"""What a step is for: the tokens that it reads, and how often it updates."""

from collections.abc import Iterable, Iterator, Mapping

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.definition import pd
from ...dialects.dist.jobs import JobOp
from ...dialects.interface import Variable
from ...dialects.ir.control_flow import IfOp, YieldOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of_type
from ..shapes.shards import Shape
from ..training_step import UPDATING
from .sizes import elements

_LOOKUPS = ("pd_op.embedding", "pd_op.c_embedding", "pd_op.fused_embedding_eltwise_layernorm")


def _is_looked_up(value: SSAValue) -> bool:
    """Whether an embedding reads the value, or integers that are computed from it."""
    values, seen = [value], {value}
    for current in values:
        for use in current.uses:
            op = use.operation
            if op.name in _LOOKUPS:
                return True
            job = op.parent_op() if isinstance(op, YieldOp) else None
            results = [job.results[use.index]] if isinstance(job, JobOp) else op.results
            for result in results:
                tensor = meta_of_type(result.type)
                if result not in seen and tensor is not None and tensor.dtype.kind in "iu":
                    seen.add(result)
                    values.append(result)
    return False


def tokens_per_step(inputs: Iterable[Variable], shapes: Mapping[str, Shape]) -> int | None:
    """The size of the largest input whose ids an embedding looks up. None if there is none."""
    ids = [variable for variable in inputs if variable.meta.dtype.kind in "iu" and _is_looked_up(variable.value)]
    return max((elements(shapes.get(variable.name, variable.meta.shape)) for variable in ids), default=None)


def _guards(ops: Iterable[Operation]) -> Iterator[IfOp]:
    return (op for op in ops if isinstance(op, IfOp) and UPDATING in op.attributes)


def merged_updates(block: Block) -> set[Operation]:
    """With gradient merge, the ops that run only on the step that updates."""
    return {op for guard in _guards(ops_in(block)) for op in ops_in(guard.then_region.block)}


def merged_steps(program: Operation) -> int:
    """How many steps the program takes for one update."""
    for guard in _guards(program.walk()):
        test = guard.condition.owner
        for count in (operand.owner for operand in test.operands) if isinstance(test, DefinedOp) else ():
            if isinstance(count, DefinedOp) and is_op(count, pd.full):
                return max(int(count["value"]), 1)
    return 1
