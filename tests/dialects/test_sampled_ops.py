"""The sampled ops against Paddle's kernels, forward and backward, through files written by either side."""

from dataclasses import replace

import numpy as np
import pytest
from pirkit.dialects import Builder, pd
from pirkit.dialects.define.definition import OPS, map_tensors
from pirkit.dialects.define.kinds import DTYPE
from pirkit.runtime import run
from sample_programs import sample_program
from samples import all_samples
from support import apply, assert_close, assert_same, from_paddle, in_paddle, paddle_loads

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")

ON_CPU = all_samples("elementwise", "layers", "movement", "reductions")
ACCELERATED = all_samples("accelerated", "incubate")

PADDLE_FAILS = {
    ("pd_op.einsum", 1): "it cannot take a diagonal",
    ("pd_op.roi_align", 1): "it needs boxes_num",
}
WRONG_GRADIENT = {
    ("pd_op.group_norm", 2): "without a scale, it drops a term",
    ("pd_op.roi_align", 0): "it widens a small aligned box in the gradient alone",
}
"""`test_gradients_match_differences` shows that ours are right."""
SCRATCH = {"pd_op.einsum": range(1, 5), "pd_op.batch_norm": range(3, 6)}


def comparable(name, samples):
    kept = ((i, sample) for i, sample in enumerate(samples) if (name, i) not in PADDLE_FAILS)
    return [sample.forward_only() if (name, i) in WRONG_GRADIENT else sample for i, sample in kept]


def assert_paddle_agrees(name, built, exported):
    ours, theirs = run(built.program, built.inputs).outputs, in_paddle(exported, built.inputs)
    scratch = {f"out{index}" for index in SCRATCH.get(name, ())}
    assert_same(*({key: x for key, x in side.items() if key not in scratch} for side in (ours, theirs)), 1e-4)


@pytest.mark.parametrize("name", sorted(ON_CPU))
def test_paddle_runs_our_program(name):
    for sample in comparable(name, ON_CPU[name]):
        built = sample_program(name, sample)
        assert_paddle_agrees(name, built, built.program)


READ_BY_PADDLE = {"pd_op.divide", "pd_op.group_norm", "pd_op.prod"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in READ_BY_PADDLE else pytest.mark.sweep) for name in sorted(ON_CPU)]
)
def test_zeros_may_stand_in_for_an_operand_that_lends_only_its_shape(name):
    """Lowering and pipelines put them there."""
    for sample in comparable(name, ON_CPU[name]):
        built = sample_program(name, sample)
        for op in built.ops:
            for index in op.call.shape_only:
                with Builder(op):
                    op.operands[index] = pd.full_like(op.operands[index], value=0).value
        assert_paddle_agrees(name, built, built.program)


@pytest.mark.parametrize("name", sorted(ACCELERATED))
def test_paddle_loads_the_op_and_runs_its_unfused_form(name):
    for sample in ACCELERATED[name]:
        built = sample_program(name, sample)
        theirs = paddle_loads(built.program)
        loaded = {op.name() for op in theirs.global_block().ops}
        # The writer unfuses what Paddle's op cannot say.
        assert {op.name for op in built.ops} <= loaded or any(spec.own for spec in OPS[name].attributes)
        if OPS[name].is_fused:
            assert_paddle_agrees(name, built, apply(built.program, "unfuse"))


def call_in_paddle(paddle, op, operands, values):
    if op.short_name in ("argmax", "argmin"):
        axis = None if values["flatten"] else values["axis"]
        return getattr(paddle, op.short_name)(*operands, axis, values["keepdims"], values["dtype"])

    def converted(spec):
        if spec.kind is DTYPE:
            return paddle.pir.core.convert_np_dtype_to_dtype_(values[spec.name] or "float32")
        return list(values[spec.name]) if isinstance(values[spec.name], tuple) else values[spec.name]

    specs = [spec for spec in op.attributes if not spec.own]
    if op.short_name in ("conv3d", "depthwise_conv2d"):
        specs[3:5] = specs[4], specs[3]
    made = getattr(paddle._C_ops, op.short_name)(*operands, *map(converted, specs))
    return made[0] if isinstance(made, list | tuple) else made


def has_function(op):
    return "place" not in op.attribute and op.in_place is not True and op.forward is None


@pytest.mark.parametrize("name", [name for name in sorted(ON_CPU) if has_function(OPS[name])])
def test_we_run_paddles_program(name):
    op = OPS[name]
    for sample in comparable(name, ON_CPU[name]):
        arrays, given = op.bind(sample.operands, sample.attributes)
        inputs = {}

        def named(array, inputs=inputs):
            inputs[key := f"in{len(inputs)}"] = array
            return key

        def model(paddle, sample=sample, names=map_tensors(named, arrays), values=op.complete(given), **feeds):
            sources = [x for x in feeds.values() if x.dtype == paddle.float32]
            for x in sources:
                x.stop_gradient = False
            out = call_in_paddle(paddle, op, map_tensors(feeds.get, names), values)
            if not (
                sources and sample.has_backward and (op.backward or op.vjp_function) and out.dtype == paddle.float32
            ):
                return out
            gradients = paddle.autograd.ir_backward.grad(paddle.sin(out).sum(), sources, allow_unused=True)
            return [out, *(gradient for gradient in gradients if gradient is not None)]

        program, want = from_paddle(model, **inputs)
        assert_same(run(program, inputs).outputs, want, 1e-4)


def with_dtype(sample, dtype):
    operands = map_tensors(lambda x: x.astype(dtype) if x.dtype == np.float32 else x, sample.operands)
    return replace(sample, operands=tuple(operands))


DIFFERENCED = [
    (name, index)
    for name, samples in ACCELERATED.items()
    for index, sample in enumerate(samples)
    if OPS[name].backward and sample.has_backward
]


@pytest.mark.parametrize(("name", "index"), [*WRONG_GRADIENT, ("pd_op.roi_align", 1), *DIFFERENCED])
def test_gradients_match_differences(name, index):
    built = sample_program(name, with_dtype((ON_CPU | ACCELERATED)[name][index], "float64"))
    fetched, rng = run(built.program, built.inputs).outputs, np.random.default_rng(0)

    def loss(inputs):
        outputs = run(built.program, built.inputs | inputs).outputs
        return sum((outputs[fetch] * built.inputs[seed]).sum() for fetch, seed in built.seeds.items())

    assert built.gradients
    for source, fetch in built.gradients.items():
        x = built.inputs[source]
        step = rng.normal(size=x.shape) * 1e-6
        difference = (loss({source: x + step}) - loss({source: x - step})) / 2
        assert difference == pytest.approx((fetched[fetch] * step).sum(), rel=1e-4, abs=1e-12), source


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_precisions_give_the_declared_types(dtype):
    """The interpreter compares each result with its declared type."""
    for name, samples in (ON_CPU | ACCELERATED | all_samples("draws")).items():
        for sample in samples:
            built = sample_program(name, with_dtype(sample, dtype))
            got = run(built.program, built.inputs).outputs
            if dtype == "float64" and name != "pd_op.cast":
                plain = sample_program(name, sample, backward=False)
                want = run(plain.program, plain.inputs).outputs["out0"]
                assert_close(got["out0"].astype(want.dtype), want, 1e-4, name)
