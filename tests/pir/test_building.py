"""Building programs in Python: inputs, state, ops, errors and threads."""

import gc
import inspect
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from op_stubs import stub
from pirkit import pir
from pirkit.dialects import Float, ShapeError, composite, pd
from pirkit.dialects.define.definition import OPS
from pirkit.pir import initializer, ops
from pirkit.runtime import run
from support import ROOT, assert_close, assert_same, floats, in_paddle


@pytest.fixture
def program():
    with pir.program_guard(pir.Program()) as made:
        yield made


def outputs(program, steps=None, **inputs):
    program.verify()
    return run(program.module, inputs, program.weights, steps=steps).outputs


def test_the_signatures_are_current():
    assert (ROOT / "pir/ops.pyi").read_text() == stub(), "run: python scripts/op_stubs.py"
    assert list(inspect.signature(ops.matmul).parameters) == ["x", "y", "transpose_x", "transpose_y"]


def test_a_transformer_block_runs_in_paddle_with_its_weights(program, tmp_path):
    ids = pir.data("ids", [None, 6], "int64")
    x = ops.embedding(ids, pir.parameter("embed", [11, 8], initializer=initializer.Normal(std=0.5)))
    normed, _, _ = ops.layer_norm(x, pir.parameter("gain", [8], initializer=1), begin_norm_axis=2)
    heads = (normed @ pir.parameter("qkv", [8, 24])).reshape([0, 6, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
    q, k, v = heads
    scores = q @ k.mT / 2 + np.triu(np.full((6, 6), -1e9, "float32"), 1)
    x = x + (ops.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2)
    pir.fetch(ops.gelu(x)[:, -1, ::2], "last")
    pir.save(program, tmp_path / "model.json")
    saved, inputs = pir.load(tmp_path), {"ids": np.arange(18).reshape(3, 6) % 11}
    got = outputs(program, **inputs)["last"]
    assert got.shape == (3, 4) and got.std() > 0.1
    assert_close(got, in_paddle(saved.module, inputs, saved.weights)["last"])


def test_ops_that_work_in_place_store_their_state(program):
    x, weight = pir.data("x", [5, 3]), pir.parameter("w", [3], initializer=2)
    mean, variance = pir.state("mean", [3]), pir.state("variance", [3], initializer=1)
    for source in (x, 2 * x):
        pir.fetch(ops.batch_norm(source, mean, variance, weight, weight, momentum=0.5)[0])
    ops.batch_norm(x, mean, variance, weight, weight, is_test=True, use_global_stats=True)
    ops.sgd_(weight, pir.constant(0.25), x.mean(0))
    count = pir.state("count", [], "int64")
    ops.write_back(count + 5, "count")
    ops.write_back(count + 1, "count")
    got, average = outputs(program, x=floats(5, 3)), floats(5, 3).mean(0)
    assert_close(got["state/mean"], 1.25 * average)
    assert_close(got["state/w"], 2 - average / 4)
    assert_same(outputs(program, 3, x=floats(5, 3)), in_paddle(program.module, {"x": floats(5, 3)}, program.weights, 3))
    assert got["state/count"] == 1


def test_initial_values_depend_on_seed_and_name_only():
    def weights(seed, *order):
        with pir.program_guard(pir.Program()) as program:
            program.random_seed = seed
            for name in order:
                pir.parameter(name, [20, 30])
        return program.weights

    first = weights(0, "a", "b")
    assert_same(first, weights(0, "b", "a"), 0)
    assert not np.allclose(first["a"], first["b"]) and not np.allclose(first["a"], weights(1, "a")["a"])


@pytest.mark.parametrize(
    ("make", "std"),
    [
        (initializer.XavierUniform(), (2 / (9 * 96)) ** 0.5),
        (initializer.XavierNormal(), (2 / (9 * 96)) ** 0.5),
        (initializer.KaimingUniform(), (2 / (9 * 32)) ** 0.5),
        (initializer.KaimingNormal(), (2 / (9 * 32)) ** 0.5),
        (initializer.Uniform(0, 3), 0.75**0.5),
        (initializer.Constant(2), 0),
    ],
)
def test_initializers(program, make, std):
    made = pir.core.create_parameter("float64", [64, 32, 3, 3], initializer=make)
    assert pir.core.parameter(made.name) is made and program.weights[made.name].std() == pytest.approx(std, rel=0.03)


def test_each_random_op_draws_its_own_numbers(program):
    first = ops.uniform([50])
    for value in (first, ops.uniform([50]), first.get_defining_op().clone().result(0)):
        pir.fetch(value)
    with pir.program_guard(longer := program.clone()):
        pir.fetch(ops.uniform([50]))
    assert len({x.tobytes() for x in outputs(longer).values()}) == 4


def test_stop_gradient_follows_the_operands(program):
    x, w, frozen = pir.data("x", [2]), pir.parameter("w", [2]), pir.parameter("f", [2], trainable=False)
    values = [x, w, x * frozen, x * w, (x * w).detach() + 1, ops.argmax(w), ops.full_like(w, 1)]
    assert [value.stop_gradient for value in values] == [True, False, True, False, True, True, True]
    x.stop_gradient = False
    assert not values[2].stop_gradient


def test_values_supply_sizes(program):
    x = pir.data("x", [-1, 6])
    rows = ops.shape64(x)[0]
    made = [x.reshape([rows, 2, 3]), x[: rows - 1, 2], ops.arange(0, rows, 1, "int64"), x[:1].expand([rows, -1])]
    made += [ops.full_with_tensor(pir.constant(2.0), [rows, 2], "float32"), x[0].tile([rows, 2]), x[rows - 1]]
    assert [value.shape for value in made] == [[-1, 2, 3], [-1], [-1], [-1, 6], [-1, 2], [-1, 12], [6]]
    for value in made:
        pir.fetch(value)
    x = floats(3, 6)
    want = [x.reshape(3, 2, 3), x[:2, 2], np.arange(3), x[[0, 0, 0]], np.full((3, 2), 2, "f"), np.tile(x[0], (3, 2))]
    assert_same(outputs(program, x=x), {f"out{i}": array for i, array in enumerate([*want, x[2]])})
    assert_same(outputs(program, x=x), in_paddle(program.module, {"x": x}))


def test_a_shape_error_names_the_line_the_op_and_the_shapes(program):
    x, y = pir.data("x", [2, 3]), pir.data("y", [4, 5])
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(ShapeError) as caught:
        x @ y
    assert str(caught.value).startswith(f"{__file__}:{line}: pd_op.matmul(x=tensor<2x3xf32>, y=tensor<4x5xf32>): ")


BAD = {
    "reshape.*shape=\\[4\\]": lambda x: x.reshape([4]),
    "no attribute axs; did you mean 'axis'": lambda x: ops.softmax(x, axs=1),
    "softmax.*axis=5": lambda x: ops.softmax(x, 5),
    "attribute axis twice": lambda x: ops.softmax(x, 1, axis=1),
    "at most 1 arguments": lambda x: ops.relu(x, x),
    "needs operand y": lambda x: ops.add(x),
    "expected a value of the program, got ndarray": lambda x: ops.add(x, floats(2, 3)),
    "must be a list of values": lambda x: ops.concat(x),
    "must be one value": lambda x: ops.relu([x]),
    "pd_op.concat": lambda x: ops.concat([]),
    "must be an integer tensor": lambda x: ops.embedding(x, x),
    "float32 and int64 do not mix": lambda x: x + np.arange(3),
    "pd_op.add.*5xf64": lambda x: x + np.zeros(5),
    "cannot be a tensor": lambda x: x + object(),
    "index 2 is outside axis 0": lambda x: x[2],
    "index 7 is outside axis 1": lambda x: x[:, [0, 7]],
    "3 axes are indexed": lambda x: x[0, 0, 0],
    "not 1.5": lambda x: x[1.5],
    "not a tensor of float32": lambda x: x[x],
    "step is a number other than 0": lambda x: x[::0],
    "mask of shape \\[3\\]": lambda x: x[[True, False, True]],
    "set_value": lambda x: pir.setitem(x, 0, floats(2)),
    "did you mean 'float32'": lambda x: pir.data("y", [1], "flaot32"),
    "size -2": lambda x: pir.data("y", [-2]),
    "needs every size": lambda x: pir.parameter("w", [-1]),
    "is 3, but its initial value is 2": lambda x: pir.parameter("w", [3], initializer=[1, 2]),
    "initial value of 'w' is no float32": lambda x: pir.parameter("w", [3], initializer="ones"),
    "is tensor<1xf32>, but tensor<2x3xf32> is written": lambda x: ops.write_back(x, "s"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_raises_at_its_line_and_adds_nothing(program, message):
    x, _ = pir.data("x", [2, 3]), pir.state("s", [1])
    before = str(program)
    with pytest.raises(ShapeError, match=rf"^\S*test_building.py:\d+: .*{message}"):
        BAD[message](x)
    assert str(program) == before and list(program.weights) == ["s"]


def test_other_misuse(program):
    x = pir.data("x", [-1])
    pir.fetch(x, "x")
    for misuse in (lambda: pir.parameter("x", [1]), lambda: pir.fetch(x, "x"), lambda: ops.write_back(x, "x")):
        with pytest.raises(pir.EditError, match="'x' is"):
            misuse()
    for misuse in (lambda: bool(x), lambda: list(x), lambda: x.__setitem__(0, 1), lambda: x + None):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(AttributeError, match="did you mean 'matmul'"):
        ops.matmull(x)
    with pytest.raises(ZeroDivisionError), pir.builder():
        pir.wrap(pd.exp(x)).sin() + 1 / 0
    assert program.num_ops() == 2 and not program.weights


def test_threads_do_not_disturb_each_other():
    def build(role):
        pir.set_op_role(role)
        x = pir.data("x", [role + 1, 3])
        for _ in range(150):
            x = ops.dropout(x * role + pir.parameter(None, [3]))[0]
        return str(pir.default_main_program())

    def alone(role):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(build, role).result()

    interval, pools = sys.getswitchinterval(), [ThreadPoolExecutor(1) for _ in range(3)]
    sys.setswitchinterval(1e-5)
    try:
        together = [job.result() for job in [pool.submit(build, role) for role, pool in enumerate(pools)]]
    finally:
        sys.setswitchinterval(interval)
    assert together == list(map(alone, range(3))) and pir.get_op_role() == -1 and gc.isenabled()


def test_threads_infer_shapes_at_the_same_time():
    """A lock around inference would be taken in either order by ops with bodies, and deadlock."""
    meeting = threading.Barrier(2, timeout=10)

    @composite(name="pd_op.meet_and_double")
    def _(x: Float):
        meeting.wait()
        return x + x

    try:
        with ThreadPoolExecutor(2) as pool:
            shapes = pool.map(lambda size: ops.meet_and_double(pir.data("x", [size])).shape, [1, 2])
            assert list(shapes) == [[1], [2]]
    finally:
        del OPS["pd_op.meet_and_double"]


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL):
        exec(code, names)
    assert_close(names["y"].sum(1), np.ones(3, "float32"))
    assert "pd_op.gelu" in str(names["program"]) and "pd_op.relu" not in str(names["program"])
