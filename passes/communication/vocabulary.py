"""The two ops that span a vocabulary work on each rank's part of it, so that it is never gathered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import Mesh
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import is_op
from ...drr import ANY, Destination, Pattern, Source, Value, attribute, one_of, pattern, tensor
from .base import CollectiveRewrite, Replicas
from .split_form import on_pieces, whole_size


def _gathered(src: Source, replicas: Replicas, shard: Value, over: Mesh, dim: int) -> tuple[Value, Any]:
    """A gathered tensor, and its size along the gathered dimension."""
    whole = src.op("dist.all_gather")(shard, over=over, dim=dim)
    src.require("a group of ranks that all run it", lambda whole: replicas.may_change(whole.value), whole)
    return whole, src.compute(lambda shard, over, dim: whole_size(shard.value, over, dim), shard, over, dim)


def _look_up(ids: Symbol, rows: Symbol, over: Mesh, size: int, padding: int) -> Symbol:
    return on_pieces(pd.embedding, [(ids, None), (rows, 0)], over, size, {"padding_idx": padding})[0]


def _rows_gradient(
    ids: Symbol, rows: Symbol, out_grad: Symbol, over: Mesh, size: int, padding: int, batch: Mesh | None
) -> Symbol:
    operands = [(ids, None), (rows, 0), (out_grad, None)]
    (gradient,) = on_pieces(pd.embedding_grad, operands, over, size, {"padding_idx": padding})
    return gradient if batch is None else dist.all_reduce(gradient, over=batch)


def _only_looked_up(table: Symbol) -> bool:
    return all(is_op(use.operation, pd.embedding) for use in table.value.uses)


@dataclass(frozen=True)
class AutoParallelCEmbeddingPass(CollectiveRewrite):
    """Look ids up in each rank's own rows of a table, instead of gathering the table."""

    name = "auto-parallel-c-embedding-pass"
    priority = 1

    def patterns(self, replicas: Replicas) -> Sequence[Pattern]:
        @pattern(benefit=2)
        def split_embedding_grad(
            src: Source,
            dst: Destination,
            ids: Value = tensor(),
            rows: Value = tensor("_ _"),
            out_grad: Value = tensor(),
            over: Mesh = attribute(),
            batch: Mesh = attribute(),
            padding: int = attribute(),
        ) -> dict[Value, Any]:
            table, size = _gathered(src, replicas, rows, over, one_of(0, -2))
            gradient = src.embedding_grad(ids, src.keep(table), out_grad, padding_idx=padding)
            summed = src.op("dist.all_reduce")(gradient, over=batch)
            own = src.op("dist.slice")(src.optional(summed, gradient), over=over, dim=one_of(0, -2))
            src.require("a sum over other axes", lambda a, b: not b or set(a.names).isdisjoint(b.names), over, batch)
            src.require("a sum that all ranks run", lambda x: x is None or replicas.may_change(x.value), summed)
            return {own: dst.compute(_rows_gradient, ids, rows, out_grad, over, size, padding, batch)}

        @pattern
        def split_embedding(
            src: Source,
            dst: Destination,
            ids: Value = tensor(),
            rows: Value = tensor("_ _"),
            over: Mesh = attribute(),
            padding: int = attribute(),
        ) -> dict[Value, Any]:
            table, size = _gathered(src, replicas, rows, over, one_of(0, -2))
            out = src.embedding(ids, src.keep(table), padding_idx=padding)
            src.require("the same ids on all ranks", lambda ids, over: replicas.agree(ids.value, over), ids, over)
            src.require("no other use for the whole table", _only_looked_up, table)
            return {out: dst.compute(_look_up, ids, rows, over, size, padding)}

        return [split_embedding_grad, split_embedding]


def _loss_options(src: Source) -> dict[str, Any]:
    names = ("soft_label", "use_softmax", "ignore_index", "axis")
    return {name: src.adopt(name, attribute()) for name in names}


def _label_piece(label: Symbol, over: Mesh, options: Mapping[str, Any]) -> tuple[Symbol, int | None]:
    axis = options["axis"]
    return (dist.slice(label, over=over, dim=axis), axis) if options["soft_label"] else (label, None)


def _loss(logits: Symbol, label: Symbol, over: Mesh, size: int, options: Mapping[str, Any]) -> list[Symbol]:
    operands = [(logits, options["axis"]), _label_piece(label, over, options)]
    return on_pieces(pd.cross_entropy_with_softmax, operands, over, size, options)


def _loss_gradient(
    label: Symbol, softmax: Symbol, loss_grad: Symbol, over: Mesh, size: int, options: Mapping[str, Any]
) -> Symbol:
    operands = [_label_piece(label, over, options), (softmax, options["axis"]), (loss_grad, None)]
    return on_pieces(pd.cross_entropy_with_softmax_grad, operands, over, size, options)[0]


def _is_axis(x: Symbol, *dims: int) -> bool:
    return len({dim % x.ndim for dim in dims}) == 1


@dataclass(frozen=True)
class AutoParallelReplaceWithParallelCrossEntropyPass(CollectiveRewrite):
    """Compute a cross entropy from each rank's own classes, instead of gathering the logits."""

    name = "replace-with-parallel-cross-entropy"
    priority = 2

    def patterns(self, replicas: Replicas) -> Sequence[Pattern]:
        return [_cross_entropy(replicas, with_gradient=True), _cross_entropy(replicas, with_gradient=False)]


def _cross_entropy(replicas: Replicas, with_gradient: bool) -> Pattern:
    @pattern(name="split_cross_entropy" + "_with_grad" * with_gradient)
    def split(
        src: Source,
        dst: Destination,
        logits: Value = tensor(),
        label: Value = tensor(),
        over: Mesh = attribute(),
        dim: int = attribute(),
    ) -> dict[Value, Any]:
        options = _loss_options(src)
        whole, size = _gathered(src, replicas, logits, over, dim)
        softmax, loss = src.cross_entropy_with_softmax(whole, label, numeric_stable_mode=ANY, **options)
        src.require("logits that are split by class", _is_axis, logits, dim, options["axis"])
        src.require("the same labels on all ranks", lambda x, over: replicas.agree(x.value, over), label, over)
        new = dst.compute(_loss, logits, label, over, size, options)
        if not with_gradient:
            return {loss: new[1]}
        loss_grad, cut = src.tensor("loss_grad"), src.adopt("cut", attribute())
        gradient = src.cross_entropy_with_softmax_grad(label, softmax, loss_grad, numeric_stable_mode=ANY, **options)
        own = src.op("dist.slice")(gradient, over=over, dim=cut)
        src.require("a gradient that is cut by class", _is_axis, logits, dim, cut)
        return {loss: new[1], own: dst.compute(_loss_gradient, label, new[0], loss_grad, over, size, options)}

    return split
