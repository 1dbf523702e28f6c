"""A gradient can be differentiated again, and then agrees with finite differences of that gradient."""

from dataclasses import replace

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import Builder, pd
from pirkit.dialects.autodiff import NoGradient
from pirkit.dialects.define.definition import OPS, map_tensors
from pirkit.dialects.higher_order import gradients_through
from pirkit.dialects.ir.builder import Symbol
from pirkit.dialects.ir.program import new_program
from pirkit.runtime import run
from samples import all_samples
from support import assert_close, floats
from xdsl.ir import Block

SAMPLES = all_samples()
EVERYDAY = """add batch_norm clip concat conv2d divide gelu layer_norm matmul max mean multiply pool2d pow relu reshape
    rms_norm silu slice softmax sum tanh transpose where"""


def second_order(name, sample):
    """A program with the loss sum(asinh(gradient of sum(sin(op)))), and that loss's gradients."""
    inputs, sources, block = {}, [], Block()

    def declare(x):
        if x.dtype == np.float32:  # off the kinks on which samples lie
            x = x.astype("float64") + 1e-3 * np.abs(floats(*x.shape, seed=len(inputs) + 7))
        inputs[key := f"in{len(inputs)}"] = x
        symbol = pd.data(name=key, shape=x.shape, dtype=x.dtype)
        sources.extend([(key, symbol)] * (x.dtype.kind == "f"))
        return symbol

    def gradients(loss):
        seed = pd.full_like(loss, value=1)
        return gradients_through(list(block.ops), [(loss, seed)], [symbol for _, symbol in sources])

    with Builder(block):
        out = OPS[name](*map_tensors(declare, sample.operands), **sample.attributes)
        while not isinstance(out, Symbol):
            out = out[0]
        if out.dtype.kind != "f":
            raise NoGradient
        first = gradients(pd.sum(pd.sin(out)))
        terms = [pd.sum(pd.asinh(gradient)) for gradient in first if gradient]
        if not terms:
            raise NoGradient
        loss = pd.add_n(terms)
        pd.fetch(loss, name="loss")
        for (key, _), has_gradient, gradient in zip(sources, first, gradients(loss)):
            if has_gradient and gradient:
                pd.fetch(gradient, name=key)
    return new_program(block), inputs


def check(name, sample):
    program, inputs = second_order(name, sample)
    outputs = run(program, inputs).outputs
    for key in outputs.keys() - {"loss"}:
        step = 1e-6 * floats(*inputs[key].shape, seed=3, dtype="float64")
        up, down = (run(program, inputs | {key: inputs[key] + way}).outputs["loss"] for way in (step, -step))
        assert (outputs[key] * step).sum() == pytest.approx((up - down) / 2, rel=1e-3, abs=1e-11), key


@pytest.mark.parametrize("name", EVERYDAY.split())
def test_everyday_ops_have_a_second_gradient(name):
    samples = [sample for sample in SAMPLES[f"pd_op.{name}"] if sample.has_backward]
    if name == "pool2d":
        samples = [replace(samples[0], attributes=samples[0].attributes | {"pooling_type": "avg"})]
    check(f"pd_op.{name}", samples[0])


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(name for name in SAMPLES if OPS[name].backward))
def test_a_second_gradient_is_right_or_refused(name):
    try:
        for sample in (sample for sample in SAMPLES[name] if sample.has_backward):
            check(name, sample)
    except NoGradient as error:
        pytest.skip(str(error))


def test_gradients_of_gradients_to_the_third_order():
    with pir.program_guard(pir.Program()) as program:
        x = pir.data("x", [5])
        x.stop_gradient = False
        y = pir.ops.sin(x * x)
        for _ in range(3):
            (y,) = pir.gradients(y, x)
        pir.fetch(y, "third")
    x = floats(5)
    assert_close(run(program, {"x": x}).outputs["third"], -12 * x * np.sin(x * x) - 8 * x**3 * np.cos(x * x))
