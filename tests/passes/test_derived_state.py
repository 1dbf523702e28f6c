"""Derived state loads from the original weights, wherever the program goes, and is never stale."""

from dataclasses import dataclass

import numpy as np
import pytest
from pirkit import formats, pir
from pirkit.dialects import PirkitError
from pirkit.dialects.interface import interface, unfold
from pirkit.dialects.ir.program import main_function
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import Pass, constant_values, derive_state
from pirkit.runtime import Checker, run
from pirkit.tools import compile_program
from support import assert_close, command, count, floats, in_paddle

WEIGHTS = {"w": floats(6, 4), 'ga"in}': floats(6, 1), "b": floats(6)}
X = {"x": floats(2, 4)}


@dataclass(frozen=True)
class Fold(Pass):
    name = "fold"
    op: str = "pd_op.transpose"

    def run(self, function, report):
        constant = constant_values(function)
        derive_state(function, [v for op in function.walk() if op.name == self.op for v in op.results if v in constant])


def scaled_layer(*folds):
    with pir.program_guard(pir.Program()) as program:
        w, gain, b = (pir.parameter(name, value) for name, value in WEIGHTS.items())
        pir.fetch(pir.data("x", [2, 4]) @ (w * gain).transpose([1, 0]) + b + gain.sum(), "y")
    for op in folds:
        Fold(op=f"pd_op.{op}").apply(program)
    return program


def expected(weights):
    w, gain, b = weights.values()
    return X["x"] @ (w * gain).T + b + gain.sum()


@pytest.mark.parametrize("folds", [["transpose"], ["multiply", "transpose"], ["transpose", "sum"]])
def test_folded_text_runs_from_the_original_file(folds, tmp_path):
    pir.save(scaled_layer(), tmp_path / "model.json")
    text = str(scaled_layer(*folds))
    module = formats.parse(text)
    assert print_mlir(module) == text
    assert count(module, "multiply") == count(module, "transpose") == 0
    result = run(module, X, formats.load_weights(tmp_path / "model.pdiparams", module))
    assert_close(result.outputs["y"], expected(WEIGHTS))
    assert result.ranks[0]["state_bytes"] == 4 * (24 + 6 + (1 if "sum" in folds else 6))
    Checker(module).check(scaled_layer().module, "unfolding")
    unfold(main_function(module))
    module = formats.parse(print_mlir(module))
    assert interface(main_function(module)).state.keys() == WEIGHTS.keys()
    assert_close(run(module, X, WEIGHTS).outputs["y"], expected(WEIGHTS))


def test_folded_state_is_sharded_like_any_other():
    program = scaled_layer("transpose")
    (name,) = (name for name in program.state_dict() if "@FOLDED" in name)
    step = compile_program(program, {"mesh": {"mp": 2}, "shard": {name: ["_", "mp"]}}).program
    result = run(formats.parse(str(step)), X, WEIGHTS)
    assert_close(result.outputs["y"], expected(WEIGHTS))
    assert result.ranks[0]["state_bytes"] < 4 * (24 + 6 + 6)


def test_paddle_gets_the_folded_weights_or_else_the_ops(tmp_path):
    program = scaled_layer("multiply", "transpose")
    pir.save(program, tmp_path / "folded.json")
    written = pir.load(tmp_path / "folded.json")
    assert count(written.module, "transpose") == 0 and "w" not in written.weights
    assert_close(in_paddle(written, X, written.weights)["y"], expected(WEIGHTS))
    formats.save(program.module, tmp_path / "bare.json")
    assert_close(run(tmp_path / "bare.json", X, WEIGHTS).outputs["y"], expected(WEIGHTS))
    pir.save(program, tmp_path / "text.mlir")
    assert_close(run(tmp_path / "text.mlir", X).outputs["y"], expected(WEIGHTS))


def test_folded_state_follows_its_sources():
    program, new = scaled_layer("multiply", "transpose"), {"w": floats(6, 4, seed=1)}
    program.set_state_dict(program.state_dict())
    assert_close(run(program, X, new).outputs["y"], expected(WEIGHTS | new))
    program.set_state_dict(new)
    assert_close(run(program, X).outputs["y"], expected(WEIGHTS | new))


def test_a_missing_or_odd_source_is_named():
    module = scaled_layer("transpose").module
    with pytest.raises(PirkitError, match=r"'w' \(tensor<6x4xf32>\) is missing"):
        run(module, X, {name: x for name, x in WEIGHTS.items() if name != "w"})
    with pytest.raises(PirkitError, match="'w' is 4x6"):
        run(module, X, WEIGHTS | {"w": WEIGHTS["w"].T})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("func.return %", "func.return %7", "derivation"), ("perm = [1, 0]", "perm = [0, 1]", "declared")],
)
def test_a_damaged_derivation_is_refused(old, new, cause, tmp_path):
    (tmp_path / "x.mlir").write_text(str(scaled_layer("transpose")).replace(old, new, 1))
    done = command("pirkit-opt", tmp_path / "x.mlir")
    assert done.returncode == 1 and "x.mlir:3" in done.stderr and cause in done.stderr


def trained(precision="float16"):
    with pir.program_guard(pir.Program()) as program:
        loss = (pir.data("x", [2, 4]) @ pir.parameter("w", floats(4, 3))).sum()
        pir.optimizer.SGD(1e-3).minimize(loss)
        pir.fetch(loss, "loss")
    function = main_function(program.module)
    assert interface(function).state["w"].value not in constant_values(function)
    step = compile_program(program, passes=f'auto_parallel_fp16{{dtype="{precision}" init_loss_scaling=8.0}}').program
    step.weights.update(run(step, X).state)
    return step


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("way", ["set_state_dict", "weights", "params", "master"])
def test_new_weights_reach_the_master(way, precision):
    step, new, params = trained(precision), floats(4, 3, seed=1), {}
    if way == "set_state_dict":
        step.set_state_dict({"w": new})
    elif way == "master":
        step.set_state_dict({"w@MASTER": new})
    else:
        (params if way == "params" else step.weights)["w"] = new
    result = run(step, X, params)
    assert_close(result.state["w@MASTER"], new - 1e-3 * X["x"].sum(0)[:, None], 1e-5)
    assert abs(result.outputs["loss"] - (X["x"] @ new).sum()) < 0.1


def test_a_master_that_rounds_to_its_parameter_is_kept():
    step = trained("bfloat16")
    master = step.weights["w@MASTER"]
    cut_short = (master.view(np.uint32) >> 16).astype(np.uint16)
    for w in (step.weights["w"], step.weights["w"].astype("float32"), cut_short):
        step.weights["w"] = w
        np.testing.assert_array_equal(step.state_dict()["w@MASTER"], master)
