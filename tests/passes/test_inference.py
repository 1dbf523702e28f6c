"""The inference passes: what they leave, and that the original weights still give the original results."""

import json

import numpy as np
import pytest
from pirkit.dialects import DefinedOp, pd
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load, load_weights, save
from pirkit.passes.inference.everything import FUSIONS, SIMPLIFICATIONS
from pirkit.passes.inference.fusions import ShortenCpuBiasesPass
from pirkit.runtime import prove, run
from support import Model, apply, assert_same, build, command, count, floats, in_paddle

STEPS = (*SIMPLIFICATIONS, *FUSIONS, ShortenCpuBiasesPass)
PATTERNS = {pattern.name: pattern for step in STEPS for pattern in getattr(step, "patterns", ())}
IMAGE, TOKENS = floats(3, 4, 4, 4), floats(3, 5, 8)


@pytest.mark.sweep
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_is_proved(name):
    assert prove(PATTERNS[name], instances=30).instances >= 15


class Net:
    """Gives a model its weights, and remembers them."""

    def __init__(self, dtype="float32"):
        self.weights, self.dtype = {}, dtype

    def __call__(self, *shape, dtype=None, positive=False):
        name = f"w{len(self.weights)}"
        value = floats(*shape, seed=len(self.weights), dtype=dtype or self.dtype)
        self.weights[name] = np.abs(value) + value.dtype.type(0.1) if positive else value
        return pd.parameter(name=name, shape=shape, dtype=value.dtype)

    def norm(self, x, channels=4, **options):
        vectors = [self(channels, dtype="float32", positive=index == 1) for index in range(4)]
        return pd.batch_norm(x, *vectors, **{"is_test": True, "epsilon": 0.1, **options})[0]

    def conv(self, x, size=3, **options):
        return pd.conv2d(x, self(4, 4 // options.get("groups", 1), size, size), paddings=[size // 2] * 2, **options)

    def linear(self, x, width=8):
        return x @ self(x.shape[-1], width) + self(width)


def working(program):
    ops = (op for op in program.walk() if isinstance(op, DefinedOp) and op.operands and op.results)
    return " ".join(op.DEFINITION.short_name for op in ops)


def deployed(model, x, pipeline="inference", tolerance=2e-5):
    net = Net(x.dtype.name)
    program = build(lambda x: model(net, x), dynamic=["x"], x=x)
    result = apply(program, pipeline)
    for batch in (x, x[:1]):
        expected = run(program, {"x": batch}, net.weights).outputs
        assert_same(run(result, {"x": batch}, net.weights).outputs, expected, tolerance)
    return result


def one_filter_two_norms(net, x):
    w = net(4, 4, 1, 1)
    return net.norm(pd.conv2d(x, w)), net.norm(pd.conv2d(pd.relu(x), w)), pd.conv2d(pd.tanh(x), w)


def read_twice(net, x):
    y = net.conv(x)
    return net.norm(y) * y


def tied_table(net, x):
    table = net(6, 8)
    return pd.matmul(x, table, transpose_y=True) * 0.5, pd.matmul(pd.relu(x), pd.transpose(table, perm=[1, 0]))


def joined_transposes(net, x):
    return pd.concat([pd.transpose(level, perm=[0, 2, 1]) for level in (x, pd.tanh(x))], axis=2)


def size_of(x, axis):
    return pd.slice(pd.shape64(x), axes=[0], starts=[axis], ends=[axis + 1], decrease_axis=[0])


FOLDS = {
    "norm": (IMAGE, lambda n, x: n.norm(n.conv(x)), "conv2d add"),
    "bias and two norms": (IMAGE, lambda n, x: n.norm(n.norm(n.conv(x) + n(1, 4, 1, 1))), "conv2d add"),
    "channels last": (IMAGE, lambda n, x: n.norm(n.conv(x, data_format="NHWC"), data_format="NHWC"), "conv2d add"),
    "another axis": (IMAGE, lambda n, x: n.norm(n.conv(x), data_format="NHWC"), "conv2d batch_norm"),
    "norm before padding": (IMAGE, lambda n, x: n.conv(n.norm(x)), "batch_norm conv2d"),
    "statistics of the batch": (IMAGE, lambda n, x: n.norm(n.conv(x), is_test=False), "conv2d batch_norm"),
    "read twice": (IMAGE, read_twice, "conv2d batch_norm multiply"),
    "shared filter": (IMAGE, one_filter_two_norms, "conv2d add relu conv2d add tanh conv2d"),
    "transposed in groups": (
        IMAGE,
        lambda n, x: n.norm(pd.conv2d_transpose(x, n(4, 3, 2, 2), groups=2), 6),
        "conv2d_transpose add",
    ),
    "affine": (IMAGE, lambda n, x: (n.norm(n.conv(x * 0.5)) * n(1) + n(4, 1, 1)) * 2.0, "conv2d add"),
    "a factor for each column": (IMAGE, lambda n, x: n.conv(x) * n(4), "conv2d multiply"),
    "branches": (
        IMAGE,
        lambda n, x: n.norm(x) + n.norm(n.conv(x, 1, groups=2)) + n.norm(n.conv(x, groups=2)),
        "conv2d add",
    ),
    "branches of other groups": (IMAGE, lambda n, x: n.conv(x, groups=2) + n.conv(x), "conv2d conv2d add"),
    "norm of a product": (TOKENS[:, 0], lambda n, x: pd.relu(n.norm(n.linear(x), 8)), "fc"),
    "dropout that scales": (TOKENS, lambda n, x: pd.dropout(n.linear(x), p=0.25, is_test=True)[0], "fc"),
    "dropout in training": (TOKENS, lambda n, x: pd.dropout(x, p=0.25)[0], "dropout"),
    "tied table": (TOKENS, tied_table, "matmul scale relu matmul"),
    "reshapes": (TOKENS, lambda n, x: pd.relu(pd.reshape(pd.flatten(x, stop_axis=2), shape=[0, 5, 8])), "relu"),
    "a negated summand": (TOKENS, lambda n, x: -pd.tanh(x) + x, "tanh subtract"),
    "joined transposes": (TOKENS, joined_transposes, "tanh concat transpose"),
    "a static size": (TOKENS, lambda n, x: x * pd.cast(size_of(x, 2), dtype="float32"), "multiply"),
    "a large table": (TOKENS, lambda n, x: pd.sum(x) + pd.expand(n(1), shape=[1 << 21]), "sum expand add"),
}


@pytest.mark.parametrize("name", FOLDS)
def test_what_is_left(name):
    x, model, left = FOLDS[name]
    assert working(deployed(model, x)) == left


@pytest.mark.parametrize(("options", "rank"), [("", 3), ("{onednn=true}", 4), ("{target=gpu}", 4)])
def test_a_bias_has_the_shape_that_the_target_adds_fastest(options, rank):
    result = deployed(lambda n, x: n.norm(n.conv(x)), IMAGE, f"inference{options}")
    (add,) = (op for op in result.walk() if op.name == "pd_op.add")
    assert add.operands[1].type.get_shape() == (1, 4, 1, 1)[-rank:]


def test_a_half_precision_filter_is_folded_in_float32():
    result = deployed(lambda n, x: n.norm(n.conv(x)), IMAGE.astype("float16"), tolerance=3e-3)
    assert working(result) == "conv2d add"


def test_nothing_folds_into_a_weight_that_the_program_writes():
    def model(net, x):
        w = net(4, 4, 1, 1)
        pd.write_back(w * 0.5, name="w0")
        return net.norm(pd.conv2d(x, w))

    assert working(deployed(model, IMAGE)) == "scale conv2d batch_norm"


def attention(net, x):
    q, k, v = (pd.transpose(pd.reshape(net.linear(x), shape=[0, 5, 2, 4]), perm=[0, 2, 1, 3]) for _ in "qkv")
    weights = pd.softmax((q * 0.5) @ pd.transpose(k, perm=[0, 1, 3, 2]))
    merged = pd.reshape(pd.transpose(weights @ v, perm=[0, 2, 1, 3]), shape=[0, 5, 8])
    return pd.layer_norm(x + net.linear(merged), net(8), net(8), begin_norm_axis=2)[0]


def residual_unit(net, x):
    return net.norm(net.conv(pd.relu(x + net.norm(net.conv(x)))))


@pytest.mark.parametrize(
    ("x", "model", "left"),
    [
        (TOKENS, attention, "multihead_matmul fc skip_layernorm"),
        (IMAGE, residual_unit, "fused_conv2d_add_act fused_conv2d_add_act"),
    ],
)
def test_only_a_gpu_gets_its_fusions(x, model, left):
    assert working(deployed(model, x, "inference{target=gpu gpu_ops=true}")) == left
    assert set(working(deployed(model, x, "inference{target=gpu}")).split()) & set(left.split()) <= {"fc"}
    assert set(working(deployed(model, x, "inference{gpu_ops=true}")).split()) & set(left.split()) <= {"fc"}


def test_a_dtype_that_the_kernel_lacks_is_not_fused():
    assert working(deployed(lambda n, x: n.linear(x), TOKENS.astype("float16"), tolerance=3e-3)) == "matmul add"


@pytest.mark.parametrize("name", ["resnet", pytest.param("bert", marks=pytest.mark.sweep)])
def test_paddle_runs_the_result_with_its_new_weights(name, tmp_path):
    model, out = Model(name), tmp_path / "model.json"
    done = command("pirkit-opt", model.folder / "model.json", "-p", "inference", "-o", out)
    assert done.returncode == 0, done.stderr
    program = load(out)
    assert count(program, "batch_norm") == count(program, "dropout") == 0 < count(program, "fc")
    outputs = in_paddle(program, model.inputs(), load_weights(out.with_suffix(".pdiparams"), program))
    model.compare(outputs, tolerance=1e-4)


def test_paddle_runs_the_result_on_an_empty_batch():
    net = Net()
    program = build(lambda x: net.linear(pd.flatten(pd.reshape(x, shape=[0, 5, 2, 4]), stop_axis=3)), ["x"], x=TOKENS)
    written = apply(program, "inference")
    assert working(written) == "reshape fc"
    assert in_paddle(written, {"x": TOKENS[:0]}, net.weights)["out0"].shape == (0, 8)


def test_a_scales_bias_is_written_as_paddles_onednn_passes_read_it(tmp_path):
    save(build(lambda x: x + 0.1, x=TOKENS), tmp_path / "model.json")
    ops = json.loads((tmp_path / "model.json").read_text())["program"]["regions"][0]["blocks"][0]["ops"]
    assert [entry["AT"]["#"] for op in ops for entry in op["A"] if entry["N"] == "bias"] == ["0.a_f32"]


def test_without_weights_the_written_program_takes_the_original_ones(tmp_path):
    model = Model("resnet")
    save(apply(model.load(), "inference"), tmp_path / "model.json")
    written = load(tmp_path / "model.json")
    assert not any("@" in name for name in interface(main_function(written)).state)
    model.verify(written, tolerance=1e-4)


def test_the_result_splits_over_the_batch():
    model = Model("resnet")
    shard = {name: ["dp", "_", "_", "_"] for name in model.inputs()}
    plan = {"mesh": {"dp": 2}, "shard": shard, "passes": {"inference": {}}}
    result = apply(model.load(), plan=plan)
    assert count(result, "batch_norm") == 0
    assert [rank["collectives"] for rank in model.verify(result, tolerance=1e-4)] == [[], []]


def test_the_command_hands_its_target_on_and_explains_a_part(tmp_path):
    source, out = Model("resnet").folder / "model.json", tmp_path / "out.mlir"
    done = command(
        "pirkit-opt",
        source,
        "-p",
        "inference{gpu_ops=true}",
        "--target",
        "gpu",
        "--explain",
        "conv2d_bn_fuse_pass",
        "-o",
        out,
    )
    assert f"conv2d_bn_fuse_pass: {count(load(source), 'batch_norm')} rewrites" in done.stderr
    assert count(load(out), "fused_conv2d_add_act") == count(load(source), "conv2d")
