"""Ops that do nothing go, and ops that only move elements merge or cancel."""

from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.pattern_rewriter import PatternRewriteWalker
from xdsl.transforms.canonicalize import CanonicalizationRewritePattern

from ...analysis.dead_code import remove_dead_code
from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.ir.program import ops_in
from ...dialects.pd_op.fused.transformer import UPSCALE
from ...dialects.types import DYNAMIC
from ...drr import ANY, Destination, Pattern, Source, Value, attribute, one_of, pattern, tensor
from ..base import PatternPass, Report

_ANY_RANK = ("a b", "a 1 b", "1 a b c", "a b c", "a b 1 1")
_LEVELS = range(2, 6)


@pattern
def idle_dropout(
    src: Source,
    dst: Destination,
    x: Value = tensor(),
    seed: Value = tensor(dtype="int32", optional=True),
    rate: float = attribute(0.0, 0.3),
    is_test: bool = attribute(True, False),
    mode: str = attribute(UPSCALE, "downgrade_in_infer"),
) -> dict[Value, Any]:
    out, _ = src.dropout(x, seed.like("1"), p=rate, is_test=is_test, mode=mode, seed=ANY, fix_seed=ANY)
    src.require("a dropout that drops nothing", lambda is_test, rate: is_test or rate == 0, is_test, rate)
    return {out: dst.compute(lambda x, rate, mode: x * (1 - rate) if rate and mode != UPSCALE else x, x, rate, mode)}


def _has_same_type(x: Symbol, out: Symbol) -> bool:
    return (x.shape, x.dtype) == (out.shape, out.dtype)


@pattern
def neutral_operand(src: Source, dst: Destination, x: Value = tensor()) -> dict[Value, Any]:
    def filled(value: float) -> Value:
        return src.full(shape=attribute((), (1,), (2,)), value=value, dtype=ANY)

    out = src.either(x + filled(0), x - filled(0), x * filled(1), x / filled(1), src.pow(x, y=1))
    src.require("a result of the operand's type", _has_same_type, x, out)
    return {out: x}


@pattern
def negated_summand(src: Source, dst: Destination, x: Value = tensor(), y: Value = tensor()) -> dict[Value, Any]:
    return {x + src.scale(y, scale=-1.0, bias_after_scale=ANY): dst.subtract(x, y)}


def _keeps_all(x: Symbol, out: Symbol, axes: tuple[int, ...]) -> bool:
    return x.shape == out.shape and all(x.shape[axis] != DYNAMIC for axis in axes)


@pattern
def whole_slice(
    src: Source, dst: Destination, x: Value = tensor(), axes: tuple[int, ...] = attribute((0,), (1,))
) -> dict[Value, Any]:
    out = src.slice(x, axes=axes, starts=attribute((0,), (1,)), ends=attribute((2,), (4,), (100,)))
    src.require("a slice that keeps everything", _keeps_all, x, out, axes)
    return {out: x}


@pattern
def idle_expand(
    src: Source, dst: Destination, x: Value = tensor(), shape: tuple[int, ...] = attribute((-1, -1), (-1, 3), (2, 2))
) -> dict[Value, Any]:
    out = src.expand(x, shape=shape)
    src.require("a result of the operand's type", _has_same_type, x, out)
    return {out: x}


@pattern
def split_and_joined(
    src: Source, dst: Destination, x: Value = tensor(), axis: int = attribute(0, 1), again: int = attribute(0, -1)
) -> dict[Value, Any]:
    parts = src.either(
        src.concat(src.split_with_num(x, num=attribute(2), axis=axis), axis=again),
        src.concat(src.split(x, sections=attribute((1, 1), (1, -1)), axis=axis), axis=again),
    )
    src.require("one axis", lambda x, axis, again: axis % x.ndim == again % x.ndim, x, axis, again)
    return {parts: x}


def _regrouped(src: Source, x: Value) -> Value:
    """Any op that gives the same elements in the same order."""
    return src.either(
        src.reshape(x, shape=ANY),
        src.flatten(x, start_axis=ANY, stop_axis=ANY),
        src.squeeze(x, axis=ANY),
        src.unsqueeze(x, axis=ANY),
    )


def _can_be_target(out: Symbol) -> bool:
    return out.shape.count(DYNAMIC) < 2 and 0 not in out.shape


def _reshaped_like(x: Symbol, out: Symbol) -> Symbol:
    return x if x.shape == out.shape else pd.reshape(x, shape=out.shape)


@pattern
def two_reshapes(src: Source, dst: Destination, x: Value = tensor()) -> dict[Value, Any]:
    out = _regrouped(src, _regrouped(src, x.like(*_ANY_RANK)))
    src.require("a result with at most one dynamic size, and no size of 0", _can_be_target, out)
    return {out: dst.compute(_reshaped_like, x, out)}


def _moves_only_ones(x: Symbol, perm: tuple[int, ...]) -> bool:
    others = [axis % x.ndim for axis in perm if x.shape[axis] != 1]
    return others == sorted(others)


@pattern
def transpose_of_ones(
    src: Source, dst: Destination, x: Value = tensor(), perm: tuple[int, ...] = attribute()
) -> dict[Value, Any]:
    """A transpose copies, and a reshape does not."""
    out = src.transpose(x.like(*_ANY_RANK), perm=perm)
    src.require("a transpose that moves only sizes of 1", _moves_only_ones, x, perm)
    src.require("a result with at most one dynamic size, and no size of 0", _can_be_target, out)
    return {out: dst.compute(_reshaped_like, x, out)}


def _transposed_together(xs: list[Symbol], perm: tuple[int, ...], axis: int) -> Symbol:
    return pd.transpose(pd.concat(xs, axis=perm[axis]), perm=perm)


def _joined_transposes(count: int) -> Pattern:
    @pattern(name=f"concat_of_{count}_transposes")
    def joined(
        src: Source, dst: Destination, perm: tuple[int, ...] = attribute(), axis: int = attribute(0, -1)
    ) -> dict[Value, Any]:
        """As a detector's scores are, one tensor for each level of its pyramid."""
        xs = [src.tensor(f"x{index}").like("a b c") for index in range(count)]
        out = src.concat([src.transpose(x, perm=perm) for x in xs], axis=axis)
        return {out: dst.compute(_transposed_together, xs, perm, axis)}

    return joined


def _swaps_last_two(perm: tuple[int, ...]) -> bool:
    rank = len(perm)
    return rank > 1 and [axis % rank for axis in perm] == [*range(rank - 2), rank - 1, rank - 2]


def _swapped(src: Source, x: Value) -> Value:
    perm = attribute((1, 0), (0, 2, 1))
    src.require("a transpose of the last two dimensions", _swaps_last_two, perm)
    return src.transpose(x, perm=perm)


def _matrices(src: Source) -> tuple[Value, Value, Any, Any]:
    x, y = (src.tensor(name).like("n n", "b n n", "n m") for name in "xy")
    return x, y, one_of(False, True), one_of(False, True)


@pattern
def transposed_left(src: Source, dst: Destination) -> dict[Value, Any]:
    x, y, flips_x, flips_y = _matrices(src)
    out = src.matmul(_swapped(src, x), y, transpose_x=flips_x, transpose_y=flips_y)
    return {out: dst.matmul(x, y, transpose_x=1 - flips_x, transpose_y=flips_y)}


@pattern
def transposed_right(src: Source, dst: Destination) -> dict[Value, Any]:
    x, y, flips_x, flips_y = _matrices(src)
    out = src.matmul(x, _swapped(src, y), transpose_x=flips_x, transpose_y=flips_y)
    return {out: dst.matmul(x, y, transpose_x=flips_x, transpose_y=1 - flips_y)}


@pattern
def transposed_product(src: Source, dst: Destination) -> dict[Value, Any]:
    x, y, flips_x, flips_y = _matrices(src)
    out = _swapped(src, src.matmul(x, y, transpose_x=flips_x, transpose_y=flips_y))
    src.require("no vector", lambda x, y: min(x.ndim, y.ndim) > 1, x, y)
    return {out: dst.matmul(y, x, transpose_x=1 - flips_y, transpose_y=1 - flips_x)}


@dataclass(frozen=True)
class _Simplifying(PatternPass):
    """Also gives each op the simpler form that its definition knows, as `canonicalize` does."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        super().run(function, report)
        before = set(ops_in(function.body.block))
        PatternRewriteWalker(CanonicalizationRewritePattern()).rewrite_region(function.body)
        remove_dead_code(function.body.block)
        report.count("simplified", len(before.difference(ops_in(function.body.block))))


@dataclass(frozen=True)
class IdentityOpCleanPass(_Simplifying):
    """Remove ops that give back their operand, and dropouts that drop nothing."""

    name = "identity-op-clean-pass"
    patterns = (idle_dropout, neutral_operand, negated_summand, whole_slice, idle_expand, split_and_joined)


@dataclass(frozen=True)
class RemoveRedundantTransposePass(_Simplifying):
    """Merge or cancel successive transposes, and successive reshapes."""

    name = "remove-redundant-transpose-pass"
    patterns = (two_reshapes, transpose_of_ones, *map(_joined_transposes, _LEVELS))


@dataclass(frozen=True)
class MatmulTransposeFusePass(PatternPass):
    """Let a product's flags stand for a transpose before or after it."""

    name = "matmul-transpose-fuse-pass"
    patterns = (transposed_left, transposed_right, transposed_product)
