"""Branches that read one image and are summed become one convolution, as RepVGG's blocks are meant to."""

from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import narrow, widen
from ...drr import Destination, Source, Value, attribute, pattern, tensor
from ..base import PatternPass
from .linear import along_channels, biased, maker_of, norm_as_affine, repeated, running_norm


def _branch(src: Source, x: Value, name: str, shared: dict[str, Any]) -> tuple[Value, Value, Value]:
    """A convolution, its bias, and their sum."""
    w = src.tensor(f"{name}_w", weight=True).like("4 4 3 3", "4 4 1 1", "4 1 3 3", "4 2 1 1", "4 4 1 3")
    window = {**shared, "paddings": attribute((1, 1), (0, 0), (0, 1))}
    out = src.either(src.conv2d(x, w, **window), src.depthwise_conv2d(x, w, **window))
    total, bias = biased(src, out)
    return out, bias, total


def _shared() -> dict[str, Any]:
    return {"strides": attribute((1, 1), (2, 2)), "groups": attribute(1, 2, 4)}


def _filter_of(out: Symbol) -> Symbol:
    return Symbol(maker_of(out).operands[1])


def _margins(out: Symbol, kernel: tuple[int, ...], paddings: tuple[int, ...]) -> list[int] | None:
    """The zeros that make a kernel with these paddings do the same within the window of `out`, if there are any."""
    own = maker_of(out)["paddings"]
    if len(own) != 2 or len(paddings) != 2:
        return None
    margins = [outer - inner for outer, inner in zip(own, paddings)]
    sizes = tuple(size + 2 * margin for size, margin in zip(kernel, margins))
    return margins if min(margins) >= 0 and sizes == _filter_of(out).shape[2:] else None


def _with_filter_added(out: Symbol, w: Symbol, paddings: tuple[int, ...], biases: list[Symbol | None]) -> Symbol:
    margins = _margins(out, w.shape[2:], paddings)
    assert margins is not None
    rows, columns = margins
    own = _filter_of(out)
    total = widen(own) + pd.pad(widen(w), paddings=[0, 0, 0, 0, rows, rows, columns, columns])
    merged = repeated(out, w=narrow(total, own))
    present = [widen(bias) for bias in biases if bias]
    return merged + narrow(sum(present[1:], present[0]), out) if present else merged


def _lies_within(inner: Symbol, outer: Symbol) -> bool:
    w = _filter_of(inner)
    has_same_channels = w.shape[:2] == _filter_of(outer).shape[:2]
    return has_same_channels and _margins(outer, w.shape[2:], maker_of(inner)["paddings"]) is not None


def _merged(outer: Symbol, inner: Symbol, biases: list[Symbol | None]) -> Symbol:
    return _with_filter_added(outer, _filter_of(inner), maker_of(inner)["paddings"], biases)


@pattern
def parallel_convolutions(src: Source, dst: Destination, x: Value = tensor()) -> dict[Value, Any]:
    shared = _shared()
    outer, outer_bias, left = _branch(src, x.like("n 4 h w"), "outer", shared)
    inner, inner_bias, right = _branch(src, x, "inner", shared)
    src.require("one window in the middle of the other", _lies_within, inner, outer)
    src.differs_on("infinite", "the filters are summed first, so inf - inf may not arise")
    return {left + right: dst.compute(_merged, outer, inner, [outer_bias, inner_bias])}


def _keeps_positions(x: Symbol, out: Symbol) -> bool:
    is_centred = _margins(out, (1, 1), (0, 0)) is not None
    return is_centred and maker_of(out)["strides"] == (1, 1) and x.shape == out.shape and x.dtype == out.dtype


def _with_norm_added(out: Symbol, bias: Symbol | None, vectors: list[Symbol | None], epsilon: float) -> Symbol:
    """The norm is a convolution in which each output channel reads its own input channel."""
    factor, shift = norm_as_affine(vectors, epsilon)
    channels, per_group = _filter_of(out).shape[:2]
    identity = pd.eye(num_rows=per_group, num_columns=per_group, dtype=factor.dtype)
    w = pd.tile(identity, repeat_times=[channels // per_group, 1]) * pd.unsqueeze(factor, axis=[1])
    return _with_filter_added(out, pd.unsqueeze(w, axis=[2, 3]), (0, 0), [bias, along_channels(shift, out)])


@pattern
def norm_beside_convolution(src: Source, dst: Destination, x: Value = tensor()) -> dict[Value, Any]:
    out, bias, total = _branch(src, x.like("n 4 h w"), "conv", _shared())
    normed, vectors, epsilon = running_norm(src, x, "NCHW")
    src.require("a convolution that keeps the channels and positions", _keeps_positions, x, out)
    src.differs_on("infinite", "the filters are summed first, so inf - inf may not arise")
    return {total + normed: dst.compute(_with_norm_added, out, bias, vectors, epsilon)}


@dataclass(frozen=True)
class MergeConv2dBranchesPass(PatternPass):
    """Make one convolution of a sum of convolutions, and of a batch norm, that read the same image."""

    name = "merge-conv2d-branches"
    patterns = (parallel_convolutions, norm_beside_convolution)
