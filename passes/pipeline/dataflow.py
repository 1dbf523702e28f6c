"""What each op of a micro-batched program depends on, and so when it can run."""

from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import data_producers, values_read
from ...dialects.define.definition import dist, pd
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.errors import PirkitError
from ...dialects.interface import is_state
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe


def is_source(op: object) -> bool:
    return is_op(op, pd.data, pd.parameter)


def _over_micro(op: Operation) -> bool:
    groups = op.call.attributes.values() if isinstance(op, DefinedOp) else ()
    return any(isinstance(group, Mesh) and MICRO in group.names for group in groups)


def _blamed(op: Operation) -> str:
    """A collective is named by the op that it serves."""
    while op.name.startswith("dist.") and op.results and (use := op.results[0].first_use):
        op = use.operation
    return describe(op)


@dataclass
class Dataflow:
    above: dict[Operation, list[Operation]]
    varying: set[Operation]
    """Ops whose results differ between micro-batches."""
    level: dict[Operation, int]
    """How many accumulations lie on the longest path to the op."""
    stateful: set[Operation]
    """Ops that depend on state."""
    early: set[Operation]
    """Ops that some varying op waits for."""

    @staticmethod
    def of(block: Block) -> "Dataflow":
        flow = Dataflow({op: data_producers(op) for op in block.ops}, set(), {}, set(), set())
        for op, above in flow.above.items():
            over_micro = [inner for inner in op.walk() if _over_micro(inner)]
            for inner in over_micro:
                if is_op(inner, *COLLECTIVES) and not (inner is op and is_accumulation(op)):
                    raise PirkitError(f"{_blamed(inner)}: it needs values of several micro-batches at once")
            if not is_accumulation(op) and (over_micro or any(p in flow.varying for p in above)):
                flow.varying.add(op)
            flow.level[op] = max((flow.level[p] for p in above), default=0) + is_accumulation(op)
            if is_state(op) or isinstance(op, OpaqueOp) or any(p in flow.stateful for p in above):
                flow.stateful.add(op)
        for op, above in reversed(flow.above.items()):
            if op in flow.varying or op in flow.early:
                flow.early.update(above)
        return flow

    def is_repeatable(self, op: Operation) -> bool:
        """Work on inputs alone, or on state alone, is done by each job that needs it, and never sent."""
        if is_source(op) or is_accumulation(op) or not op.results or isinstance(op, OpaqueOp):
            return False
        if op in self.varying:
            return op not in self.stateful
        return not self.level[op] and (op in self.early or op not in self.stateful)

    def blocking(self) -> list[DefinedOp]:
        """Reductions of activations over the whole batch that a micro-batch would have to wait for."""
        return [
            op
            for op in self.above
            if isinstance(op, DefinedOp) and is_accumulation(op) and op in self.early and op in self.stateful
        ]


def settle_ports(block: Block, flow: Dataflow, micro: Mesh) -> bool:
    """A loop's counter is made with each micro-batch, but is the same for all: a port gets their maximum."""
    ports = [op for op in block.ops if op in flow.varying and is_op(op, pd.fetch, pd.write_back)]
    for op in ports:
        with Builder(op):
            op.operands = [dist.all_reduce(op.operands[0], over=micro, kind="max").value]
    return bool(ports)


def refuse_blocking(flow: Dataflow) -> None:
    for op in flow.blocking():
        hint = "; set local_statistics = true to take it over each micro-batch" * (op.DEFINITION is dist.all_reduce)
        raise PirkitError(
            f"{_blamed(op)}: it needs activations of the whole batch, which micro-batches cannot give{hint}"
        )


def use_local_statistics(block: Block, flow: Dataflow) -> None:
    """Give each micro-batch its own estimate of a sum over the batch. What runs once still sees the true sum."""
    blocking = {op for op in flow.blocking() if op.DEFINITION is dist.all_reduce}
    local: dict[SSAValue, SSAValue] = {}
    for op in list(block.ops):
        if op in blocking and isinstance(op, DefinedOp):
            with Builder(op):
                own = Symbol(op.operands[0])
                local[op.results[0]] = (own * op["over"].size if op["kind"] == "sum" else own).value
        elif any(value in local for value in values_read(op)):
            if op in flow.varying:
                for inner in op.walk():
                    inner.operands = [local.get(value, value) for value in inner.operands]
            elif op in flow.early and not is_accumulation(op):
                block.insert_op_before(op.clone(local), op)
