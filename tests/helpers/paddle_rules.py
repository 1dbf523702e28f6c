"""Rewrite rules in Paddle's spelling. Each is written once, and runs on `paddle.pir` and on `pirkit.pir`."""

from dataclasses import dataclass, field

import numpy as np
from support import floats


def add(side, op, inputs, outputs, **attributes):
    """`inputs` and `outputs` are names with spaces between them; `-` is absent. A string captures an attribute."""
    given = {key: side.Attr(x) if isinstance(x, str) else x for key, x in attributes.items()}
    side.Op(op if "." in op else f"pd_op.{op}", given)(
        [side.InputNoneTensor() if name == "-" else side.Tensor(name) for name in inputs.split()],
        [side.OutputNoneTensor() if name == "-" else side.Tensor(name) for name in outputs.split()],
    )


def sides(pir):
    context = pir.DrrPatternContext()
    source = context.SourcePattern()
    return context, source, source.ResultPattern()


@dataclass
class Case:
    rule: object
    model: object
    """A function of Paddle and the inputs."""
    counts: dict
    """Of some ops, after the rewrite."""
    inputs: dict = field(default_factory=dict)


CASES = {}
X, Y, W, B = floats(4, 6), floats(4, 6, seed=1), floats(6, 5), floats(5)


def case(model, counts, **inputs):
    def register(rule):
        CASES[f"{rule.__name__}{sum(name.startswith(rule.__name__) for name in CASES)}"] = Case(
            rule, model, counts, inputs
        )
        return rule

    return register


@case(lambda p, x, y: x * p.sigmoid(x) + y * p.sigmoid(x), {"silu": 1, "sigmoid": 1}, x=X, y=Y)
@case(lambda p, x: p.sigmoid(x) * x, {"silu": 0}, x=X)
@case(lambda p, x: [x * (gate := p.sigmoid(x)), gate], {"silu": 0}, x=X)
def silu(pir):
    context, src, res = sides(pir)
    add(src, "multiply", "x gate", "out")
    add(src, "sigmoid", "x", "gate")
    add(res, "silu", "x", "out")
    return context


@case(lambda p, x, w: p.scale(x @ w, 0.3), {"scale": 1, "matmul": 1}, x=X, w=W)
@case(lambda p, x, y: p.scale(p.matmul(x, y, transpose_y=True), 0.1), {"scale": 1}, x=X, y=Y)
@case(lambda p, x, w: p.scale(x @ w, 0.3, 1.0), {"scale": 1}, x=X, w=W)
def scale_the_weight(pir):
    context, src, res = sides(pir)
    add(src, "matmul", "x w", "product", transpose_x="tx", transpose_y="ty")
    add(src, "full", "", "factor", shape="shape", value="value", dtype="dtype", place="place")
    add(src, "scale", "product factor", "out", bias="bias", bias_after_scale="after")
    src.AddConstraint(lambda match: match.Float32Attr("bias") == 0 and match.Tensor("factor").shape == [1])
    full = {name: src.Attr(name) for name in ("shape", "value", "dtype", "place")}
    add(res, "full", "", "again", **full)
    add(res, "scale", "w again", "scaled", bias=res.Float32Attr(0.0), bias_after_scale=res.BoolAttr(True))
    add(res, "matmul", "x scaled", "out", transpose_x=src.Attr("tx"), transpose_y=src.Attr("ty"))
    return context


@case(lambda p, x: p.scale(x, 0.1) + p.scale(x, 0.5) + p.scale(x, 0.2), {"scale": 2, "assign": 1}, x=X)
def a_constraint_on_a_constant(pir):
    context, src, res = sides(pir)
    add(src, "full", "", "factor", value="value")
    add(src, "scale", "x factor", "scaled")
    add(src, "add", "scaled y", "out")
    src.AddConstraint(lambda match: match.DoubleAttr("value") == float(np.float32(0.1)))
    add(res, "assign", "x", "copy")
    add(
        res,
        "full",
        "",
        "ten",
        shape=res.VectorInt64Attr([1]),
        value=res.DoubleAttr(10.0),
        dtype=res.DataTypeAttr("float32"),
        place=res.PlaceAttr("cpu"),
    )
    add(res, "divide", "copy ten", "tenth")
    add(res, "add", "tenth y", "out")
    return context


@case(lambda p, x: x.reshape([2, 12]).reshape([3, 8]).reshape([8, 3]), {"reshape": 1}, x=X)
@case(lambda p, x, size: x.reshape([2, 12]).reshape(size), {"reshape": 1}, x=X, size=np.array([8, 3]))
def two_reshapes(pir):
    context, src, res = sides(pir)
    add(src, "reshape", "x first", "between")
    add(src, "reshape", "between second", "out")
    add(res, "reshape", "x second", "out")
    return context


@case(lambda p, x: x.transpose([1, 2, 0]).transpose([0, 2, 1]), {"transpose": 1}, x=floats(2, 3, 4))
def two_transposes(pir):
    def composed(match):
        return [match.VectorInt32Attr("first")[i] for i in match.VectorInt32Attr("second")], "vector<int32>"

    context, src, res = sides(pir)
    add(src, "transpose", "x", "between", perm="first")
    add(src, "transpose", "between", "out", perm="second")
    add(res, "transpose", "x", "out", perm=res.ComputeAttr(composed))
    return context


@case(lambda p, x: x.sum(1) / p.full([], 6.0), {"mean": 1, "sum": 0, "full": 0}, x=X)
@case(lambda p, x: x.sum(0) / p.full([], 6.0), {"mean": 0}, x=X)
def mean(pir):
    def divides_by_the_count(match):
        return [match.DoubleAttr("count")] == [match.Tensor("x").shape[i] for i in match.VectorInt64Attr("axes")]

    context, src, res = sides(pir)
    add(src, "full_int_array", "", "axis", value="axes")
    add(src, "sum", "x axis", "total", keepdim="keep")
    add(src, "full", "", "count", value="count")
    add(src, "divide", "total count", "out")
    src.AddConstraint(divides_by_the_count)
    add(res, "mean", "x axis", "out", keepdim=src.Attr("keep"))
    return context


@case(lambda p, x, y: p.concat([p.tanh(x), p.tanh(y)], 1), {"tanh": 1, "concat": 1}, x=X, y=Y)
@case(lambda p, x, y: p.concat([p.tanh(x), p.tanh(y), x]), {"tanh": 2}, x=X, y=Y)
def tanh_after_joining(pir):
    context, src, res = sides(pir)
    add(src, "tanh", "a", "ta")
    add(src, "tanh", "b", "tb")
    add(src, "builtin.combine", "ta tb", "both")
    add(src, "full", "", "axis")
    add(src, "concat", "both axis", "out")
    add(res, "builtin.combine", "a b", "raw")
    add(res, "concat", "raw axis", "joined")
    add(res, "tanh", "joined", "out")
    return context


@case(lambda p, x, y: [p.stack([x, y]).sum(0), p.stack([x, y, x]).sum(0)], {"add_n": 2, "stack": 0}, x=X, y=Y)
def a_list_of_any_length(pir):
    context, src, res = sides(pir)
    add(src, "stack", "items", "stacked", axis="at")
    add(src, "full_int_array", "", "axis", value="axes")
    add(src, "sum", "stacked axis", "out")
    src.AddConstraint(lambda match: match.VectorInt64Attr("axes") == [match.Int32Attr("at")])
    add(res, "add_n", "items", "out")
    return context


def _gated(p, x, parts):
    first, second, *_ = p.split(x, parts, -1)
    return p.nn.functional.silu(first) * second


@case(lambda p, x: _gated(p, x, 2), {"swiglu": 1, "split_with_num": 0}, x=X)
@case(lambda p, x: _gated(p, x, 3), {"swiglu": 0}, x=X)
def packed_swiglu(pir):
    context, src, res = sides(pir)
    add(src, "full", "", "axis")
    add(src, "split_with_num", "x axis", "halves")
    add(src, "builtin.split", "halves", "gate up")
    add(src, "silu", "gate", "active")
    add(src, "multiply", "active up", "out")
    add(res, "swiglu", "x -", "out")
    return context


@case(
    lambda p, x, w, v: [p.tanh(x @ w), p.sin(x @ v)],
    {"matmul": 1, "split_with_num": 1},
    x=X,
    w=W,
    v=floats(6, 5, seed=1),
)
def sibling_products(pir):
    context, src, res = sides(pir)
    add(src, "matmul", "x w", "a")
    add(src, "tanh", "a", "first")
    add(src, "matmul", "x v", "b")
    add(src, "sin", "b", "second")
    add(res, "builtin.combine", "w v", "weights")
    add(res, "concat", "weights", "wide", axis=res.Int32Attr(1))
    add(res, "matmul", "x wide", "both", transpose_x=res.BoolAttr(False), transpose_y=res.BoolAttr(False))
    add(res, "split_with_num", "both", "halves", num=res.Int32Attr(2), axis=res.Int32Attr(1))
    add(res, "builtin.split", "halves", "left right")
    add(res, "tanh", "left", "first")
    add(res, "sin", "right", "second")
    return context


def _normalized(p, x, weight):
    return p.nn.functional.layer_norm(x, [6], weight) + p.nn.functional.layer_norm(x, [6])


@case(_normalized, {"layer_norm": 2, "multiply": 1}, x=X, weight=floats(6))
def an_absent_operand(pir):
    context, src, res = sides(pir)
    add(src, "layer_norm", "x weight -", "out mean variance", epsilon="epsilon", begin_norm_axis="axis")
    src.AddConstraint(lambda match: match.Tensor("weight").initialized())
    add(res, "layer_norm", "x - -", "plain - -", epsilon=src.Attr("epsilon"), begin_norm_axis=src.Attr("axis"))
    add(res, "multiply", "plain weight", "out")
    return context


def _with_gradients(p, function, *inputs):
    for x in inputs:
        x.stop_gradient = False
    out = p.sin(function(*inputs))
    return [out, *p.static.gradients([out], list(inputs))]


@case(lambda p, x: _with_gradients(p, lambda x: x * p.sigmoid(x), x), {"silu": 1, "silu_grad": 1, "add_n": 0}, x=X)
def silu_with_its_gradient(pir):
    context, src, res = sides(pir)
    add(src, "sigmoid", "x", "gate")
    add(src, "multiply", "x gate", "out")
    add(src, "multiply_grad", "x gate dout", "direct dgate")
    add(src, "sigmoid_grad", "gate dgate", "indirect")
    add(src, "builtin.combine", "direct indirect", "terms")
    add(src, "add_n", "terms", "dx")
    add(res, "silu", "x", "out")
    add(res, "silu_grad", "x out dout", "dx")
    return context


@case(lambda p, x: p.exp(p.log(p.abs(x))) + p.abs(x), {"exp": 0, "abs": 2, "assign": 1}, x=X)
def an_inner_tensor_in_the_result(pir):
    context, src, res = sides(pir)
    add(src, "abs", "x", "size")
    add(src, "log", "size", "logarithm")
    add(src, "exp", "logarithm", "out")
    add(res, "assign", "size", "out")
    return context
