"""Passes read the costs that the report shows."""

import pytest
from pirkit.analysis.cost.flops import flops_of, work_of
from pirkit.analysis.cost.program import ProgramCost
from pirkit.analysis.cost.sizes import ASSUMED_SIZE
from pirkit.dialects import DefinedOp, pd
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from support import Model, apply, build, floats


def stages_of_weights(step, **inputs):
    passes = {"pipeline_scheduler_FThenB": {"num_micro_batches": 2}}
    plan = {"mesh": {"pp": 2}, "pipeline": {"axis": "pp"}, "passes": passes}
    function = main_function(apply(build(step, **inputs), plan=plan))
    cost = ProgramCost(function)
    return [sorted(cost.of(rank).state.keys() & interface(function).state) for rank in cost.representatives()]


def weight(name, *shape):
    return pd.parameter(name=name, shape=shape, dtype="float32")


@pytest.mark.parametrize("passes", [None, "fuse"])
def test_the_ops_flops_add_up_to_the_steps(passes):
    function = main_function(apply(Model("mlp_adam").load(), passes))
    total = sum(flops_of(op) for op in function.body.block.ops if isinstance(op, DefinedOp))
    assert total == ProgramCost(function).of({}).trace.flops > 0


def test_work_is_flops_and_elements_at_an_assumed_batch():
    program = build(lambda x, w: pd.tanh(x @ w), ["x"], x=floats(2, 3), w=floats(3, 5))
    _, _, product, tanh, *_ = main_function(program).body.block.ops
    assert work_of(tanh) == ASSUMED_SIZE * 5
    assert work_of(product) == 2 * ASSUMED_SIZE * 3 * 5 + ASSUMED_SIZE * 5


def test_a_model_without_products_is_balanced():
    def step(x):
        for name in "abcd":
            x = pd.tanh(x * weight(name, 8))
        return x

    assert stages_of_weights(step, x=floats(4, 8)) == [["a", "b"], ["c", "d"]]


def test_a_transposed_convolution_weighs_its_flops():
    """It has as many as the three plain ones together, though its result is larger than its operand."""

    def step(x):
        for name in "abc":
            x = pd.conv2d(x, weight(name, 12, 12, 1, 1))
        return pd.conv2d_transpose(x, weight("d", 12, 4, 3, 3), strides=[3, 3])

    assert stages_of_weights(step, x=floats(4, 12, 4, 4)) == [["a", "b", "c"], ["d"]]
