"""Paddle's own fused layers: what they compute, and the types with which Paddle saves them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from pirkit.dialects import pd
from pirkit.dialects.errors import PirkitWarning
from pirkit.formats import parse
from pirkit.formats.paddle.write.writer import write_paddle
from pirkit.runtime import run
from sample_programs import sample_program
from samples import all_samples
from samples.incubate import BIAS, SCALE, SCORES, SHIFT, X, Y
from support import assert_close, assert_same, built_by_paddle, count, from_paddle

SAMPLES = all_samples("incubate", "fused")
SAVING = ["fused_attention", "fused_feedforward", "fused_bias_dropout_residual_layer_norm"]


def norm(paddle, x):
    return paddle.nn.functional.layer_norm(x, 4, paddle.assign(SCALE), paddle.assign(SHIFT))


def rms(paddle, x):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * paddle.assign(SCALE)


FORMULAS = [
    (
        pd.fused_bias_dropout_residual_layer_norm,
        (X, Y, BIAS, SCALE, SHIFT),
        {"is_test": True},
        lambda p, x, y: norm(p, x / 2 + y),
    ),
    (
        pd.fused_bias_residual_layernorm,
        (X, BIAS, Y, SCALE, SHIFT),
        {"residual_alpha": 3, "begin_norm_axis": 2},
        lambda p, x, y: norm(p, x + 3 * y),
    ),
    (pd.fused_bias_residual_layernorm, (X, BIAS, Y), {"begin_norm_axis": 2}, lambda p, x, y: x + y),
    (pd.fused_rms_norm_quant, (X, BIAS, Y, SCALE), {"begin_norm_axis": 2}, lambda p, x, y: rms(p, x + y)),
    (pd.fast_ln, (Y, SCALE, SHIFT), {}, lambda p, x, y: norm(p, y)),
    (pd.fast_rms_norm, (Y, SCALE), {}, lambda p, x, y: rms(p, y)),
    (pd.fused_bias_act, (X, BIAS), {"act_method": "swiglu"}, lambda p, x, y: p.nn.functional.swiglu(x)),
    (pd.fused_bias_act, (X, BIAS), {}, lambda p, x, y: p.nn.functional.gelu(x)),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "formula"), FORMULAS)
def test_it_computes_what_paddles_plain_ops_do(op, operands, attributes, formula):
    got = op(*operands, **attributes)
    assert_close(got[0] if isinstance(got, tuple) else got, from_paddle(formula, x=X + BIAS, y=Y)[1]["out0"])


def test_masked_softmaxes_match_paddles():
    def model(paddle, x, mask):
        return paddle.incubate.softmax_mask_fuse(x, mask), paddle.nn.functional.softmax(
            x + paddle.triu(paddle.full([5, 5], -1e9), 1)
        )

    inputs = {"x": SCORES, "mask": SCORES[:, :1] * 3}
    program, want = from_paddle(model, **inputs)
    assert_same(run(program, inputs).outputs, want)
    assert_close(pd.fused_softmax_mask_upper_triangle(SCORES), want["out1"])


def as_paddle_declares(program, name):
    """Statistics are flat, a mask is float32, and a result that is not made is empty."""
    document = json.loads(write_paddle(program))
    (raw,) = (op for op in document["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] == f"1.{name}")
    for spec, result in zip(getattr(pd, name).results, raw["O"]):
        shape = result["TT"]["D"][1] if "D" in result["TT"] else [0]
        shape = [int(np.prod(shape))] if "mean" in spec.name or "var" in spec.name else shape
        result["TT"] = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, shape, "NCHW", [], 0]}
    return parse(json.dumps(document))


@pytest.mark.parametrize("name", SAVING)
def test_it_opens_with_paddles_types_and_its_gradient_uses_its_masks(name):
    sample = SAMPLES[f"pd_op.{name}"][0]
    rates = {key: 0.3 for key in getattr(pd, name).attribute if key.endswith(("_rate", "_prob"))}
    built = sample_program(f"pd_op.{name}", replace(sample, attributes=sample.attributes | rates))
    program = as_paddle_declares(built.program, name)
    assert count(program, name) == count(program, f"{name}_grad") == 1

    def loss(step):
        outputs = run(program, built.inputs | {source: built.inputs[source] + step}).outputs
        return sum((outputs[fetch] * built.inputs[seed]).sum(dtype=float) for fetch, seed in built.seeds.items())

    source, fetch = next(iter(built.gradients.items()))
    gradient = run(program, built.inputs).outputs[fetch]
    step = 1e-3 * np.sign(gradient)
    assert (loss(step) - loss(-step)) / 2 == pytest.approx((gradient * step).sum(), rel=0.02)


def test_a_form_that_has_no_definition_is_carried_whole():
    def model(paddle, x, scale):
        return paddle.incubate.nn.functional.fused_rms_norm(x, scale, None, 1e-5, 1)[0]

    with pytest.warns(PirkitWarning, match="fused_rms_norm_quant with a norm over several dimensions"):
        program, _ = built_by_paddle(model, x=X, scale=Y[0].ravel())  # its CPU kernel needs AVX-512
    assert count(program, "opaque") == 1 and "1.fused_rms_norm_quant" in write_paddle(program)
