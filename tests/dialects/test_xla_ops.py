"""Every op that docs/ops.md marks for XLA gives its kernel's results there, and every other one is refused."""

import pytest
from op_reference import FORWARD_IN_XLA, NOT_IN_XLA
from pirkit.dialects import PirkitError, pd
from pirkit.runtime import run
from sample_programs import plain_input, sample_program
from samples import all_samples
from support import assert_same

pytest.importorskip("jax")

SAMPLES = {name.removeprefix("pd_op."): calls for name, calls in all_samples().items() if name.startswith("pd_op.")}
SHAPE_FROM_OPERANDS = {("bicubic_interp", 0), ("linspace", 0), ("logspace", 0), ("sequence_mask", 1), ("index_put", 2)}
SLOW = {"rnn"}


def small_as_constant(name, array):
    if array.size > 16:
        return plain_input(name, array)
    return pd.assign_value(shape=array.shape, dtype=array.dtype, values=array.ravel().astype(float).tolist()), {}


def cases():
    for name in sorted(set(SAMPLES) - set(NOT_IN_XLA)):
        for index in range(len(SAMPLES[name])):
            yield pytest.param(name, index, marks=[pytest.mark.sweep] * (index > 0 or name in SLOW))


@pytest.mark.parametrize(("name", "index"), list(cases()))
def test_xla_gives_the_kernels_results(name, index):
    make_input = small_as_constant if (name, index) in SHAPE_FROM_OPERANDS else plain_input
    built = sample_program(f"pd_op.{name}", SAMPLES[name][index], make_input, backward=name not in FORWARD_IN_XLA)
    got = run(built.program, built.inputs, engine="xla").outputs
    assert_same(got, run(built.program, built.inputs).outputs, 1e-4)


@pytest.mark.parametrize("name", [*NOT_IN_XLA, *FORWARD_IN_XLA])
def test_the_others_are_refused(name):
    built = sample_program(f"pd_op.{name}", SAMPLES[name][0])
    with pytest.raises(PirkitError, match=f"{name}(_grad)?: it cannot go to XLA"):
        run(built.program, built.inputs, engine="xla")
