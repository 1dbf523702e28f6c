"""Outline clusters of ops for a kernel compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region
from xdsl.traits import is_side_effect_free

from ...analysis.dataflow import producers
from ...analysis.dead_code import remove_dead_code
from ...analysis.order import topological_order
from ...dialects.define.definition import OPS, Op, pd
from ...dialects.dist.submeshes import sub_mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import interface
from ...dialects.ir.builder import ON
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ..base import Pass, PassType, Phase, Report
from ..outlining import enclose

# These run faster as library calls than as generated loops.
_LIBRARY_WORDS = ("matmul", "bmm", "einsum", "conv", "pool", "embedding", "linear", "rnn", "sort", "topk", "unique")


def _is_compilable(op: Op) -> bool:
    is_special = op.is_fused or op.in_place is True or "key" in op.attribute
    return not is_special and not any(word in op.name for word in _LIBRARY_WORDS)


def _clusters(block: Block, is_chosen: Callable[[Operation], bool]) -> dict[Operation, list[Operation]]:
    """Each op's unit: its cluster, or itself. Units come in an order that their operands and effects allow.

    An op's level counts the other ops on its longest path. A path that leaves a level never returns to it,
    so connected ops of one level make no cycle.
    """
    ops = list(block.ops)
    position, above = {op: i for i, op in enumerate(ops)}, {op: list(dict.fromkeys(producers(op))) for op in ops}
    effects = [op for op in ops if not isinstance(op, DefinedOp) and not is_side_effect_free(op)]
    for earlier, later in zip(effects, effects[1:]):
        above[later].append(earlier)
    level, leader = dict[Operation, int](), {op: op for op in ops}

    def find(op: Operation) -> Operation:
        while leader[op] is not op:
            leader[op] = op = leader[leader[op]]
        return op

    def parts(producer: Operation, op: Operation) -> bool:
        if is_chosen(producer):
            return sub_mesh_of(producer) != sub_mesh_of(op)
        return not is_op(producer, pd.data, pd.parameter)

    for op in ops:
        level[op] = max((level[p] + parts(p, op) for p in above[op]), default=0)
        for producer in above[op] if is_chosen(op) else ():
            if is_chosen(producer) and level[producer] == level[op]:
                leader[find(producer)] = op
    members: dict[Operation, list[Operation]] = {}
    for op in ops:
        members.setdefault(find(op), []).append(op)
    waits = {unit: {find(p) for op in inside for p in above[op]} - {unit} for unit, inside in members.items()}
    units = sorted(members, key=position.__getitem__)
    return {unit: members[unit] for unit in topological_order(units, waits.__getitem__)}


def _outline(ops: Sequence[Operation]) -> GroupOp:
    body, where = Block(ops), ops[0].location
    group = enclose(body, lambda types: GroupOp.create(result_types=types, regions=[Region(body)], location=where))
    if ON in ops[0].attributes and body.last_op is not None:
        group.attributes[ON] = body.last_op.attributes[ON] = ops[0].attributes[ON]
    return group


@dataclass(frozen=True)
class BuildCINNPass(Pass):
    """Outline acyclic clusters of compilable ops into cinn_op.group regions."""

    name = "build-cinn"
    phase, priority, type, tolerance = Phase.STAGE, 80, PassType.CINN_OPT, 0

    allow_ops: tuple[str, ...] = ()
    """If given, the only ops that may enter a cluster."""
    deny_ops: tuple[str, ...] = ()
    feed: tuple[str, ...] = ()
    """If given, the inputs that there will be."""
    fetch_list: tuple[str, ...] = ()
    """If given, the fetches to keep."""
    prune_program: bool = True

    @property
    def prunes_results(self) -> bool:
        return self.prune_program and bool(self.fetch_list)

    def run(self, function: func.FuncOp, report: Report) -> None:
        allowed, denied = (set(map(self._definition, names)) for names in (self.allow_ops, self.deny_ops))

        def is_chosen(op: Operation) -> bool:
            if not isinstance(op, DefinedOp) or op.DEFINITION.effect or op.name.startswith("dist."):
                return False
            return op.DEFINITION not in denied and (
                op.DEFINITION in allowed if allowed else _is_compilable(op.DEFINITION)
            )

        self._keep_wanted(function)
        blocks = [function.body.block]
        for block in blocks:
            blocks += [region.block for op in block.ops if isinstance(op, IfOp | WhileOp) for region in op.regions]
            last = block.last_op
            assert last is not None
            block.detach_op(last)
            for unit, ops in _clusters(block, is_chosen).items():
                for op in ops:
                    block.detach_op(op)
                block.add_op(_outline(ops) if is_chosen(unit) else unit)
                report.count("groups", is_chosen(unit))
            block.add_op(last)

    def _definition(self, name: str) -> Op:
        if (found := OPS.get(name) or OPS.get(f"pd_op.{name}")) is None:
            raise PirkitError(f"{self.name}: there is no op {name!r}{suggest(name, dir(pd))}")
        return found

    def _keep_wanted(self, function: func.FuncOp) -> None:
        variables, block = interface(function), function.body.block
        for option, names, known in (
            ("feed", self.feed, variables.inputs),
            ("fetch_list", self.fetch_list, variables.fetches),
        ):
            for name in (name for name in names if name not in known):
                raise PirkitError(
                    f"{self.name}: {option} names {name!r}, which the program lacks{suggest(name, known)}"
                )
        if not self.prune_program:
            return
        for name, variable in variables.fetches.items():
            if self.fetch_list and name not in self.fetch_list:
                block.erase_op(variable.op)
        remove_dead_code(block)
        for name, variable in variables.inputs.items():
            if self.feed and name not in self.feed:
                if variable.value.first_use is not None:
                    raise PirkitError(
                        f"{describe(variable.op)}: the results need input {name!r}, which feed leaves out"
                    )
                block.erase_op(variable.op)
