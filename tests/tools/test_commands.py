"""`pirkit-opt` and `pirkit-run` as users meet them, bad input above all."""

import json
import subprocess

import numpy as np
import pytest
from support import ENV, ROOT, Model, command

MLP = Model("mlp").folder
SKIP_RELU = """
from xdsl.passes import ModulePass

class SkipRelu(ModulePass):
    name = "skip-relu"

    def apply(self, ctx, op):
        relu = next(o for o in op.walk() if o.name == "pd_op.relu")
        relu.results[0].replace_all_uses_with(relu.operands[0])

class DropBias(ModulePass):
    name = "drop-bias"

    def apply(self, ctx, op):
        bias = next(o for o in op.walk() if o.name == "pd_op.parameter" and o["name"] == "head.bias")
        add = bias.results[0].get_user_of_unique_use()
        add.results[0].replace_all_uses_with(add.operands[0])
        add.parent.erase_op(add)
        bias.parent.erase_op(bias)

class Faulty(ModulePass):
    name = "faulty"

    def apply(self, ctx, op):
        return 1 / 0
"""


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def refused(tmp_path, tool, *args):
    out = written(tmp_path, "kept.out", "kept")
    done = command(tool, *args, "-o", out)
    assert done.returncode == 1 and out.read_text() == "kept"
    return done.stderr


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("fuse-gemm-epilog", "did you mean 'fuse-gemm-epilogue'"),
        ("spmd-lower{warn_byte=1}", "did you mean 'warn_bytes'"),
        ("spmd-lower{warn_bytes=many}", "must be int, not 'many'"),
        ("cse{", "cannot read the pipeline"),
        ("spmd-lower", "no dist_attr; run spmd-propagate"),
    ],
)
def test_bad_pipeline(tmp_path, pipeline, message):
    assert message in refused(tmp_path, "pirkit-opt", MLP / "model.json", "-p", pipeline)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[shard]\n"layers.*.upp.weight" = ["_", "mp"]', "did you mean 'layers.0.up.weight'"),
        ('[shard]\n"head.weight" = ["_", "tp"]', "has no axis 'tp'"),
        ('[shard]\n"head.weight" = ["mp"]', "'head.weight' is tensor<32x8xf32>"),
        ('[shard]\n"head.weight" = ["mp", "mp"]', "uses axis 'mp' twice"),
        ('[shard]\n"head.w*" = ["mp", "_"]\n"head.weight" = ["_", "mp"]', "places 'head.weight' at [mp, _]"),
        ("[shards]", "did you mean 'shard'"),
        ("dp = 0", "positive whole number"),
        ("[passes]\nfuse = true", "expected a table of options"),
        ("[shard", "line 3"),
    ],
)
def test_bad_plan(tmp_path, text, message):
    plan = written(tmp_path, "plan.toml", f"[mesh]\nmp = 2\n{text}\n")
    error = refused(tmp_path, "pirkit-opt", MLP / "model.json", "--plan", plan)
    assert message in error and "plan.toml" in error


def test_bad_inputs(tmp_path):
    np.savez(tmp_path / "named.npz", xx=np.zeros((2, 32), "float32"))
    np.savez(tmp_path / "shaped.npz", x=np.zeros((2, 31), "float32"))
    for args, message in [
        ((), "input 'x' (tensor<?x32xf32>) is missing"),
        (("--inputs", tmp_path / "named.npz"), "named.npz: input 'x' (tensor<?x32xf32>) is missing; is it 'xx'?"),
        (("--inputs", tmp_path / "shaped.npz"), "shaped.npz: input 'x' is 2x31 float32"),
        (("--inputs", tmp_path / "nothing.npz"), "nothing.npz: cannot read it"),
    ]:
        assert message in refused(tmp_path, "pirkit-run", MLP / "model.json", *args)


def test_an_ill_typed_op_in_json_is_named_with_its_layer(tmp_path):
    source = written(tmp_path, "bad.json", (MLP / "model.json").read_text().replace("[32,8]", "[31,8]"))
    error = refused(tmp_path, "pirkit-opt", source)
    assert "bad.json: op " in error and "pd_op.matmul in /Linear" in error and "inner sizes are 32 and 31" in error


def test_check_names_the_pass_and_the_result(tmp_path):
    arguments = [MLP / "model.json", "--load", written(tmp_path, "mine.py", SKIP_RELU), "-p"]

    def opt(*more):
        return subprocess.run(["pirkit-opt", *arguments, *more], capture_output=True, text=True, env=ENV)

    wrong = opt("cse,skip-relu,dce", "--check")
    assert wrong.returncode == 1 and "skip-relu changes fetch_name_0" in wrong.stderr
    faulty = opt("faulty")
    assert "mine.py:25: ZeroDivisionError" in faulty.stderr and "Traceback" not in faulty.stderr
    # The weights file holds no names, so the program remembers the parameter that it lost.
    assert opt("drop-bias", "-o", tmp_path / "out.mlir").returncode == 0
    options = ["--inputs", MLP / "inputs.npz", "--params", MLP / "model.pdiparams"]
    assert command("pirkit-run", tmp_path / "out.mlir", *options).stdout.startswith("fetch_name_0  8x8")


def test_a_program_that_cannot_run_is_not_checked(tmp_path):
    source = written(tmp_path, "odd.json", (MLP / "model.json").read_text().replace('"1.gelu"', '"1.odd"'))
    assert "not checked" in refused(tmp_path, "pirkit-opt", source, "-p", "dce", "--check")


def test_describe_report_and_stats(tmp_path):
    listing = command("pirkit-opt", MLP / "model.json", "--describe").stdout
    assert ["input", "x", "?x32", "float32"] in [line.split() for line in listing.splitlines()]
    plan = written(tmp_path, "plan.toml", '[mesh]\nmp = 2\n[shard]\n"head.weight" = ["mp", "_"]')
    lowered, report, stats = (tmp_path / name for name in ("out.mlir", "report.json", "stats.json"))
    assert not command("pirkit-opt", MLP / "model.json", "--plan", plan, "--report", report, "-o", lowered).returncode
    assert [step["name"] for step in json.loads(report.read_text())["passes"]] == ["spmd-propagate", "spmd-lower"]
    command(
        "pirkit-run", lowered, "--inputs", MLP / "inputs.npz", "--params", MLP / "model.pdiparams", "--stats", stats
    )
    reduction = {"kind": "all_reduce", "axes": ["mp"], "group_size": 2, "bytes": 8 * 8 * 4}
    assert [rank["collectives"][-1] for rank in json.loads(stats.read_text())["ranks"]] == [reduction] * 2


def test_demo(tmp_path):
    done = subprocess.run(["python", ROOT / "examples/demo.py"], capture_output=True, text=True, env=ENV, cwd=tmp_path)
    assert "Check passed" in done.stdout and "equal: " in done.stdout, done.stderr
    assert "[mesh]" in (tmp_path / "build/demo/plan.toml").read_text()


@pytest.mark.parametrize(("example", "says"), [("custom_op.py", "equal on 3 ranks"), ("custom_pass.py", "1 removed")])
def test_example(example, says):
    done = subprocess.run(["python", ROOT / "examples" / example], capture_output=True, text=True, env=ENV)
    assert says in done.stdout, done.stderr
    page = (ROOT / "docs" / f"adding-{'an-op' if 'op' in example else 'a-pass'}.md").read_text()
    assert page.split("```python\n")[1].split("```")[0] in (ROOT / "examples" / example).read_text()


@pytest.mark.parametrize(
    ("text", "message"), [("", "the plan is empty"), ("[mesh]\ndp =\u00a02", "line 2 has the space U+00A0")]
)
def test_a_plan_that_only_looks_right(tmp_path, text, message):
    plan = tmp_path / "plan.toml"
    plan.write_bytes(text.encode())
    assert message in refused(tmp_path, "pirkit-opt", MLP / "model.json", "--plan", plan)


def test_a_pass_whose_patterns_depend_on_the_ranks_is_explained():
    name = "auto_parallel_fused_linear_promotion"
    done = command("pirkit-opt", MLP, "-p", f"spmd-propagate,spmd-lower,{name}", "--explain", name)
    assert done.returncode == 0 and f"{name}: 0 rewrites" in done.stderr
