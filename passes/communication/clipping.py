"""A global norm takes one scalar all-reduce, in which each shard of a gradient counts once."""

from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ...dialects.define.definition import Op, dist, pd
from ...dialects.dist.placement import Mesh
from ...dialects.dist.program import mesh_of
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_in
from ...dialects.pd_op.common.bodies import as_dtype
from ...dialects.types import is_float, meta_of, product
from ..base import Report
from .base import CommunicationPass, Replicas

_SQUARES = (pd.squared_l2_norm, pd.square)


@dataclass(frozen=True)
class _Term:
    """The sum of a tensor's elements, squared first if there is an op for that, over the ranks along some axes."""

    value: SSAValue
    axes: frozenset[str]
    square: Op | None = None


@dataclass
class _Sum:
    terms: list[_Term] = field(default_factory=list)
    ops: list[DefinedOp] = field(default_factory=list)
    """What adds the terms up now, readers first."""


def _keeps_total(op: DefinedOp) -> bool:
    """Whether the elements of its result add up to those of its operands."""
    result = meta_of(op.results[0])
    if len(op.operands) != op.call.operand_count or not all(is_float(m.dtype) for m in op.call.metas):
        return False
    if is_op(op, pd.cast, pd.sum):
        return result.dtype == op.call.metas[0].dtype or result.dtype.itemsize > op.call.metas[0].dtype.itemsize
    if is_op(op, pd.add):
        return result.is_static and all(m is result for m in op.call.metas)
    return True


def _unfold(root: DefinedOp, replicas: Replicas) -> _Sum:
    def source(value: SSAValue, *definitions: Op) -> DefinedOp | None:
        op = value.owner
        is_own = isinstance(op, DefinedOp) and op.parent is root.parent and value.has_one_use()
        return op if is_own and isinstance(op, DefinedOp) and is_op(op, *definitions) else None

    def joining(value: SSAValue, axes: frozenset[str], collective: Op) -> DefinedOp | None:
        op = source(value, collective)
        fits = op and replicas.may_change(value) and axes.isdisjoint(op["over"].names)
        return op if op and fits and op.call.attributes.get("kind", "sum") == "sum" else None

    found, waiting = _Sum(), [_Term(root.operands[0], frozenset())]
    for term in waiting:
        value, axes = term.value, term.axes
        if op := joining(value, axes, dist.all_gather) or (not term.square and joining(value, axes, dist.all_reduce)):
            waiting.append(_Term(op["x"], axes | set(op["over"].names), term.square))
        elif term.square:
            found.terms.append(term)
        elif (op := source(value, *_SQUARES)) and joining(op["x"], axes, dist.all_gather):
            waiting.append(_Term(op["x"], axes, op.DEFINITION))
        elif (op := source(value, pd.sum, pd.stack, pd.concat, pd.add_n, pd.add, pd.reshape, pd.cast)) and _keeps_total(
            op
        ):
            waiting += [_Term(operand, axes) for operand in op.operands]
        else:
            op = None
            found.terms.append(term)
        found.ops += [op] if op else []
    return found


def _total(terms: list[_Term], over: Mesh, like: Symbol) -> Symbol:
    by_axes: dict[frozenset[str], list[Symbol]] = {}
    for term in terms:
        x = as_dtype(term.square(term.value) if term.square else Symbol(term.value), like.dtype)
        by_axes.setdefault(term.axes, []).append(pd.sum(x) if x.ndim else x)
    sums = {axes: _added(values) for axes, values in by_axes.items()}
    whole, shares = sums.pop(frozenset(), None), list[Symbol]()
    for axes, share in sums.items():
        copies = over.along(axis for axis in over.names if axis not in axes)
        shares.append(dist.to_partial(share, over=copies) if copies.names else share)
    total = dist.all_reduce(_added(shares), over=over)
    total = total if whole is None else total + whole
    return pd.reshape(total, shape=like.shape) if like.ndim else total


def _added(scalars: list[Symbol]) -> Symbol:
    return pd.add_n(scalars) if len(scalars) > 1 else scalars[0]


@dataclass(frozen=True)
class ClipGradByGlobalNormPass(CommunicationPass):
    """Take a global norm from each rank's own shards, with one scalar all-reduce before the root."""

    name = "auto-parallel-grad-clip"
    priority = 4

    def run(self, function: func.FuncOp, report: Report) -> None:
        replicas, mesh = Replicas(function), mesh_of(function)
        for root in [op for op in ops_in(function.body.block) if isinstance(op, DefinedOp) and is_op(op, pd.sqrt)]:
            square = Symbol(root.operands[0])
            found = _unfold(root, replicas) if product(square.shape) == 1 else _Sum()
            collectives = [op for op in found.ops if is_op(op, dist.all_gather, dist.all_reduce)]
            if len(collectives) < 2 and all(is_op(op, dist.all_reduce) and _is_scalar(op) for op in collectives):
                continue
            used = frozenset[str]().union(*(term.axes for term in found.terms))
            over = mesh.along(axis for axis in mesh.names if axis in used)
            if any(term.axes and replicas.varying(term.value) & (used - term.axes) for term in found.terms):
                report.notes.append(f"{describe(root)}: ranks may differ in this norm, so it is left as it is")
                continue
            with Builder(root):
                root.operands[0] = _total(found.terms, over, square).value
            for op in found.ops:
                op.detach()
                op.erase()
            report.count("norms")
            report.count("collectives merged", len(collectives))


def _is_scalar(op: DefinedOp) -> bool:
    return product(meta_of(op.results[0]).shape) == 1
