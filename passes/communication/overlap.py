"""A layer's weight gradient is computed while its input gradient is being reduced."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import enclosing_op
from ...analysis.order import Order
from ...dialects.define.definition import dist, pd
from ...dialects.ir.builder import Builder, Symbol, named_symbols
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.pd_op.common.bodies import sum_over
from ...dialects.pd_op.fused.linear import activation_gradient
from ...dialects.types import meta_of
from ..base import Phase, Report
from .base import CommunicationPass, Replicas, is_between_ranks, is_movable

_GRADS = (pd.matmul_grad, pd.fused_gemm_epilogue_grad)


def _flag(op: DefinedOp, side: str) -> bool:
    return op[f"transpose_{side}" if op.DEFINITION is pd.matmul_grad else f"trans_{side}"]


def _is_linear_grad(op: DefinedOp) -> bool:
    x, weight = meta_of(op["x"]), meta_of(op["y"])
    is_layer = x.ndim >= 2 and weight.ndim == 2 and not _flag(op, "x") and x.dtype.kind != "c"
    keeps_types = weight.is_static and meta_of(op["out_grad"]).shape[:-1] == x.shape[:-1]
    return is_layer and keeps_types and op.results[1].first_use is not None


def _layers(reduction: DefinedOp) -> list[DefinedOp]:
    """The grad ops whose input gradients add up to what is reduced."""
    found, terms = list[DefinedOp](), [reduction["x"]]
    for term in terms:
        op = term.owner
        if isinstance(op, DefinedOp) and op.parent is reduction.parent and term.has_one_use():
            if is_op(op, pd.add_n, pd.add, pd.cast, pd.reshape, pd.reshape_grad):
                terms += [value for index, value in enumerate(op.operands) if index not in op.call.shape_only]
            elif is_op(op, *_GRADS) and term is op.results[0] and _is_linear_grad(op):
                found.append(op)
    return found


def _early_readers(
    layer: DefinedOp, reduction: DefinedOp, order: Order, divergent: frozenset[str]
) -> set[Operation] | None:
    """The ops before the reduction that need the layer's weight gradients, or None if one cannot wait."""
    found, values = set[Operation](), list[SSAValue](layer.results[1:])
    for value in values:
        for reader in (enclosing_op(use.operation, order.block) for use in value.uses):
            if reader and reader not in found and order.position[reader] <= order.position[reduction]:
                if reader is reduction or reader.name.endswith("_grad") or not is_movable(reader, divergent):
                    return None
                found.add(reader)
                values += reader.results
    return found


def _input_gradient(layer: DefinedOp) -> Symbol:
    given = named_symbols(layer)
    gradient = pd.matmul(given["out_grad"], given["y"], transpose_y=not _flag(layer, "y"))
    if layer.DEFINITION is pd.matmul_grad:
        return gradient
    activation = given["activation_grad"].removesuffix("_grad")
    return activation_gradient(given["reserve_space"], gradient, activation, given["approximate"])


def _weight_gradients(layer: DefinedOp) -> list[Symbol | None]:
    x, out_grad = (
        pd.flatten(value, start_axis=0, stop_axis=value.ndim - 2) if value.ndim > 2 else value
        for value in (Symbol(layer["x"]), Symbol(layer["out_grad"]))
    )
    weight = pd.matmul(*((out_grad, x) if _flag(layer, "y") else (x, out_grad)), transpose_x=True)
    return [weight, *(sum_over(out_grad, [0]) if bias.first_use else None for bias in layer.results[2:])]


def _number(order: Order, ops: Sequence[Operation], after: Operation) -> None:
    """Give consecutive ops the place of one that goes."""
    base = order.just_after(order.position[after])
    order.position.update((op, (*base, index)) for index, op in enumerate(ops))


def _overlap(reduction: DefinedOp, layers: Sequence[DefinedOp], delayed: set[Operation], order: Order) -> None:
    for layer in layers:
        with Builder(layer) as builder:
            layer.results[0].replace_all_uses_with(_input_gradient(layer).value)
        _number(order, builder.ops, layer)
    with Builder(reduction) as builder:
        started = dist.all_reduce_start(reduction["x"], **reduction.call.attributes)
        for layer in layers:
            builder.imitate(layer)
            for old, new in zip(layer.results[1:], _weight_gradients(layer)):
                if new is not None:
                    old.replace_all_uses_with(new.value)
        builder.imitate(reduction)
        reduction.results[0].replace_all_uses_with(dist.wait(started).value)
        for op in sorted(delayed, key=order.position.__getitem__):
            op.detach()
            builder.insert(op)
    _number(order, builder.ops, reduction)
    for op in (reduction, *layers):
        order.block.erase_op(op)


@dataclass(frozen=True)
class AllreduceMatmulGradOverlappingPass(CommunicationPass):
    """Compute a layer's weight gradient while its input gradient is all-reduced."""

    name = "allreduce-matmul-grad-overlapping"
    phase, priority = Phase.STAGE, 10

    def run(self, function: func.FuncOp, report: Report) -> None:
        for block, divergent in Replicas(function).divergent.items():
            order = Order(block)
            for op in [op for op in block.ops if isinstance(op, DefinedOp) and is_op(op, dist.all_reduce)]:
                if not (is_between_ranks(op["over"]) and is_movable(op, divergent)):
                    continue
                readers = {layer: _early_readers(layer, op, order, divergent) for layer in _layers(op)}
                if free := {layer: ops for layer, ops in readers.items() if ops is not None}:
                    _overlap(op, list(free), set[Operation]().union(*free.values()), order)
                    report.count("overlapped all-reduces")
                    report.count("weight gradients delayed", len(free))
