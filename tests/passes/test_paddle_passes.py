"""`pirkit.passes` under the names and calls of `paddle.distributed.passes`, and a `Program` in place of a module."""

import subprocess
import sys

import numpy as np
import pytest
from pirkit import passes, pir
from pirkit.dialects import PirkitError
from pirkit.formats import Plan, load_weights
from pirkit.passes.registry import BUILT_IN, canonical
from pirkit.runtime import Checker, CheckFailed, run
from support import ROOT, Model, assert_same, count
from xdsl.context import Context


def loaded(name):
    model = Model(name)
    return model, pir.Program.from_module(module := model.load(), load_weights(model.weights, module))


def test_each_of_paddles_passes_has_its_class_name():
    from paddle.distributed import passes as theirs

    registered = theirs.pass_base.PassBase._REGISTERED_PASSES
    wanted = {name: cls.__name__ for name, cls in registered.items() if getattr(theirs, cls.__name__, None) is cls}
    assert len(wanted) == 53
    for name, cls in wanted.items():
        assert canonical(name) in BUILT_IN and cls in passes.__all__ and cls in dir(passes)
        assert canonical(getattr(passes, cls).name) == canonical(name)
    with pytest.raises(AttributeError, match="did you mean 'FuseAdamWPass'"):
        _ = passes.FuseAdamPass


def test_the_classes_are_imported_on_first_use_and_pir_never():
    script = "import sys, pirkit.passes; assert not {'pirkit.pir', 'pirkit.passes.fusion.attention'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_pass_is_applied_to_programs_as_in_paddle():
    (model, first), second, context = loaded("mlp"), loaded("mlp")[1], passes.PassContext()
    step = passes.FuseGemmEpiloguePass()
    assert step.apply([first, second], [pir.Program(), pir.Program()], context) is context
    assert context.passes == [step] and count(first.module, "matmul") == count(second.module, "matmul") == 0
    model.compare(run(first, model.inputs()).outputs)
    with pytest.raises(PirkitError, match="expected a pirkit.pir.Program, an xDSL module or a path, not a dict"):
        passes.PassManager([step]).apply([{}])


def test_apply_takes_paddles_and_xdsls_parameter_names():
    step, context = passes.FuseGemmEpiloguePass(), passes.PassContext()
    programs = [loaded("mlp")[1] for _ in range(3)]
    assert step.apply(main_programs=programs[:1], startup_programs=[None], context=context) is context
    assert step.apply(programs[1:2], startup_programs=["not read"]).passes == [step]
    assert step.apply(ctx=Context(), op=programs[2].module) is None
    assert [count(program.module, "matmul") for program in programs] == [0, 0, 0]
    with pytest.raises(PirkitError, match="got main_programs twice"):
        step.apply(programs, main_programs=programs)
    with pytest.raises(PirkitError, match="needs main_programs"):
        step.apply(startup_programs=programs)


def test_options_are_set_and_checked_as_attributes():
    step = passes.AMPPass()
    assert step.set_attr("custom_black_list", {"matmul"}).set_attr("incr_ratio", 4) is step
    assert step == passes.AMPPass(custom_black_list=("matmul",), incr_ratio=4.0)
    for key, value, says in [("dtype", "int8", "float16 or bfloat16"), ("dtpe", "float16", "did you mean 'dtype'")]:
        with pytest.raises(PirkitError, match=says):
            step.set_attr(key, value)
    assert (step.get_attr("dtype"), step.get_attr("dtpe", 7)) == ("float16", 7)


def test_amp_lists_follow_the_users_changes():
    lists = passes.AMPLists({"exp", "add"}, ["matmul"], ["x"], "bfloat16")
    assert {"exp", "add", "conv2d"} <= lists.white_list and {"matmul", "softmax"} <= lists.black_list
    assert lists.white_list.isdisjoint(lists.black_list | lists.gray_list) and "relu" in lists.gray_list
    assert (lists.black_varnames, lists.dtype) == ({"x"}, "bfloat16")
    with pytest.raises(PirkitError, match="exp is in both"):
        passes.AMPLists(["exp"], ["pd_op.exp"])


@pytest.mark.parametrize(
    ("schedule", "options", "order"),
    [
        ("FThenB", {}, "F0 F1 F2 F3 B0 B1 B2 B3"),
        ("1F1B", {}, "F0 F1 B0 F2 B1 F3 B2 B3"),
        ("1F1B", {"pp_stage": 1}, "F0 B0 F1 B1 F2 B2 F3 B3"),
        ("Eager1F1B", {}, "F0 F1 F2 B0 F3 B1 B2 B3"),
        ("VPP", {"vpp_degree": 2}, "F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 b2 b3 B2 B3"),
        ("ZBH1", {}, "F0 F1 I0 W0 F2 I1 W1 F3 I2 W2 I3 W3"),
    ],
)
def test_apply_pass_pipelines_the_program_and_lists_a_stages_jobs(schedule, options, order):
    letters = {"forward": "F", "backward": "B", "backward_b": "I", "backward_w": "W", "optimizer": "O"}
    letters |= {"forward0": "F", "forward1": "f", "backward0": "B", "backward1": "b"}
    model, program = loaded("mlp_sgd")
    plan = passes.apply_pass(program, None, schedule, {"num_micro_batches": 4, "pp_degree": 2, **options})
    assert " ".join(f"{letters[job.type()]}{job.micro_batch_id()}" for job in plan.job_list()) == f"{order} O0"
    assert plan.micro_batch_num() == 4 and plan.job_types()[-1] == "optimizer"
    model.compare(run(program, model.inputs(), steps=3).outputs)


def test_a_stage_that_does_not_exist_is_refused():
    with pytest.raises(PirkitError, match="pp_stage is 2, but there are 2 stages"):
        passes.apply_pass(loaded("mlp_sgd")[1], None, "1F1B", {"pp_degree": 2, "pp_stage": 2})


def test_running_and_checking_use_a_programs_own_weights():
    model, program = loaded("mlp")
    name, before = min(program.weights), dict(program.weights)
    zeroed = {name: np.zeros_like(before[name])}
    assert_same(
        run(program, model.inputs(), zeroed).outputs, run(program.module, model.inputs(), before | zeroed).outputs
    )
    assert program.weights[name] is before[name]

    checker = Checker(program, model.inputs())
    model.compare(checker.expected)
    plan = Plan.of({"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}})
    passes.apply_plan(program, plan, after_each=checker.check_pass)
    relu = next(op for op in program.global_block().ops if op.name() == "pd_op.relu")
    relu.result(0).replace_all_uses_with(relu.operand_source(0))
    with pytest.raises(CheckFailed, match="my edit changes"):
        checker.check(program, "my edit")

    partial = loaded("mlp")[1]
    partial.weights = zeroed
    assert Checker(partial).params.keys() == before.keys() and not Checker(partial).params[name].any()


def test_the_manual_says_what_replaces_each_of_paddles_other_names():
    from paddle.distributed import passes as theirs

    page = (ROOT / "docs/from-paddle.md").read_text()
    names = [name for name, item in vars(theirs).items() if callable(item) and name not in passes.__all__]
    assert "RecomputeState" in names and [name for name in names if f"`{name}`" not in page] == []
