"""The kinds of rule that Paddle's Python tests of DRR hold: each makes an inference op, in Paddle's spelling."""

import numpy as np
import pytest
from paddle_rules import add, sides
from pirkit import pir
from pirkit.pir.core import DataType
from pirkit.runtime import run
from support import assert_same, count, floats, from_paddle


def expect_fused(context, name, model, **inputs):
    program, expected = from_paddle(model, **inputs)
    manager = pir.PassManager()
    manager.register_pass("rule", context)
    manager.run(program)
    assert count(program, name) == 1
    assert_same(run(program, inputs).outputs, expected)


def test_data_types_have_paddles_names():
    assert (np.float32, np.bool_, np.int64) == (DataType.FLOAT32, DataType.BOOL, DataType.INT64)
    assert DataType.BFLOAT16 != DataType.FLOAT16 and not hasattr(DataType, "FLOAT31")


@pytest.mark.parametrize("name", ["rms_norm", "fused_rms_norm_quant"])
def test_rms_norm_under_its_old_and_its_new_name(name):
    context, src, res = sides(pir)
    add(src, "pow", "x", "squares")
    add(src, "full_int_array", "", "axes", value="axes")
    add(src, "mean", "squares axes", "mean")
    add(src, "full", "", "one")
    add(src, "scale", "mean one", "shifted", bias="epsilon")
    add(src, "rsqrt", "shifted", "inverse")
    add(src, "multiply", "inverse x", "unit")
    add(src, "multiply", "unit w", "out")
    src.AddConstraint(lambda match: len(match.VectorInt64Attr("axes")) == 1)
    last = res.ComputeAttr(lambda match: (len(match.Tensor("squares").shape) - 1, "int32"))
    options = {"epsilon": "epsilon", "begin_norm_axis": last, "quant_scale": res.Float32Attr(-1.0)}
    add(res, name, "x - - w -", "out sum inverse_deviation", **options)

    def model(p, x, w):
        return p.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x * w

    expect_fused(context, "fused_rms_norm_quant", model, x=floats(2, 3, 8), w=floats(8))


def test_embeddings_and_a_norm():
    context, src, res = sides(pir)
    for index in "01":
        add(src, "embedding", f"ids{index} table{index}", f"rows{index}")
    add(src, "add", "rows0 rows1", "sum")
    add(src, "layer_norm", "sum gain shift", "out mean variance", epsilon="epsilon")
    src.AddConstraint(lambda match: match.Tensor("table0").dtype in (DataType.FLOAT16, DataType.FLOAT32))
    dtype = res.ComputeAttr(lambda match: (match.Tensor("table0").dtype, "datatype"))
    add(res, "builtin.combine", "ids0 ids1", "ids")
    add(res, "builtin.combine", "table0 table1", "tables")
    add(res, "cast", "gain", "cast_gain", dtype=dtype)
    add(res, "cast", "shift", "cast_shift", dtype=dtype)
    add(res, "fused_embedding_eltwise_layernorm", "ids tables cast_shift cast_gain", "out", epsilon="epsilon")

    def model(p, ids, a, b, gain, shift):
        functions = p.nn.functional
        return functions.layer_norm(functions.embedding(ids, a) + functions.embedding(ids, b), 4, gain, shift)

    tensors = {"a": floats(6, 4), "b": floats(7, 4), "gain": floats(4), "shift": floats(4, seed=1)}
    expect_fused(context, "fused_embedding_eltwise_layernorm", model, ids=np.arange(6).reshape(2, 3), **tensors)


def test_a_vision_transformers_attention():
    context, src, res = sides(pir)
    for name in ("heads", "merged", *(f"{part}_{end}" for part in "qkv" for end in ("start", "end"))):
        add(src, "full_int_array", "", name, value=name)
    add(src, "matmul", "x w", "product", transpose_x="flipped")
    add(src, "add", "product b", "biased")
    add(src, "reshape", "biased heads", "parted")
    add(src, "transpose", "parted", "stacked", perm="perm")
    for part in "qkv":
        add(src, "slice", f"stacked {part}_start {part}_end", part, axes=f"{part}_axes", infer_flags=f"{part}_flags")
    add(src, "transpose", "k", "columns")
    add(src, "matmul", "q columns", "scores")
    add(src, "full", "", "factor", value="alpha")
    add(src, "scale", "scores factor", "scaled", bias="bias")
    add(src, "softmax", "scaled", "weights", axis="axis")
    add(src, "matmul", "weights v", "mixed")
    add(src, "transpose", "mixed", "rows")
    add(src, "reshape", "rows merged", "out")
    src.AddConstraint(lambda match: match.Int32Attr("axis") in (-1, 3) and not match.BoolAttr("flipped"))
    add(res, "reshape", "w", "w3 -", shape=res.ComputeAttr(lambda match: ([8, 3, 8], "vector<int64>")))
    add(res, "reshape", "b", "b3 -", shape=res.ComputeAttr(lambda match: ([3, 8], "vector<int64>")))
    alpha = res.ComputeAttr(lambda match: (match.DoubleAttr("alpha"), "float"))
    heads = res.ComputeAttr(lambda match: (match.Tensor("weights").shape[1], "int32"))
    add(res, "multihead_matmul", "x w3 b3 -", "out", transpose_k=res.BoolAttr(False), alpha=alpha, head_number=heads)

    def model(p, x, w, b):
        stacked = p.add(p.matmul(x, w), b).reshape([2, 5, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
        q, k, v = (stacked[index, :, :, :, :] for index in range(3))
        weights = p.nn.functional.softmax(p.scale(p.matmul(q, k.transpose([0, 1, 3, 2])), 0.125))
        return p.matmul(weights, v).transpose([0, 2, 1, 3]).reshape([2, 5, 8])

    expect_fused(context, "multihead_matmul", model, x=floats(2, 5, 8), w=floats(8, 24), b=floats(24))


def test_rotary_embedding_of_two_tensors():
    context, src, res = sides(pir)

    def constant(op, name):
        add(src, op, "", name, value=name)
        return name

    for table in ("sin", "cos"):
        add(src, "squeeze", f"{table} {constant('full_int_array', table + '_ones')}", f"{table}_matrix")
        add(src, "unsqueeze", f"positions {constant('full_int_array', table + '_last')}", f"{table}_index")
        add(src, "gather_nd", f"{table}_matrix {table}_index", f"{table}_rows")
        add(src, "unsqueeze", f"{table}_rows {constant('full_int_array', table + '_heads')}", f"{table}_ready")
    for x in "qk":
        for half in ("front", "back"):
            ends = [constant("full_int_array", f"{x}_{half}_{end}") for end in ("start", "end")]
            add(src, "slice", " ".join([x, *ends]), f"{x}_{half}")
        add(src, "scale", f"{x}_back {constant('full', x + '_sign')}", f"{x}_negated")
        add(src, "builtin.combine", f"{x}_negated {x}_front", f"{x}_halves")
        add(src, "concat", f"{x}_halves {constant('full', x + '_axis')}", f"{x}_turned")
        add(src, "multiply", f"{x} cos_ready", f"{x}_cos")
        add(src, "multiply", f"{x}_turned sin_ready", f"{x}_sin")
        add(src, "add", f"{x}_cos {x}_sin", f"{x}_out")
    src.AddConstraint(lambda match: match.VectorInt64Attr("cos_ones") == [0, 2])
    style = res.BoolAttr(False)
    add(res, "fused_rotary_position_embedding", "q k - sin cos positions", "q_out k_out -", use_neox_rotary_style=style)

    def model(p, q, k, sin, cos, positions):
        sin, cos = (table.squeeze(axis=[0, 2])[positions].unsqueeze(2) for table in (sin, cos))
        return [p.assign(x * cos + p.concat([-x[..., 4:], x[..., :4]], axis=-1) * sin) for x in (q, k)]

    tensors = {name: floats(2, 5, 3, 8, seed=seed) for seed, name in enumerate("qk")}
    tensors |= {name: floats(1, 5, 1, 8, seed=seed) for seed, name in enumerate(("sin", "cos"))}
    expect_fused(
        context, "fused_rotary_position_embedding", model, positions=np.arange(10).reshape(2, 5) % 4, **tensors
    )
