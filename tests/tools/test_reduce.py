"""`pirkit-reduce`."""

import shlex
from unittest import mock

import numpy as np
import pytest
import support
from pirkit.dialects import pd
from pirkit.formats import load, save
from pirkit.tools.reducing.search import fewest
from support import build, floats

PASSES = """
from xdsl.passes import ModulePass

def drop(op):
    op.results[0].replace_all_uses_with(op.operands[0])
    op.parent.erase_op(op)

def named(module, name):
    return [op for op in module.walk() if op.name == name]

class DropReluOfSin(ModulePass):
    name = "drop-relu-of-sin"

    def apply(self, ctx, module):
        for op in named(module, "pd_op.relu"):
            if getattr(op.operands[0].owner, "name", "") == "pd_op.sin":
                drop(op)

class DropClip(ModulePass):
    name = "drop-clip"

    def apply(self, ctx, module):
        for op in named(module, "pd_op.clip"):
            drop(op)

class DropAllReduce(ModulePass):
    name = "drop-all-reduce"

    def apply(self, ctx, module):
        for op in named(module, "dist.all_reduce"):
            drop(op)

class TwoFaults(ModulePass):
    name = "two-faults"

    def apply(self, ctx, module):
        if named(module, "pd_op.clip") and named(module, "pd_op.matmul"):
            return 1 / 0
        return named(module, "pd_op.absent")[0]
"""
LOOP = """func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %go = pd_op.full(shape = [1], value = 1.0, dtype = bool) : tensor<1xi1>
  %r = pd_op.while(%go, %x) {
  ^bb0(%v: tensor<3xf32>):
    %a = pd_op.scale(%v, scale = 4.0) : tensor<3xf32>
    %b = pd_op.sin(%a) : tensor<3xf32>
    %c = pd_op.relu(%b) : tensor<3xf32>
    %stop = pd_op.full(shape = [1], value = 0.0, dtype = bool) : tensor<1xi1>
    pd_op.yield(%stop, %c)
  } : tensor<3xf32>
  return %r : tensor<3xf32>
}
"""


def net(x, w):
    y = pd.relu(pd.tanh(pd.relu(pd.sin(pd.tanh(x @ w) * 3.0))) + 0.1)
    return pd.softmax(pd.clip(pd.exp(y) * 1000.0, min=-500.0, max=1200.0) * 0.001)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "passes.py").write_text(PASSES)
    save(build(net, x=floats(4, 8), w=floats(8, 6)), "a.mlir")
    return tmp_path


def command(*args):
    with mock.patch("pirkit.passes.registry._registered", {}):
        return support.command(*args)


def reduced(*args, source="a.mlir", out="b.mlir"):
    """The ops that are left, and the command that shows the failure again."""
    done = command("pirkit-reduce", source, "--load", "passes.py", *args, "-o", out)
    assert done.returncode == 0, done.stderr
    names = [op.name.partition(".")[2] for op in load(out).walk() if op.results]
    return [name for name in names if name != "data"], shlex.split(done.stderr.rpartition("again: ")[2])


def test_fewest_leaves_nothing_that_could_go():
    for needed in ({0}, {99}, {3, 50, 51, 98}):
        assert set(fewest(range(100), needed.issubset)) == needed


@pytest.mark.parametrize("how", ["--check", "--verify"])
def test_a_wrong_pass_is_left_alone_with_its_ops(how, folder):
    ops, again = reduced("-p", "cse,drop-relu-of-sin,dce", how)
    assert ops == ["sin", "relu"] and again[3] == "drop-relu-of-sin"
    assert "func.func @main(%cut0: tensor<4x6xf32>) -> tensor<4x6xf32>" in (folder / "b.mlir").read_text()
    assert not (folder / "b.inputs.npz").exists()
    assert command(*again).returncode == 1


def test_a_failure_that_needs_its_data_gets_it():
    ops, again = reduced("-p", "drop-clip", "--check")
    assert ops == ["clip"] and np.load("b.inputs.npz")["cut0"].max() > 1200
    assert "check failed" in command(*again).stderr
    assert command(*again[: again.index("--inputs")]).returncode == 0


def test_a_crash_stays_the_same_crash():
    ops, again = reduced("-p", "two-faults")
    assert ops == ["matmul", "clip"] and "ZeroDivisionError" in command(*again).stderr


def test_a_loop_gives_way_to_its_body(folder):
    (folder / "loop.mlir").write_text(LOOP)
    assert reduced("-p", "drop-relu-of-sin", "--check", source="loop.mlir")[0] == ["sin", "relu"]


def test_ops_that_pass_something_other_than_tensors_go_too(folder):
    layout = '<{op_name = "pd_op.unknown", operand_layout = "t", result_layout = "t"}>'
    (folder / "odd.mlir").write_text(f"""func.func @main(%x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {{
      %a = "pd_op.opaque"(%x) {layout} : (tensor<3xf32>) -> i32
      %b = pd_op.clip(%x, min = 0.0, max = 1.0) : tensor<3xf32>
      %c = "pd_op.opaque"(%a) {layout} : (i32) -> tensor<3xf32>
      return %b, %c : tensor<3xf32>, tensor<3xf32>
    }}""")
    assert reduced("--test", "sh -c '! grep -q clip \"$0\"'", source="odd.mlir")[0] == ["clip"]


def test_a_plans_placements_stay_in_the_program(folder):
    (folder / "p.toml").write_text('[mesh]\nmp = 2\n[shard]\nw = ["mp", "_"]\nx = ["_", "mp"]\n')
    ops, again = reduced("--plan", "p.toml", "-p", "spmd-propagate,spmd-lower,drop-all-reduce", "--check")
    assert [op for op in ops if op != "shard_tensor"] == ["matmul"]
    assert "check failed" in command(*again).stderr


@pytest.mark.parametrize("out", ["b.mlir", "b.json"])
def test_a_command_decides(out):
    assert reduced("--test", "sh -c '! grep -q clip \"$0\"'", out=out)[0] == ["clip"]


def test_match_tells_a_commands_failures_apart():
    script = "sh -c 'grep -o pd_op.exp \"$0\"; exit 1'"
    assert "an empty program fails in the same way" in command("pirkit-reduce", "a.mlir", "--test", script).stderr
    assert reduced("--test", script, "--match", r"\.exp")[0] == ["exp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "say what fails"),
        ("-p cse", "nothing to reduce; add --check"),
        ("--test ./absent", "cannot run ./absent"),
        ("--test false --match other", "--match is not found"),
        ("--test false --match (", "no regular expression"),
        ("--test false -o a.mlir", "would overwrite this input"),
    ],
)
def test_refusals(options, message):
    done = command("pirkit-reduce", "a.mlir", *options.split())
    assert done.returncode == 1 and message in done.stderr
