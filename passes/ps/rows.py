"""Which values of a step are rows of a table, and what an update does to the rows that a batch does not use."""

from collections.abc import Collection, Iterator
from enum import Enum, auto

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.interface import Interface, interface, is_state
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ps import ops as ps
from ...dialects.types import ABSENT, meta_of
from .editing import name_of, own_ops

GRADIENT_OPS = (pd.embedding_grad, *ps.PUSHES)
TABLE_OPS = (pd.embedding, *ps.LOOKUPS, *GRADIENT_OPS)


class NotByRow(Exception):
    """An op needs more of a table than single rows."""

    def __init__(self, op: Operation) -> None:
        self.op = op


def row_values(table: SSAValue, variables: Interface, barred: Collection[Operation] = ()) -> list[SSAValue]:
    """The table, its gradient, its optimizer's state and all between them. None of the `barred` ops may touch one."""
    found = [table]
    for value in found:
        for op in (value.owner, *(use.operation for use in value.uses)):
            assert isinstance(op, Operation)
            found += [
                other for other in dict.fromkeys(_joined(op, value, table, variables, barred)) if other not in found
            ]
    return found


def _joined(
    op: Operation, value: SSAValue, table: SSAValue, variables: Interface, barred: Collection[Operation]
) -> Iterator[SSAValue]:
    if not isinstance(op, DefinedOp) or not isinstance(op.parent_op(), func.FuncOp):
        raise NotByRow(op)
    if op.DEFINITION in TABLE_OPS:
        own = [op["weight"], *(op.results if op.DEFINITION in GRADIENT_OPS else ())]
        if own[0] is not table or value not in own:
            raise NotByRow(op)
        yield from own
    elif is_state(op) or op.DEFINITION is pd.write_back:
        if op["name"] not in variables.state:
            raise NotByRow(op)
        yield from (side[op["name"]].value for side in (variables.state, variables.writes) if op["name"] in side)
    else:
        relation = op.call.relation
        if relation is None or op in barred or op.DEFINITION.effect:
            raise NotByRow(op)
        factors = dict(zip([*op.operands, *op.results], [*relation.operands, *relation.results]))
        row = (factors[value] or (0,))[0]
        alike = [other for other, own in factors.items() if own and row in own and other.type != ABSENT]
        is_row_wise = all(meta_of(x).shape == meta_of(table).shape and factors[x][:1] == (row,) for x in alike)  # pyright: ignore[reportOptionalSubscript]
        if relation.factors[row].whole or not is_row_wise or not set(alike) & set(op.operands):
            raise NotByRow(op)
        yield from alike


def served_rows(server: func.FuncOp, table: DefinedOp) -> set[SSAValue]:
    """The same on the server, where they follow from the table's state and inputs."""
    names, found = {*table["state"], *table["inputs"]}, set[SSAValue]()
    for op in own_ops(server):
        if is_op(op, pd.data, pd.parameter):
            found.update(op.results if name_of(op) in names else ())
        elif isinstance(op, DefinedOp) and op.DEFINITION is ps.listen_and_serv:
            found.update(value for name, value in zip(op["names"], op.results) if name in names)
        elif isinstance(op, DefinedOp) and (relation := op.call.relation):
            rows = {own[0] for value, own in zip(op.operands, relation.operands) if value in found}
            found.update(
                x for x, own in zip(op.results, relation.results) if own and own[0] in rows and x.type != ABSENT
            )
    return found


class Idle(Enum):
    """What becomes of a row whose gradient is zero."""

    STILL = auto()
    SKIPPED = auto()
    """It would move, but the optimizer's `lazy_mode` asks to leave it."""
    MOVING = auto()


def _keeps_zeros(op: DefinedOp, zeros: set[SSAValue]) -> bool:
    """Whether rows of zeros stay so, and add nothing to any other result."""
    if is_op(op, pd.add_n, pd.add):
        return zeros.issuperset(op.operands)
    if is_op(op, pd.scale, pd.clip):
        is_known = op.call.operand_count == len(op.operands)
        return is_known and (op["bias"] == 0 if is_op(op, pd.scale) else op["min"] <= 0 <= op["max"])
    if is_op(op, pd.divide):
        return op["y"] not in zeros
    plain = (pd.multiply, pd.cast, pd.assign, pd.square, pd.sum, pd.squared_l2_norm, pd.clip_by_norm)
    return is_op(op, *plain, pd.check_finite_and_unscale)


def idle_rows(server: func.FuncOp, table: DefinedOp) -> Idle:
    rows, state = served_rows(server, table), interface(server).state
    zeros, verdict = rows - {state[name].value for name in table["state"]}, Idle.STILL
    for op in own_ops(server):
        read = rows.intersection(op.operands)
        if not read or not isinstance(op, DefinedOp):
            continue
        if op.DEFINITION is pd.write_back:
            is_idle = read.isdisjoint(zeros)
        elif is_op(op, pd.sgd, pd.adagrad) or (is_op(op, pd.adam, pd.adamw) and op["lazy_mode"]):
            is_idle = op["grad"] in zeros
            zeros.difference_update(op.results)
            verdict = Idle.SKIPPED if is_op(op, pd.adam, pd.adamw) else verdict
        else:
            is_idle = is_op(op, dist.expect_equal_sizes) or (read <= zeros and _keeps_zeros(op, zeros))
        if not is_idle:
            return Idle.MOVING
    return verdict
