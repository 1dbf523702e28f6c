"""What `pirkit-opt` offers to someone who debugs a pass."""

import re

import numpy as np
import pytest
from pirkit.formats import parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.tools.debugging import graph
from support import Model, assert_close, command, floats

LINEAR = """builtin.module {
  func.func @f(%x: tensor<4x8xf32>, %x_1: tensor<8x6xf32>, %b: tensor<6xf32>) -> (tensor<4x6xf32> {name = "y"}) {
    %0 = pd_op.matmul(%x, %x_1) : tensor<4x6xf32>
    %z = pd_op.add(%0, %b) : tensor<4x6xf32>
    %1 = pd_op.exp(%z) : tensor<4x6xf32>
    %2 = pd_op.relu(%1) : tensor<4x6xf32>
    %3 = pd_op.sin(%2) : tensor<4x6xf32>
    %4 = pd_op.sin(%3) : tensor<4x6xf32>
    %5 = pd_op.sin(%4) : tensor<4x6xf32>
    func.return %5 : tensor<4x6xf32>
  }
}
"""
PASSES = """
import warnings
from pirkit.dialects import PirkitWarning, describe
from xdsl.passes import ModulePass

class DropExp(ModulePass):
    name = "drop-exp"

    def apply(self, ctx, module):
        for op in [op for op in module.walk() if op.name == "pd_op.exp"]:
            warnings.warn(f"{describe(op)}: it is dropped", PirkitWarning)
            op.results[0].replace_all_uses_with(op.operands[0])
            op.parent.erase_op(op)
"""


@pytest.fixture
def opt(tmp_path, monkeypatch):
    (tmp_path / "passes.py").write_text(PASSES)

    def run(text, *args):
        monkeypatch.setattr("pirkit.passes.registry._registered", {})
        (tmp_path / "a.mlir").write_text(text)
        return command("pirkit-opt", tmp_path / "a.mlir", "--load", tmp_path / "passes.py", *args)

    return run


def test_a_function_prints_as_it_was_written():
    assert print_mlir(parse(LINEAR)) == LINEAR
    assert '{name = "x_1"}' in print_mlir(parse(LINEAR), generic=True)
    assert print_mlir(parse(print_mlir(parse(LINEAR), generic=True))) == LINEAR


@pytest.mark.parametrize(
    "text",
    [
        "func.func @f(%x: i32) -> i32 { return %x : i32 }",
        "func.func @f(%x: tensor<2xf32>) { %y = arith.addf %x, %x : tensor<2xf32>\n return }",
        "func.func @f(%x: tensor<2xf32>) { return }\n"
        "func.func @g(%x: tensor<2xf32>) { func.call @f(%x) : (tensor<2xf32>) -> ()\n return }",
    ],
)
def test_other_functions_keep_their_arguments(text):
    assert all(function.args for function in parse(text).ops)


def test_a_function_is_planned_checked_verified_and_run(opt, tmp_path):
    plan, out, inputs, results = (tmp_path / name for name in ("p.toml", "b.mlir", "in.npz", "out.npz"))
    plan.write_text('[mesh]\ndp = 2\nmp = 2\n[shard]\nx = ["dp", "_"]\nx_1 = ["mp", "_"]\n[passes]\nfuse = {}\n')
    done = opt(LINEAR, "--plan", plan, "--check", "--verify", "-o", out)
    assert done.returncode == 0, done.stderr
    assert "%x: tensor<2x8xf32> {sharded = #dist.sharded<[4, 8], [dp, _]>}" in out.read_text()
    assert print_mlir(parse(out.read_text())) == out.read_text()
    x, w, b = floats(4, 8) / 4, floats(8, 6), floats(6)
    np.savez(inputs, x=x, x_1=w, b=b)
    assert command("pirkit-run", out, "--inputs", inputs, "-o", results).returncode == 0
    assert_close(np.load(results)["y"], np.sin(np.sin(np.sin(np.exp(x @ w + b)))), 1e-4)


WRONG = """func.func @f(%x: tensor<2x3xf32>) {{
  {above}
  %y = pd_op.matmul(%x, %x) : tensor<2x3xf32> {beside}
  {below}
  return
}}
"""


@pytest.mark.parametrize(
    ("where", "comment", "complaint"),
    [
        ("above", "// expected-error @+1 {{cannot multiply 2x3}}", None),
        ("above", "// expected-error@below{{matmul}}\n// expected-error @below {{inner sizes}}\r", None),
        ("below", "// expected-error @-1 {{matmul}}", None),
        ("below", "// expected-error @above {{matmul}}", None),
        ("beside", r"// expected-error-re {{multiply {{\d{1}}}x3 by {{.*}}: the}}", None),
        ("beside", "// expected-error-re {{multiply .x3}}", 'a.mlir:3: expected error "multiply .x3" was not produced'),
        ("beside", "// expected-error {{a.mlir}}", "a.mlir:3: unexpected error: pd_op.matmul: cannot"),
        ("beside", "// expected-warning {{matmul}}", "unexpected error"),
        ("above", "// expected-error {{matmul}}", "a.mlir:2: expected error"),
        ("above", "// expected-error @+1 {matmul}", "a.mlir:2: an expectation has the form"),
        ("beside", "// expected-error-re {{{{(}}}}", "a.mlir:3: this is no regular expression"),
    ],
)
def test_expected_errors(opt, where, comment, complaint):
    done = opt(WRONG.format(**{"above": "", "beside": "", "below": "", where: comment}), "--verify-diagnostics")
    assert (done.returncode, done.stdout) == (int(bool(complaint)), "")
    assert complaint in done.stderr if complaint else done.stderr == ""


def test_each_part_of_a_file_answers_for_itself(opt):
    wrong = WRONG.format(above="", beside="", below="// no expected-error here")
    expected = WRONG.format(above="", beside="// expected-error {{matmul}}", below="")
    options = ("--verify-diagnostics", "--split-input-file")
    assert opt(wrong, *options).stdout.startswith("error: ")
    assert opt("// -----\n".join([expected, LINEAR, expected]), *options).stdout == LINEAR
    assert "a.mlir:10: unexpected error" in opt("// -----\n".join([expected, wrong]), *options).stderr


def test_warnings_and_failed_checks_can_be_expected(opt):
    options = ("--verify-diagnostics", "-p", "drop-exp", "--check")
    failed = LINEAR + "// expected-error @unknown {{drop-exp changes y}}"
    assert "a.mlir:5: unexpected warning: pd_op.exp: it is dropped" in opt(failed, *options).stderr
    warned = failed.replace("    %1 =", "// expected-warning @+1 {{is dropped}}\n%1 =")
    assert opt(warned, *options).returncode == 0


def test_timing_has_each_pass_and_adds_up(opt):
    rows = re.findall(r"(\d+\.\d{4}) +\S+%  (.*)", opt(LINEAR, "-p", "fuse,cse", "--check", "--mlir-timing").stderr)
    seconds = {name: float(figure) for figure, name in rows}
    assert {"reading", "fuse", "  fuse-gemm-epilogue", "checking fuse", "cse", "writing"} <= seconds.keys()
    total = seconds.pop("total")
    assert sum(x for name, x in seconds.items() if name[0] != " ") == pytest.approx(total, abs=1e-3)
    assert 0 < seconds["  fuse-gemm-epilogue"] <= seconds["fuse"] and seconds["rest"] >= 0


@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ("--mlir-print-ir-before-all", ["Before cse", "Before drop-exp", "Before dce"]),
        ("--mlir-print-ir-after=drop_exp --mlir-print-ir-before=dce", ["After drop-exp", "Before dce"]),
        ("--mlir-print-ir-after-all --mlir-print-ir-after-change", ["After drop-exp"]),
        ("--mlir-print-ir-after-failure", []),
        ("--mlir-print-ir-after-failure --check", ["After drop-exp Failed"]),
    ],
)
def test_dumps(opt, options, titles):
    done = opt(LINEAR, "-p", "cse,drop-exp,dce", *options.split())
    assert re.findall(r"// -----// IR Dump (.*) //----- //\nbuiltin.module", done.stderr) == titles


def test_a_dump_names_a_pass_that_runs(opt):
    assert (
        "no pass 'drop-ex' runs; did you mean" in opt(LINEAR, "-p", "drop-exp", "--mlir-print-ir-after=drop-ex").stderr
    )


def changed_lines(text):
    return [line.split(" : ")[0] for line in text.splitlines() if line.startswith(("- ", "+ "))]


def test_a_diff_shows_only_what_changed(opt):
    done = opt(LINEAR, "-p", "cse,drop-exp", "--check", "--print-ir-diff")
    assert "// no change" in done.stderr and "check failed" in done.stderr
    assert changed_lines(done.stderr) == [
        "-    %1 = pd_op.exp(%z)",
        "-    %2 = pd_op.relu(%1)",
        "+    %2 = pd_op.relu(%z)",
    ]


def test_a_new_op_keeps_the_name_of_the_value_that_it_replaces():
    lines = changed_lines(
        command("pirkit-opt", Model("mlp").folder, "-p", "fuse-gemm-epilogue", "--print-ir-diff").stderr
    )
    added = [line for line in lines if line[0] == "+"]
    assert len(added) == 5 and all("fused_gemm_epilogue" in line for line in added)


def nodes_and_edges(text):
    labels = dict(re.findall(r'(n\d+) \[label="(\w+)', text))
    return list(labels.values()), [(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", text)]


LAYERED = r"""func.func @f(%x: tensor<2xf32> {name = "a\22 ]; b\\N &amp;\0A"}, %c: tensor<1xi1>) -> tensor<2xf32> {
  %w = pd_op.parameter(name = "w", shape = [2], dtype = float32) : tensor<2xf32>
  %a = pd_op.add(%x, %w) {struct_name = "/Net/A/"} : tensor<2xf32>
  %b = pd_op.relu(%a) {struct_name = "/Net/A/"} : tensor<2xf32>
  %r = pd_op.if(%c) {
    %s = pd_op.sin(%b) : tensor<2xf32>
    pd_op.yield(%s)
  } else {
    pd_op.yield(%b)
  } {struct_name = "/Net/"} : tensor<2xf32>
  return %r : tensor<2xf32>
}
"""


def test_a_graph_has_the_dataflow_the_layers_and_names_as_text(opt):
    text = opt(LAYERED, "--view-op-graph").stdout
    assert sorted(nodes_and_edges(text)[1]) == sorted(
        [("data", "add"), ("add", "relu"), ("relu", "sin"), ("sin", "yield"), ("relu", "yield")]
        + [("yield", "if"), ("yield", "if"), ("data", "if"), ("if", "fetch")]
    )
    assert re.findall(r'cluster_\d+ \{\s*label="(\w+)"', text) == ["Net", "A", "if", "else"]
    assert r'"data\na\" ]; b\\N &amp;amp;\\n\n' in text and r"add\nw: 2\n" in text


def test_a_graph_closes_or_chooses_layers(opt):
    assert ("data", "A") in nodes_and_edges(opt(LAYERED, "--view-op-graph", "--graph-depth", 2).stdout)[1]
    nodes, _ = nodes_and_edges(opt(LAYERED, "--view-op-graph", "--graph-layer", "/Net/A/").stdout)
    assert sorted(nodes) == ["add", "data", "relu", "sin", "yield"]
    assert "did you mean '/Net/A/'" in opt(LAYERED, "--view-op-graph", "--graph-layer", "/Net/AA/").stderr


def test_a_large_training_step_is_closed_to_fit():
    text = graph.draw(Model("llama_adamw").load())
    nodes, _ = nodes_and_edges(text)
    assert 20 < len(nodes) <= graph.MOST_NODES and "update" in nodes
    assert 'label="forward"' in text and 'label="backward"' in text
