"""The fusions of Paddle's inference passes. With a `target`, each makes only what Paddle can run there."""

import math
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.fused.transformer import SWAP_HEADS
from ...drr import ANY, Destination, Source, Value, apply_patterns, attribute, one_of, pattern, tensor
from ...drr.rewriter import Outcome
from ..base import PatternPass
from .linear import is_per_channel


@pattern
def silu(src: Source, dst: Destination, x: Value = tensor()) -> dict[Value, Any]:
    return {x * src.sigmoid(x): dst.silu(x)}


def _one_dtype(src: Source, *tensors: Value) -> None:
    src.require("one dtype", lambda *tensors: len({x.dtype for x in tensors if x}) == 1, *tensors)


@pattern
def matmul_add_act(
    src: Source,
    dst: Destination,
    x: Value = tensor("... _ k"),
    w: Value = tensor("k n", weight=True),
    bias: Value = tensor("n", weight=True),
) -> dict[Value, Any]:
    before = x @ w + bias
    out = src.optional(src.relu(before), before)
    _one_dtype(src, x, w, bias)
    activation = dst.compute(lambda has_relu: "relu" if has_relu else "", out.which)
    return {out: dst.fc(x, w, bias, in_num_col_dims=dst.compute(lambda x: x.ndim - 1, x), activation_type=activation)}


def _convolution(src: Source) -> tuple[Value, list[Value], dict[str, Any]]:
    """With its bias, channels first. The result, the operands and the attributes."""
    x, w = src.tensor("x").like("n 2 3 3"), src.tensor("w", weight=True).like("4 2 1 1", "4 2 3 3", "4 1 3 3")
    bias = src.tensor("bias", weight=True).like("1 4 1 1", "4 1 1", "1")
    window = {name: attribute() for name in ("strides", "paddings", "padding_algorithm", "dilations", "groups")}
    out = src.conv2d(x, w, **window)
    src.require("a bias for each channel", is_per_channel, bias, out)
    spread = src.compute(lambda bias, out: pd.expand(bias, shape=[1, out.shape[1], 1, 1]), bias, out)
    _one_dtype(src, x, w, bias)
    return out + bias, [x, w, spread], window


@pattern
def conv_add_act(src: Source, dst: Destination, residual: Value = tensor()) -> dict[Value, Any]:
    biased, operands, window = _convolution(src)
    out = src.relu(src.optional(biased + residual.like("n 4 3 3"), biased))
    src.require("a residual of the same type", lambda a, b: not b or a.value.type == b.value.type, biased, residual)
    return {out: dst.fused_conv2d_add_act(*operands, residual, **window)[0]}


@pattern
def conv_add(src: Source, dst: Destination) -> dict[Value, Any]:
    biased, operands, window = _convolution(src)
    return {biased: dst.fused_conv2d_add_act(*operands, **window, activation="identity")[0]}


def _layer_norm(src: Source, x: Value) -> tuple[Value, Value, Value, Any]:
    """Over the last of three dimensions. The result, its scale and bias, and epsilon."""
    scale, bias, epsilon = src.tensor("scale", "e"), src.tensor("bias", "e"), attribute(1e-5, 0.1)
    return src.layer_norm(x, scale, bias, epsilon=epsilon, begin_norm_axis=one_of(2, -1))[0], scale, bias, epsilon


@pattern
def add_norm(src: Source, dst: Destination, x: Value = tensor("b s e"), y: Value = tensor("b s e")) -> dict[Value, Any]:
    out, scale, bias, epsilon = _layer_norm(src, x + y)
    _one_dtype(src, x, y)
    return {out: dst.skip_layernorm(x, y, scale, bias, epsilon=epsilon)}


@pattern
def embeddings_norm(src: Source, dst: Destination) -> dict[Value, Any]:
    """BERT's words, positions and, if there are any, segments."""
    ids = [src.tensor(f"ids{index}", "b s", dtype="int64") for index in range(3)]
    tables = [src.tensor(f"table{index}", "_ e").like("4 e") for index in range(3)]
    first, second, third = map(src.embedding, ids, tables)
    pair = first + second
    out, scale, bias, epsilon = _layer_norm(src, src.optional(pair + third, pair))
    _one_dtype(src, *tables)
    present = [dst.compute(lambda tensors: list(filter(None, tensors)), tensors) for tensors in (ids, tables)]
    return {out: dst.fused_embedding_eltwise_layernorm(*present, bias, scale, epsilon=epsilon)}


def _packed(found: list[Symbol | None], width: int) -> Symbol:
    """The weights or biases of q, k and v, or the one of all three, as [..., 3, width]."""
    tensors = list(filter(None, found))
    if len(tensors) == 3:
        return pd.stack(tensors, axis=-2)
    return pd.reshape(tensors[0], shape=[*tensors[0].shape[:-1], 3, width])


@pattern
def self_attention(
    src: Source, dst: Destination, x: Value = tensor("b s e"), mask: Value = tensor()
) -> dict[Value, Any]:
    """In the form that the passes before it leave: transposes are merged, and a scale is one op."""
    weights, biases, factors = list[Value](), list[Value](), list[Any]()

    def projected(name: str, columns: str, shape: str) -> Value:
        weights.append(src.tensor(f"{name}_weight", f"e {columns}", weight=True))
        biases.append(src.tensor(f"{name}_bias", columns, weight=True))
        return src.reshaped(x @ weights[-1] + biases[-1], shape)

    def scaled(value: Value) -> Value:
        factors.append(attribute(1.0, 0.3))
        return src.optional(src.scale(value, scale=factors[-1], bias_after_scale=ANY), value)

    rows = [projected(name, "h*d", "b s h d") for name in "qkv"]
    separate = [src.transpose(value, perm=SWAP_HEADS) for value in rows]
    joined = src.transpose(projected("qkv", "3*h*d", "b s 3 h d"), perm=(2, 0, 3, 1, 4))
    thirds = [src.slice(joined, axes=[0], starts=[at], ends=[at + 1], decrease_axis=[0]) for at in range(3)]
    q, k, v = src.together(separate=separate, joined=thirds)
    q = scaled(q)
    scores = scaled(src.either(src.matmul(q, k, transpose_y=True), q @ src.transpose(rows[1], perm=(0, 2, 3, 1))))
    src.require("three projections, or one", lambda found: len([*filter(None, found)]) in (1, 3), weights)
    masked = src.optional(scores + mask.like("b 1 1 s", "b h s s"), scores).shaped("b h s s")
    out = src.transpose(src.softmax(masked, axis=one_of(-1, 3)) @ v, perm=SWAP_HEADS)
    heads, size = src.size("h"), src.size("d")
    src.require("static heads", lambda *sizes: min(sizes) > 0, heads, size)
    _one_dtype(src, x, mask, *weights, *biases)

    w, bias = (dst.compute(_packed, found, heads * size) for found in (weights, biases))
    fused = dst.multihead_matmul(x, w, bias, mask, alpha=dst.compute(math.prod, factors), head_number=heads)
    return {src.reshaped(out, "b s h*d"): fused}


def _is_slow_to_broadcast(x: Symbol, vector: Symbol) -> bool:
    return vector.ndim == x.ndim > 2 and vector.shape[0] == 1 != x.shape[0]


@pattern
def short_vector(
    src: Source, dst: Destination, x: Value = tensor(weight=False), vector: Value = tensor(weight=True)
) -> dict[Value, Any]:
    """Paddle's CPU kernels have a fast loop only for an operand that equals a run of the other's dimensions."""
    x.like("n c h w")
    vector.like("1 c 1 1")
    out = src.either(add=x + vector, multiply=x * vector)
    src.require("a weight with a batch dimension of 1, beside a larger batch", _is_slow_to_broadcast, x, vector)
    short = dst.squeeze(vector, axis=[0])
    return {out: dst.compute(lambda name, x, short: getattr(pd, name)(x, short), out.which, x, short)}


@dataclass(frozen=True)
class ShortenCpuBiasesPass(PatternPass):
    """Write a bias or a factor of [1, c, 1, 1] as [c, 1, 1], which Paddle's own CPU kernels broadcast far faster."""

    name = "shorten-cpu-biases"
    patterns = (short_vector,)


@dataclass(frozen=True)
class TargetFusion(PatternPass):
    target: str = ""

    def _rewrite(self, function: func.FuncOp, explain: bool) -> Outcome:
        return apply_patterns(function, self.patterns, explain=explain, target=self.target or None)


@dataclass(frozen=True)
class SiluFusePass(TargetFusion):
    """Make x * sigmoid(x) one op."""

    name = "silu-fuse-pass"
    patterns = (silu,)


@dataclass(frozen=True)
class MatmulAddActFusePass(TargetFusion):
    """Make a product with a weight, its bias and a relu one fc."""

    name = "matmul-add-act-fuse-pass"
    patterns = (matmul_add_act,)


@dataclass(frozen=True)
class Conv2dAddActFusePass(TargetFusion):
    """Make a convolution, its bias, a residual and a relu one fused_conv2d_add_act."""

    name = "conv2d-add-act-fuse-pass"
    patterns = (conv_add_act,)


@dataclass(frozen=True)
class Conv2dAddFusePass(TargetFusion):
    """Make a convolution and its bias one fused_conv2d_add_act."""

    name = "conv2d-add-fuse-pass"
    patterns = (conv_add,)


@dataclass(frozen=True)
class AddNormFusePass(TargetFusion):
    """Make a sum and the layer norm after it one skip_layernorm."""

    name = "add-norm-fuse-pass"
    patterns = (add_norm,)


@dataclass(frozen=True)
class EmbeddingEltwiseLayernormFusePass(TargetFusion):
    """Make two or three lookups, their sum and a layer norm one op."""

    name = "embedding-eltwise-layernorm-fuse-pass"
    patterns = (embeddings_norm,)


@dataclass(frozen=True)
class MultiheadMatmulFusePass(TargetFusion):
    """Make self-attention and its three projections one multihead_matmul."""

    name = "multihead-matmul-fuse-pass"
    patterns = (self_attention,)
