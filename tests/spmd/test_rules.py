"""`get_rule`. That its answers are sound is checked for every op in `tests/dialects/test_soundness.py`."""

import re
import subprocess
import sys

import numpy as np
import pytest
from pirkit.dialects import Dims, Float, PirkitError, op, pd, same
from pirkit.dialects.define.definition import OPS
from pirkit.runtime import run
from pirkit.spmd import TensorSpec, alias_rule, get_rule, partitioner
from pirkit.spmd.rules.names import ALIASES
from support import ROOT, apply, assert_close, build, floats


def spec(text, mesh=(2, 2)):
    """`8x6:0_+1` has dimension 0 on axis 0, and is a partial sum over axis 1."""
    if not isinstance(text, str):
        return text and [spec(item, mesh) for item in text]
    shape, dims, partial = re.fullmatch(r"(.*):([_\d]*)\+?(.*)", text).groups()
    mapping = [-1 if axis == "_" else int(axis) for axis in dims]
    return TensorSpec(tuple(map(int, shape.split("x"))), mesh, mapping, tuple(map(int, partial)))


def shown(specs):
    def one(tensor):
        dims = "".join("_" if axis == -1 else str(axis) for axis in tensor.dims_mapping) or "."
        return dims + (f"+{tensor.reduction}{''.join(map(str, tensor.partial))}" if tensor.partial else "")

    return " ".join(f"({shown(t)})" if isinstance(t, list) else one(t) if t else "-" for t in specs)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "want"),
    [
        ("matmul_v2", ["8x4:10", "6x4:__"], {"trans_y": True}, "10 _0 -> 1_+sum0"),
        ("elementwise_add", ["8x4:0_+1", "4:_+1"], {}, "0_+sum1 _+sum1 -> 0_+sum1"),
        ("elementwise_unary", ["8x4:0_+1"], {}, "0_ -> 0_"),
        ("scale", ["8x4:0_+1"], {}, "0_ -> 0_"),
        ("scale", ["8x4:0_+1"], {"bias": 0}, "0_+sum1 -> 0_+sum1"),
        ("where", ["8x1:0_", "1x4:_1", "8x4:__"], {}, "0_ _1 01 -> 01"),
        ("reduce_max", ["8x4:01"], {"axis": [1], "keep_dim": True}, "01 -> 0_+max1"),
        ("reduce_base", ["8x4:01"], {"axis": [0], "reduce_type": 3}, "01 -> 1+prod0"),
        ("mean_all", ["8x4:0_+1"], {}, "0_ -> .+sum0"),
        ("squared_l2_norm", ["8x4:0_+1"], {"axis": [], "keep_dim": False}, "0_ -> .+sum0"),
        ("p_norm", ["8x4:01"], {"porder": 1, "axis": 1, "keepdims": False}, "01 -> 0+sum1"),
        ("reshape2", ["4x6:01"], {"shape": [24]}, "0_ -> 0"),
        ("unsqueeze2", ["4x6:01"], {"axis": [2, 0]}, "01 -> _01_"),
        ("squeeze", ["2x1x4:0_1"], {"axis": []}, "__1 -> _1"),
        ("concat", [["4x6:_1", "2x6:__"]], {"axis": 0}, "(_1 _1) -> _1"),
        ("unbind", ["2x6:01"], {"axis": 0}, "_1 -> 1 1"),
        ("tril_triu", ["4x6x6:0_1"], {"lower": True}, "0__ -> 0__"),
        ("lookup_table_v2", ["8:0", "20x4:1_"], {}, "0 1_ -> 0_+sum1"),
        ("c_embedding", ["20x4:1_", "8:0"], {}, "1_ 0 -> 0_+sum1"),
        ("scatter", ["8x4:_1", "6:0", "6x4:01"], {}, "_1 _ _1 -> _1"),
        ("swiglu", ["8x4:01", None], {}, "0_ - -> 0_"),
        ("conv2d", ["8x4x6x6:0__1", "2x4x3x3:____"], {}, "0___ ____ -> 0___"),
        ("depthwise_conv2d", ["8x4x6x6:01__", "4x1x3x3:____"], {"groups": 4}, "0___ ____ -> 0___"),
        (pd.depthwise_conv2d, ["8x4x6x6:01__", "4x1x3x3:____"], {"groups": 4}, "01__ 1___ -> 01__"),
        ("instance_norm", ["8x4x6x6:01__", "4:_", "4:_"], {}, "01__ 1 1 -> 01__ 01 01"),
        ("flash_attention", ["2x6x4x8:0_1_"] * 3, {"causal": True}, "0_1_ 0_1_ 0_1_ -> 0_1_ 01__ 01_ _"),
        ("moe_gate_dispatch", ["8x4:01", "8x2:0_"], {"k": 2, "capacity": 4}, "_1 __ -> _1 __ __ _ __"),
        ("default_", [["8x4:01", "8:_"], ["8x2:__"]], {}, "(0_ 0) -> 0_"),
        ("replicated", [["8x4:01"], ["8x2:0_"]], {}, "(__) -> __"),
    ],
)
def test_forward(name, inputs, attributes, want):
    answer = get_rule(name).infer_forward(spec(inputs), **attributes)
    assert (f"{shown(answer.inputs)} -> {shown(answer.outputs)}", answer.communicates) == (want, False)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "attributes", "want"),
    [
        ("matmul", ["8x4:_0", "4x6:0_"], ["8x6:01"], {}, "0_ _1 -> 01"),
        ("transpose2", ["8x4:__"], ["4x8:0_"], {"perm": [1, 0]}, "_0 -> 0_"),
        ("split_with_num", ["8x4:__"], ["4x4:01", "4x4:__"], {"num": 2, "axis": 0}, "_1 -> _1 _1"),
        ("default_data_parallel", [["8x4:_0"]], ["8:1"], {}, "(1_) -> 1"),
    ],
)
def test_reverse_reads_the_outputs_alone(name, inputs, outputs, attributes, want):
    answer = get_rule(name).infer_reverse(spec(inputs), spec(outputs), **attributes)
    assert f"{shown(answer.inputs)} -> {shown(answer.outputs)}" == want


@pytest.mark.parametrize("name", ["softmax", "argmax", "logsumexp", "p_norm", "frobenius_norm"])
def test_a_split_axis_stays_split_and_communicates(name):
    attributes = {"axis": [1] if name in ("logsumexp", "frobenius_norm") else 1}
    along, across = (get_rule(name).infer_forward([spec(x)], **attributes) for x in ("8x4:01", "8x4:0_"))
    assert (shown(along.inputs), along.communicates, across.communicates) == ("01", True, False)


def test_two_axes_on_one_dimension():
    (out,) = get_rule("exp").infer_forward([TensorSpec([7, -1], [2, 3], [[1, 0], -1])]).outputs
    assert out == TensorSpec((7, -1), (2, 3), ((1, 0), -1), dtype="float32")


def test_the_manual_names_real_aliases():
    section = (ROOT / "docs/sharding-rules.md").read_text().split("## Names")[1].split("\n## ")[0]
    renamed = {name for name in ALIASES if f"pd_op.{name}" not in OPS and not name.startswith("test_")}
    assert renamed <= set(re.findall(r"`(\w+)`", section))


def test_the_manuals_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sharding-rules.md").read_text(), re.DOTALL)
    done = subprocess.run([sys.executable, "-c", "\n".join(blocks)], capture_output=True, text=True)
    assert len(blocks) == 3 and done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def row_dot():
    @op(name="test_rules.row_dot")
    def row_dot(x: Float, y: Float, *, gain: float = 1.0):
        return (x * y).sum(-1) * gain

    row_dot.dims(lambda x, y: Dims(x.like([same(x.dims[0], y.dims[0])]), reduced=[same(x.dims[1], y.dims[1])]))
    yield row_dot
    del OPS[row_dot.name]


def test_a_relation_is_a_rule(row_dot):
    alias_rule("test_old_dot", row_dot, factor="gain")
    for name, attributes in (row_dot.name, {"gain": 2}), ("test_old_dot", {"factor": 2}):
        answer = get_rule(name).infer_forward(spec(["8x4:0_", "8x4:_1"]), **attributes)
        assert (shown(answer.inputs), shown(answer.outputs)) == ("01 01", "0+sum1")
    with pytest.raises(PirkitError, match="already stands for test_rules.row_dot"):
        alias_rule("test_old_dot", pd.add)
    del ALIASES["test_old_dot"]


def test_a_partitioner_opens_aware_dimensions():
    @op(name="pd_op.test_share")
    def share(x: Float, *, among: int = 0):
        return x / np.float32(among or len(x))

    try:
        with pytest.raises(PirkitError, match="no dimension relation"):
            get_rule("test_share").infer_forward([spec("6:0")])
        share.dims(lambda x: Dims(x.like(), aware=x.dims))
        partitioner(share)(lambda split: split.same_op(among=split["x"].whole.shape[0]))
        assert shown(get_rule("test_share").infer_forward([spec("8:0")]).outputs) == "0"
        x = floats(5)
        result = run(apply(build(share, x=x), plan={"mesh": {"a": 2}, "shard": {"x": ["a"]}}), {"x": x})
        assert_close(result.outputs["out0"], x / 5)
        assert not result.ranks[0]["collectives"]
    finally:
        del OPS[share.name]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (lambda: get_rule("matmull"), "no sharding rule 'matmull'.*matmul"),
        (lambda: spec("8x4:00"), "uses axis '0' twice"),
        (lambda: spec("8x4:2_"), "has no axis '2'"),
        (lambda: spec("8x4:0"), "1 entries, but the tensor has 2"),
        (lambda: TensorSpec((8,), (2,), (None,)), r"TensorSpec\(shape="),
        (lambda: get_rule("add").infer_forward([spec("8:0"), spec("8:0", (4,))]), "different meshes"),
        (lambda: get_rule("add").infer_forward([spec("8:0")]), "rule add: .* needs operand y"),
        (lambda: get_rule("add").infer_forward([spec("8:0"), 3]), "expected a TensorSpec"),
        (lambda: get_rule("exp").infer_forward(spec("8:0")), "must be a list"),
        (lambda: get_rule("matmul").infer_forward(spec(["8x4:__", "5x2:__"])), "inner sizes are 4 and 5"),
        (lambda: get_rule("softmax").infer_forward([spec("8:0")], axes=0), "no attribute axes.*axis"),
        (lambda: get_rule("concat").infer_forward([spec("8:0")]), "must be a list of tensors"),
        (lambda: get_rule("exp").infer_reverse([spec("8:0")], [spec("4:0")]), r"has shape \(8,\), not \(4,\)"),
        (lambda: get_rule("reduce_base").infer_forward([spec("8:0")], reduce_type=9), "no reduce_type 9"),
        (lambda: get_rule("default_").infer_forward([spec("8:0")]), "a list of inputs, and one of outputs"),
    ],
)
def test_bad_questions(question, message):
    with pytest.raises(PirkitError, match=message):
        question()
