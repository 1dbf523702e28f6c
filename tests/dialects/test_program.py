"""Walking and copying a whole program."""

import pytest
from pirkit.analysis.training_step import is_grad_op, is_update
from pirkit.dialects.ir.program import copy_of, filter_kinds, main_function, ops_in
from pirkit.formats.mlir.text import parse_mlir, print_mlir
from support import Model, apply, megatron


def pipelined():
    plan = megatron(gated=True, passes={"pipeline_scheduler_1F1B": {"num_micro_batches": 2, "pp_degree": 2}})
    return apply(Model("llama_adamw").load(), plan=plan)


def used_before_it_is_defined():
    text = """
    %a = "test.op"(%b) : (i32) -> i32
    %b = "test.op"() ({
    ^bb0(%c: i32):
      "test.op"(%a, %c) : (i32, i32) -> ()
    }) : () -> i32
    """
    return parse_mlir(text, "graph.mlir")


@pytest.mark.parametrize("make", [pipelined, Model("control_flow").load, used_before_it_is_defined])
def test_a_copy_is_equal_and_shares_no_value(make):
    program = make()
    uses = [len(list(value.uses)) for op in program.walk() for value in op.results]
    copies = {}
    copy = copy_of(program, copies)
    assert print_mlir(copy) == print_mlir(program)
    for old, new in zip(program.walk(), copy.walk(), strict=True):
        assert [copies[value] for value in (*old.operands, *old.results)] == [*new.operands, *new.results]
        assert new.location is old.location
    assert uses == [len(list(value.uses)) for op in program.walk() for value in op.results]


@pytest.mark.parametrize("is_wanted", [is_grad_op, is_update])
def test_filtering_by_kind_looks_into_each_op_that_has_regions(is_wanted):
    ops = list(ops_in(main_function(pipelined()).body.block))
    wanted = list(filter(is_wanted, ops))
    assert wanted and filter_kinds(is_wanted, ops) == wanted
