"""The examples that use pirkit as a library. Those in the pages on adding things have tests beside their topics."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from pirkit import pir
from pirkit.runtime import run
from pirkit.tools import compile_program
from support import ROOT, _execute, assert_same

TRANSFORMER = ROOT / "examples/train_transformer.py"
WITHOUT_PADDLE = (
    "import runpy, sys; sys.modules['paddle'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def as_paddle_loads(path):
    """The program and its weights, read by Paddle alone."""
    import paddle

    paddle.enable_static()
    program, scope = paddle.static.Program(), paddle.static.Scope()
    paddle.base.core.deserialize_pir_program(str(path), program)
    ops = (op for op in program.global_block().ops if op.name() in ("builtin.parameter", "pd_op.data"))
    names = sorted(op.result(0).name for op in ops if op.result(0).persistable)
    tensors = [scope.var(name).get_tensor() for name in names]
    for tensor in tensors:
        tensor.set(np.zeros(1, "float32"), paddle.CPUPlace())
    paddle.base.core.load_combine_func(str(path.with_suffix(".pdiparams")), names, tensors, False, paddle.CPUPlace())
    return program, dict(zip(names, map(np.array, tensors)))


def expect_two_steps(got, program, inputs):
    """The tolerance is absolute, because the gradient of a key's bias is only rounding."""
    for name, want in run(program, inputs, steps=2).outputs.items():
        np.testing.assert_allclose(got[name], want, rtol=0, atol=1e-4, err_msg=name)


def test_a_transformer_is_trained_sharded_and_saved_without_paddle_and_paddle_goes_on(tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_PADDLE, TRANSFORMER, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, _, sharded = (float(line.rpartition(" ")[2]) for line in done.stdout.splitlines()[:3])
    example = runpy.run_path(str(TRANSFORMER))
    program = example["build"]()
    assert sharded == pytest.approx(example["train"](program, range(12)), abs=1e-3) and sharded < first / 5

    theirs, state = as_paddle_loads(tmp_path / "whole.json")
    inputs = example["batch"](12)
    expect_two_steps(_execute(theirs, inputs, state, 2), program, inputs)

    theirs, pieces = as_paddle_loads(tmp_path / "rank3.json")
    assert "pd_op.all_reduce" in str(theirs)
    np.testing.assert_array_equal(pieces["layers.1.up.weight"], state["layers.1.up.weight"][:, 64:])


@pytest.mark.sweep
def test_paddle_runs_the_sharded_transformer_on_four_ranks():
    example = runpy.run_path(str(TRANSFORMER))
    program, inputs = example["build"](), example["batch"](0)
    sharded = compile_program(program, example["PLAN"], inputs=inputs, check=True).program
    expect_two_steps(run(sharded, inputs, steps=2, engine="paddle").outputs, program, inputs)


def test_a_saved_step_opens_again_with_its_state(tmp_path):
    with pir.program_guard(pir.Program()) as program:
        pir.optimizer.Adam(0.1).minimize(pir.parameter("w", [3]).sin())
    program.weights.update(run(program, steps=2).state)
    for name in ("step.mlir", "step.json"):
        pir.save(program, tmp_path / name)
        assert_same(run(pir.load(tmp_path / name)).outputs, run(program).outputs)


def test_pirkit_inside_another_compiler(capsys):
    runpy.run_path(str(ROOT / "examples/inside_xdsl.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert said.count("fused_gemm_epilogue") == 1 and "toy." not in said and "equals NumPy's" in said
