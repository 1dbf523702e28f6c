"""Numbers, operators, weights, lists and random ops in patterns."""

import runpy

import pytest
from pirkit.dialects import pd
from pirkit.drr import ANY, apply_patterns, attribute, pattern, tensor
from pirkit.formats import load_weights
from pirkit.runtime import prove, run
from support import ROOT, Model, assert_same, build, command, count, floats

X = floats(4, 6)


def applied(rule, model, weights={}):  # noqa: B006
    """The rewritten program, which gives the same results, and how often the pattern fired."""
    program = build(model, x=X)
    expected = run(program, {"x": X}, weights).outputs
    times = apply_patterns(program, [rule]).applied.total()
    assert_same(run(program, {"x": X}, weights).outputs, expected)
    return program, times


def number(value):
    return pd.full(shape=[], value=value, dtype="float32")


@pytest.mark.parametrize(
    ("spelling", "models", "other"),
    [
        (lambda x: x * 0.1, [lambda x: x * 0.10000000149011612, lambda x: number(0.1) * x], lambda x: x * 0.2),
        (lambda x: x + 2, [lambda x: x + 2.0, lambda x: x + number(2)], lambda x: pd.scale(x, scale=2, bias=2)),
        (lambda x: x - 2, [lambda x: x + -2.0, lambda x: x - 2], lambda x: 2 - x),
        (
            lambda x: 2 - x,
            [lambda x: 2 - x, lambda x: pd.scale(x, scale=-1, bias=2)],
            lambda x: pd.scale(x, scale=-1, bias=2, bias_after_scale=False),
        ),
        (lambda x: x / 4, [lambda x: x * 0.25, lambda x: x / 4], lambda x: 4 / x),
        (lambda x: -x, [lambda x: -x], lambda x: x * 1.0),
        (lambda x: x**2, [lambda x: x**2], lambda x: x**3),
    ],
)
def test_an_operator_with_a_number_is_found_in_each_spelling_and_can_be_built(spelling, models, other):
    rule = pattern(lambda src, dst, x: {src.assign(spelling(x)): spelling(x)})
    for model in models:
        assert applied(rule, lambda x, model=model: pd.assign(model(x)))[1] == 1
    assert applied(rule, lambda x: pd.assign(other(x)))[1] == 0


def test_operators_work_on_attributes_sizes_and_new_values():
    @pattern
    def mean_of_scaled(src, dst, x=tensor("b n"), k=attribute(2.0)):
        src.require("a static size", lambda n: n > 0, src.size("n"))
        return {src.mean(x * k, axis=[1]): dst.sum(x, axis=[1]) * (k / src.size("n"))}

    program, _ = applied(mean_of_scaled, lambda x: pd.mean(x * 3.0, axis=[1]))
    assert (count(program, "mean"), count(program, "sum"), count(program, "scale")) == (0, 1, 1)


@pattern
def scale_into_weight(src, dst, x=tensor("m k"), w=tensor("k n", weight=True), k=attribute(0.5)):
    return {(x @ w) * k: x @ (w * k)}


def test_what_reads_only_weights_folds():
    def model(x):
        return (x @ pd.relu(pd.parameter(name="w", shape=[6, 3], dtype="float32"))) * 0.5

    program, times = applied(scale_into_weight, model, {"w": floats(6, 3)})
    assert (times, count(program, "scale"), count(program, "relu"), count(program, "parameter")) == (1, 0, 0, 0)


def test_an_input_is_no_weight():
    program = build(lambda x, w: (x @ w) * 0.5, x=X, w=floats(6, 3))
    outcome = apply_patterns(program, [scale_into_weight], explain=True)
    assert not outcome.applied and "w is no weight" in outcome.near_misses[0].cause


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_list_has_any_length(length):
    @pattern
    def sum_of_stack(src, dst, xs=tensor("m n", many=True)):
        return {src.sum(src.stack(xs), axis=[0]): dst.add_n(xs)}

    program, times = applied(
        sum_of_stack, lambda x: pd.sum(pd.stack([x * (at + 2.0) for at in range(length)]), axis=[0])
    )
    assert (times, count(program, "add_n")) == (1, 1)
    assert prove(sum_of_stack, instances=2).instances == 2


def test_a_list_result_is_replaced_whole():
    @pattern
    def relu_last(src, dst, x, num=attribute(2)):
        parts = dst.split_with_num(x, num=num, axis=1)
        return {src.split_with_num(src.relu(x), num=num, axis=1): dst.compute(lambda xs: [*map(pd.relu, xs)], parts)}

    program, _ = applied(relu_last, lambda x: pd.split_with_num(pd.relu(x), num=3, axis=1))
    assert count(program, "relu") == 3


def test_a_new_random_op_keeps_the_numbers_of_the_one_that_it_replaces():
    @pattern
    def relu_first(src, dst, x, p=attribute(0.5)):
        return {src.relu(src.dropout(x, p=p, mode=ANY)[0]): dst.dropout(dst.relu(x), p=p)[0]}

    assert applied(relu_first, lambda x: [pd.relu(pd.dropout(x, key=key)[0]) for key in (3, 4)])[1] == 2


def test_the_fold_in_the_manual_is_right_and_removes_the_norms():
    path = ROOT / "examples/fold_batch_norm.py"
    assert path.read_text() in (ROOT / "docs/adding-a-pattern.md").read_text()
    rule = runpy.run_path(str(path))["fold_batch_norm"]
    assert prove(rule, instances=4).instances == 4
    model = Model("resnet")
    program = apply_patterns(model.load(), [rule]).program
    assert count(program, "batch_norm") == count(program, "rsqrt") == 0
    model.compare(run(program, model.inputs(), load_weights(model.weights, program)).outputs, tolerance=1e-4)


def test_explain_counts_a_part_of_fuse():
    done = command("pirkit-opt", Model("mlp").folder / "model.json", "-p", "fuse", "--explain", "fuse_gemm_epilogue")
    fused = done.stdout.count("pd_op.fused_gemm_epilogue(")
    assert fused and f"fuse_gemm_epilogue: {fused} rewrites" in done.stderr
