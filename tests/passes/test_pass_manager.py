"""Registering, ordering and running passes."""

from dataclasses import dataclass

import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.passes import Form, Pass, PassContext, PassManager, PassType, Phase, new_pass, register_pass
from support import build, count, floats


@pytest.fixture
def program():
    return build(lambda x, w, b: pd.relu(x @ w + b), x=floats(3, 5), w=floats(5, 4), b=floats(4))


@pytest.fixture
def calls(monkeypatch):
    """Registers four passes for one test. Each notes here that it ran."""
    monkeypatch.setattr("pirkit.passes.registry._registered", {})
    calls = []

    @dataclass(frozen=True)
    class Noting(Pass):
        label: str = ""

        def run(self, function, report):
            calls.append(self.name + self.label)

    declared = {"one": {}, "two": {"conflicts": ("last_one",)}, "last_one": {"phase": Phase.STAGE}}
    for name, fields in (declared | {"local": {"needs": Form.LOCAL}}).items():
        register_pass(name)(type(name, (Noting,), fields))
    return calls


@pytest.mark.parametrize("names", [["one", "two"], ["two", "one"], ["one", "two", "one"]])
def test_unrelated_passes_run_as_given_and_none_is_dropped(calls, program, names):
    manager = PassManager([new_pass(name) for name in names])
    context = manager.apply([program], [None])
    assert calls == manager.names == [step.name for step in context.passes] == names
    assert [report.notes for report in context.reports] == [["nothing to do"]] * len(names)


@pytest.mark.parametrize(("solve", "order"), [(True, ["one!", "last_one"]), (False, ["last_one", "one!"])])
def test_phases_order_passes_only_if_asked(calls, program, solve, order):
    PassManager([new_pass("last-one"), new_pass("one", {"label": "!"})], auto_solve_conflict=solve).apply(program)
    assert calls == order


def test_the_larger_fusion_goes_first(program):
    manager = PassManager([new_pass("fuse_elewise_add_act"), new_pass("fuse_gemm_epilogue")])
    reports = manager.apply(program).reports
    assert manager.names == ["fuse_gemm_epilogue", "fuse_elewise_add_act"]
    assert [report.applied for report in reports] == [{"linear": 1}, {}]
    assert count(program, "fused_gemm_epilogue") == 1
    assert {step.type for step in manager.passes} == {PassType.FUSION_OPT}


@pytest.mark.parametrize("names", [["two", "last_one"], ["last_one", "two"]])
def test_a_conflict_is_an_error_also_with_a_pass_that_already_ran(calls, program, names):
    first, second = map(new_pass, names)
    with pytest.raises(PirkitError, match="two and last_one cannot be used together"):
        PassManager([first, second])
    context = PassManager([first]).apply(program)
    with pytest.raises(PirkitError, match="two and last_one cannot be used together"):
        PassManager([second], context)
    assert calls == names[:1]


def test_a_context_is_shared_between_managers(calls, program):
    context = PassContext()
    context.set_attr("rank", 3)
    for name in ("one", "two"):
        assert PassManager([new_pass(name)], context).apply([program, program.clone()]) is context
    assert (calls, [step.name for step in context.passes]) == (["one", "one", "two", "two"], ["one", "two"])
    assert (context.get_attr("rank"), context.get_attr("size", 1)) == (3, 1)


def test_a_pass_is_refused_a_form_that_it_cannot_take(calls, program):
    with pytest.raises(PirkitError, match="local needs one rank's program"):
        PassManager([new_pass("local")]).apply(program)
    assert not calls


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fuse_gemm_epilog", {}, "there is no pass .*fuse_gemm_epilogue"),
        ("one", {"lable": "x"}, "has no option 'lable'.*label"),
        ("one", {"label": 3}, "must be str, not 3"),
    ],
)
def test_a_wrong_name_or_option_is_refused(calls, name, options, message):
    with pytest.raises(PirkitError, match=message):
        new_pass(name, options)


@pytest.mark.parametrize("name", ["last-one", "fuse_adamw", "cse"])
def test_a_name_is_registered_once(calls, name):
    with pytest.raises(PirkitError, match="there is already a pass"):
        register_pass(name)(type("Other", (Pass,), {}))
