"""Rules in Paddle's DRR spelling, and `pir.PassManager`."""

import warnings
from collections import Counter

import numpy as np
import pytest
from expressions import read
from paddle_rules import CASES, B, W, X, Y, add, sides, silu, two_reshapes
from pirkit import pir
from pirkit.dialects import PirkitError, PirkitWarning
from pirkit.drr import PatternError
from pirkit.passes import FuseAdamWPass
from pirkit.pir import ops
from pirkit.runtime import Checker, run
from support import ROOT, Model, assert_close, assert_same, count, floats, from_paddle, in_paddle

BEYOND_PADDLE = ("mean1", "sibling_products0", "an_absent_operand0", "silu_with_its_gradient0")
"""Paddle's DRR cannot build the first two results, has no absent source operand, and leaves the last one's old ops."""


def rewrite(program, context, api=pir):
    manager = api.PassManager()
    manager.register_pass(f"rule{id(context)}", context)
    return manager.run(program)


def built(function, **inputs):
    with pir.program_guard(pir.Program()) as program:
        made = function(**{name: pir.data(name, x.shape, x.dtype) for name, x in inputs.items()})
        for value in made if isinstance(made, list) else [made]:
            pir.fetch(value)
    return program


def checked_rewrite(program, context):
    checker = Checker(program)
    rewrite(program, context)
    checker.check(program, "the rule")


@pytest.mark.parametrize("name", CASES)
def test_rule_keeps_paddles_results(name):
    case = CASES[name]
    program, expected = from_paddle(case.model, **case.inputs)
    rewrite(program, case.rule(pir))
    assert {op: count(program, op) for op in case.counts} == case.counts
    assert_same(run(program, case.inputs).outputs, expected)


@pytest.mark.parametrize("name", [name for name in CASES if name not in BEYOND_PADDLE])
def test_rule_leaves_the_ops_that_it_leaves_in_paddle(name):
    import paddle

    paddle.enable_static()
    case, theirs = CASES[name], paddle.static.Program()
    with paddle.static.program_guard(theirs, paddle.static.Program()):
        made = case.model(paddle, **{k: paddle.static.data(k, x.shape, x.dtype.name) for k, x in case.inputs.items()})
        for index, value in enumerate(made if isinstance(made, list) else [made]):
            paddle._pir_ops.fetch(value, f"out{index}", index)
    ours, context = read(theirs)[0], case.rule(paddle.pir)
    rewrite(ours, case.rule(pir))
    manager = paddle.pir.PassManager()
    manager.register_pass(f"rule_{name}", context)
    manager.run(theirs)
    assert Counter(op.name for op in ours.walk()) == Counter(op.name for op in read(theirs)[0].walk())


def test_a_forward_rule_takes_a_training_steps_gradient_along():
    context, src, res = sides(pir)
    add(src, "silu", "gate", "active")
    add(src, "multiply", "active up", "out")
    add(res, "swiglu", "gate up", "out")
    model = Model("llama_adamw")
    program = model.load()
    (report,) = rewrite(program, context)
    assert list(report.applied.values()) == [4, 4]
    assert [count(program, name) for name in ("swiglu", "swiglu_grad", "silu", "silu_grad")] == [4, 4, 0, 0]
    model.verify(program)


def test_a_rule_with_grad_ops_fuses_each_layer_also_where_a_gradient_is_absent():
    context, src, res = sides(pir)
    transposes = {"transpose_x": "tx", "transpose_y": "ty"}
    add(src, "matmul", "x w", "product", **transposes)
    add(src, "add", "product b", "out")
    add(src, "add_grad", "product b dout", "dproduct db")
    add(src, "matmul_grad", "x w dproduct", "dx dw", **transposes)
    src.AddConstraint(lambda match: len(match.Tensor("b").shape) == 1)
    fixed = {"trans_x": "tx", "trans_y": "ty"}
    add(res, "fused_gemm_epilogue", "x w b", "out -", activation=res.StrAttr("none"), **fixed)
    add(res, "fused_gemm_epilogue_grad", "x w - dout", "dx dw db", activation_grad=res.StrAttr("none"), **fixed)
    model = Model("mlp_adam")
    program = model.load()
    layers = count(program, "matmul")
    rewrite(program, context)
    assert [count(program, op) for op in ("fused_gemm_epilogue_grad", "matmul", "matmul_grad")] == [layers, 0, 0]
    model.verify(program)


def test_a_large_rule_with_two_roots_and_shared_inner_tensors():
    context, src, res = sides(pir)
    for table in ("cos", "sin"):
        add(src, "full_int_array", "", f"{table}_axes", value=f"{table}_axes")
        add(src, "unsqueeze", f"{table} {table}_axes", f"wide_{table}")
        add(res, "unsqueeze", f"{table} {table}_axes", f"{table}_table")
    for x in "qk":
        for half in ("low", "high"):
            add(src, "full_int_array", "", f"{x}_{half}_start")
            add(src, "full_int_array", "", f"{x}_{half}_end")
            add(src, "slice", f"{x} {x}_{half}_start {x}_{half}_end", f"{x}_{half}")
        add(src, "full", "", f"{x}_sign", value=-1.0)
        add(src, "scale", f"{x}_high {x}_sign", f"{x}_negated")
        add(src, "builtin.combine", f"{x}_negated {x}_low", f"{x}_halves")
        add(src, "concat", f"{x}_halves axis", f"{x}_turned")
        add(src, "multiply", f"{x} wide_cos", f"{x}_along")
        add(src, "multiply", f"{x}_turned wide_sin", f"{x}_across")
        add(src, "add", f"{x}_along {x}_across", f"{x}_out")
    style = {"use_neox_rotary_style": res.BoolAttr(False)}
    add(res, "fused_rotary_position_embedding", "q k - sin_table cos_table -", "q_out k_out -", **style)

    def model(p, q, k, cos, sin):
        cos, sin = cos.unsqueeze([0, 2]), sin.unsqueeze([0, 2])
        return [x * cos + p.concat([-x[..., 2:], x[..., :2]], -1) * sin for x in (q, k)]

    angles = np.tile(floats(5, 2), 2)
    inputs = {"q": floats(2, 5, 3, 4), "k": floats(2, 5, 3, 4, seed=1), "cos": np.cos(angles), "sin": np.sin(angles)}
    program, expected = from_paddle(model, **inputs)
    rewrite(program, context)
    assert [count(program, op) for op in ("fused_rotary_position_embedding", "slice", "unsqueeze")] == [1, 0, 2]
    assert_same(run(program, inputs).outputs, expected)


def test_an_in_place_op_hands_over_the_state_that_it_updates():
    operands, options = "p g rate m1 m2 m2max pow1 pow2 master skip b1 b2 eps", {"amsgrad": "amsgrad"}
    context, src, res = sides(pir)
    add(src, "adam_", operands, "", **options)
    add(res, "adamw_", operands, "", with_decay=res.BoolAttr(False), **options)
    model = Model("mlp_adam")
    program = model.load()
    before = count(program, "adam")
    rewrite(program, context)
    assert (count(program, "adam"), count(program, "adamw")) == (0, before) and before
    model.verify(program)


def test_an_op_with_many_lists_is_matched_at_each_of_its_sizes():
    lists = "p g rate m1 m2 m2max pow1 pow2 master"
    outputs = " ".join(f"new_{name}" for name in lists.split() if name not in ("g", "rate"))
    context, src, res = sides(pir)
    add(
        src,
        "fused_adam_",
        f"{lists} skip",
        outputs,
        use_adamw=True,
        beta1="b1",
        beta2="b2",
        epsilon="eps",
        weight_decay=0,
    )
    add(res, "fused_adam_", f"{lists} skip", "", use_adamw=res.BoolAttr(False), beta1="b1", beta2="b2", epsilon="eps")
    with pir.program_guard(pir.Program()) as program:
        for size in range(2, 6):
            weights = [pir.parameter(None, [3]) for _ in range(size)]
            pir.optimizer.AdamW(0.1, 1 / size, weight_decay=0, parameters=weights).minimize(ops.add_n(weights).sin())
    FuseAdamWPass().apply(program)
    checked_rewrite(program, context)
    assert [op.attrs()["use_adamw"] for op in program.global_block() if "adam" in op.name()] == [False] * 4


def test_a_result_op_that_only_paddle_knows_runs_there():
    context, src, res = sides(pir)
    add(src, "softplus", "x", "out")
    add(res, "soft_relu", "x", "out", threshold=res.Float32Attr(40))
    program = built(ops.softplus, x=X)
    with pytest.warns(PirkitWarning, match="pd_op.soft_relu is added, but cannot be run"):
        rewrite(program, context)
    assert [op.name() for op in program.global_block().ops][1:] == ["pd_op.soft_relu", "pd_op.fetch"]
    assert_close(in_paddle(program.module, {"x": X})["out0"], np.logaddexp(X, 0))


def test_a_random_op_keeps_its_numbers_and_a_new_one_gets_its_own():
    context, src, res = sides(pir)
    add(src, "full", "", "p", value="p")
    add(src, "dropout", "x - p", "dropped mask", is_test="test", mode="mode")
    add(src, "add", "dropped y", "out")
    add(res, "fused_dropout_add", "x y -", "out -", p="p", is_test="test", mode="mode")
    program = built(lambda x, y: [ops.dropout(x, p=0.5, mode="upscale_in_train")[0] + y for _ in range(2)], x=X, y=Y)
    checked_rewrite(program, context)
    assert count(program.module, "fused_dropout_add") == 2

    context, src, res = sides(pir)
    add(src, "abs", "x", "out")
    add(res, "dropout", "x -", "out -", p=res.DoubleAttr(0.5))
    program = built(lambda x: [abs(x), abs(x), ops.dropout(x, p=0.5)[0]], x=X)
    rewrite(program, context)
    assert len({(x == 0).tobytes() for x in run(program, {"x": X}).outputs.values()}) == 3


def test_post_processing_sees_each_rewrite_and_no_refused_match():
    context, seen = silu(pir), []
    context.SourcePattern().AddPostProcess(
        lambda match: seen.append((match.Tensor("x").name, match.Tensor("gate").shape))
    )
    program = built(lambda x, y: [x * x.sigmoid(), y * (gate := y.sigmoid()), gate], x=X, y=Y)
    checked_rewrite(program, context)
    assert seen == [("x", [4, 6])]


def test_constraints_see_values_and_dtypes():
    context, src, res = sides(pir)
    add(src, "cast", "x", "out", dtype="to")
    src.AddConstraint(lambda match: match.Tensor("x").dtype == match.DataTypeAttr("to"))
    src.AddConstraint(lambda match: not pir.value_is_persistable(match.Tensor("x")))
    res.Tensor("out").Assign(res.Tensor("x"))
    program = built(lambda x: [x.cast("float32"), x.cast("float64"), pir.parameter("w", W).cast("float32")], x=X)
    checked_rewrite(program, context)
    assert count(program.module, "cast") == 2


def test_a_list_result_of_any_length_is_replaced_whole():
    context, src, res = sides(pir)
    add(src, "unbind", "x", "rows", axis="axis")
    add(
        res,
        "unstack",
        "x",
        "rows",
        axis="axis",
        num=res.ComputeAttr(lambda match: (len(match.Tensor("rows")), "int32")),
    )
    program = built(lambda x: [*ops.unbind(x, axis=0), ops.unbind(x, axis=1)[5]], x=X)
    checked_rewrite(program, context)
    assert [count(program.module, op) for op in ("unbind", "unstack")] == [0, 2]


def test_constants_in_a_combined_shape_are_compared_and_sizes_from_values_carry_over():
    context, src, res = sides(pir)
    add(src, "full", "", "two", value=2)
    add(src, "builtin.combine", "two rest", "shape")
    add(src, "reshape", "x shape", "folded")
    add(src, "abs", "folded", "out")
    add(res, "abs", "x", "size")
    add(res, "reshape", "size shape", "out")
    inputs = {"x": X, "n": np.array(12)}
    program = built(lambda x, n: [abs(x.reshape(shape)) for shape in ([2, n], [2, 12], [3, 8], [2, 3, 4])], **inputs)
    expected = run(program, inputs).outputs
    rewrite(program, context)
    last = [program.get_output_value_by_name(name).get_defining_op().name() for name in expected]
    assert last == ["pd_op.reshape", "pd_op.reshape", "pd_op.abs", "pd_op.abs"]
    assert_same(run(program, inputs).outputs, expected)


def test_an_op_that_is_only_looked_for_stays():
    context, src, res = sides(pir)
    add(src, "sigmoid", "x", "gate")
    add(src, "silu", "x", "out")
    add(res, "multiply", "x gate", "out")
    program = built(lambda x, y: [ops.silu(x), x.sigmoid(), ops.silu(y)], x=X, y=Y)
    checked_rewrite(program, context)
    assert [count(program.module, op) for op in ("silu", "sigmoid", "multiply")] == [1, 1, 1]


def test_an_inner_name_that_the_result_uses_again_does_not_reach_outside_readers():
    context, src, res = sides(pir)
    add(src, "exp", "x", "inner")
    add(src, "reciprocal", "inner", "out")
    add(res, "scale", "x", "inner", scale=res.Float32Attr(-1))
    add(res, "exp", "inner", "out")
    program = built(lambda x, y: [ops.reciprocal(x.exp()), ops.reciprocal(inner := y.exp()), inner], x=X, y=Y)
    checked_rewrite(program, context)
    assert count(program.module, "reciprocal") == 1


@pytest.mark.parametrize(("op", "says"), [("matmul", "pd_op.matmul"), ("equal", "a tensor<4x6xi1> cannot replace")])
def test_a_result_that_does_not_fit_is_a_warning_and_changes_nothing(op, says):
    context, src, res = sides(pir)
    add(src, "add", "x y", "out")
    add(res, op, "x y", "out")
    program = built(lambda x, y: x + y, x=X, y=Y)
    before = str(program)
    with pytest.warns(PirkitWarning, match=f"matches, but its result cannot be built: {says}"):
        rewrite(program, context)
    assert str(program) == before


@pytest.mark.parametrize(
    ("source", "result", "says"),
    [
        ([("rellu", "x", "out")], [("abs", "x", "out")], "cannot be matched; did you mean 'pd_op.relu'"),
        ([("scale", "x", "out")], [("abs", "x", "out")], r"takes 2 inputs \(x, scale\), not 1"),
        ([("relu", "x", "out")], [("abs", "y", "out")], "'y' is in neither pattern"),
        ([("relu", "x", "out")], [("abs", "x", "other")], r"none of the source's outputs \('out'\)"),
        ([("relu", "x", "out")], [("transpose", "x", "out")], "needs attribute perm"),
        ([("relu", "x", "a"), ("relu", "a", "x")], [], "would depend on itself"),
        ([("relu", "x", "a"), ("tanh", "x", "a")], [], "already the output"),
        ([("relu", "x", "a"), ("tanh", "y", "b")], [("abs", "x", "a"), ("abs", "y", "b")], "shares no tensor"),
        ([("relu", "-", "out")], [], "input x cannot be absent"),
        ([("relu", "x", "a"), ("add_n", "a", "out")], [("abs", "x", "out")], "input inputs is a list"),
        ([("data", "", "x")], [], "has an effect"),
        ([("relu", "x", "out")], [("mine", "x", "a"), ("abs", "a", "out")], "type of 'a' cannot be inferred"),
    ],
)
def test_a_wrong_rule_is_refused_at_its_line(source, result, says):
    context, src, res = sides(pir)
    with pytest.raises(PatternError, match=rf"paddle_rules.py:\d+: pd_op.*{says}"):
        for side, calls in ((src, source), (res, result)):
            for call in calls:
                add(side, *call)
        pir.PassManager().register_pass("wrong", context)


def test_the_rule_in_the_manual_runs(capsys):
    page = (ROOT / "docs/paddle-rules.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], {})
    said = capsys.readouterr().out
    assert said.count("pd_op.transpose") == 1 and "perm = [1, 0, 2]" in said


def test_wrong_attributes_are_refused():
    context, src, res = sides(pir)
    with pytest.raises(PatternError, match="no attribute axes; did you mean 'axis'"):
        add(src, "softmax", "x", "out", axes="a")
    with pytest.raises(PatternError, match=rf"{__file__}:\d+: .*32-bit"):
        res.Int32Attr(2**40)
    add(src, "softmax", "x", "out", axis="a")
    add(res, "log_softmax", "x", "out", axis=res.ComputeAttr(lambda match: match.Int32Attr("a")))
    program = built(lambda x: ops.softmax(x), x=X)
    with pytest.raises(PatternError, match="ComputeAttr gives"):
        rewrite(program, context)
    src.AddConstraint(lambda match: match.Tensor("outt"))
    with pytest.raises(pir.NotFoundError, match="no tensor 'outt'; did you mean 'out'"):
        rewrite(program, context)
    assert count(program.module, "softmax") == 1


def test_the_manager_runs_passes_and_rules_in_order_and_prints_only_when_asked(capsys):
    manager = pir.PassManager(opt_level=0)
    assert manager.empty()
    manager.add_pass("common_subexpression_elimination_pass", {})
    manager.register_pass("reshapes", two_reshapes(pir))
    manager.add_pass("fused_gemm_epilogue_pass")
    manager.add_pass("reshapes")
    assert manager.passes()[1:] == ["reshapes", "fused_gemm_epilogue_pass", "reshapes"]
    program = built(lambda x, w, b: [(x @ w + b).reshape([20]).reshape([2, 10]), x @ w + b], x=X, w=W, b=B)
    checker, again = Checker(program), program.clone()
    with warnings.catch_warnings(action="error"):
        manager.run(program)
    checker.check(program, "the passes")
    assert [count(program.module, op) for op in ("reshape", "fused_gemm_epilogue", "matmul")] == [1, 1, 0]
    assert capsys.readouterr() == ("", "")

    manager.enable_ir_printing()
    manager.enable_print_statistics()
    manager.run(again)
    said = capsys.readouterr().err
    assert said.count("func.func") == 5 and "reshapes: 1" in said and "nothing to do" in said
    manager.clear()
    assert manager.empty() and manager.run(program) == []
    with pytest.raises(PirkitError, match=rf"{__file__}:\d+: there is no pass 'fuse_adam'; did you mean 'fuse_adamw'"):
        manager.add_pass("fuse_adam")
