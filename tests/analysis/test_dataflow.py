"""Reads, slices, order, dead code and liveness, on programs small enough to work out by eye."""

import pytest
from pirkit.analysis.cost.sizes import assumed_bytes
from pirkit.analysis.dataflow import (
    backward_slice,
    data_producers,
    data_read,
    enclosing_op,
    forward_slice,
    outer_reads,
    producers,
    values_read,
)
from pirkit.analysis.dead_code import erase_dead_chains, is_pure, remove_dead_code
from pirkit.analysis.liveness import Lifetimes, live_at_cuts
from pirkit.analysis.order import hoist_producers, move_to_end, topological_order
from pirkit.dialects.ir.program import main_function
from pirkit.formats import parse

TEXT = """
func.func @main() {
  %x = pd_op.data(name = "x", shape = [4], dtype = "float32") : tensor<4xf32>
  %c = pd_op.data(name = "c", shape = [], dtype = "bool") : tensor<i1>
  %exp = pd_op.exp(%x) : tensor<4xf32>
  %tanh = pd_op.tanh(%exp) : tensor<4xf32>
  %sin = pd_op.sin(%x) : tensor<4xf32>
  %cos = pd_op.cos(%sin) : tensor<4xf32>
  %ones = pd_op.full_like(%exp, value = 1.0) : tensor<4xf32>
  %if = pd_op.if(%c) {
    %abs = pd_op.abs(%tanh) : tensor<4xf32>
    %log = pd_op.log(%abs) : tensor<4xf32>
    pd_op.yield(%abs)
  } else {
    pd_op.yield(%ones)
  } : tensor<4xf32>
  pd_op.fetch(%if, name = "out", col = 0)
  func.return
}
"""


class Example:
    def __init__(self):
        self.block = main_function(parse(TEXT)).body.block
        ops = self.block.ops
        self.x, self.c, self.exp, self.tanh, self.sin, self.cos, self.ones, self.branch, self.fetch, _ = ops
        self.abs, self.log, _ = self.branch.then_region.block.ops


@pytest.fixture
def p():
    return Example()


def owners(values):
    return [value.owner for value in values]


def test_an_op_reads_what_its_regions_read(p):
    assert owners(values_read(p.branch)) == [p.c, p.tanh, p.abs, p.abs, p.ones]
    assert owners(outer_reads(p.branch)) == list(producers(p.branch)) == [p.c, p.tanh, p.ones]


def test_a_shape_is_no_data(p):
    assert list(producers(p.ones)) == [p.exp]
    assert list(data_read(p.ones)) == data_producers(p.ones) == []


def test_the_enclosing_op(p):
    assert enclosing_op(p.log, p.block) is enclosing_op(p.branch, p.block) is p.branch
    assert enclosing_op(p.exp, p.log.parent) is None


def test_slices(p):
    assert backward_slice([p.branch]) == {p.branch, p.c, p.tanh, p.ones, p.exp, p.x}
    assert backward_slice([p.branch], lambda op: op is not p.exp) == {p.branch, p.c, p.tanh, p.ones}
    assert forward_slice(p.block, [p.tanh]) == {p.tanh, p.branch, p.fetch}


def test_a_topological_order_delays_only_what_comes_too_early():
    needs = {"a": "c", "b": "", "c": "", "d": ""}
    assert topological_order("abcd", needs.get) == list("bcad")
    with pytest.raises(ValueError, match="cycle"):
        topological_order("ab", {"a": "b", "b": "a"}.get)


def test_hoisting_moves_the_producer_instead(p):
    move_to_end(p.block, [p.x, p.c, p.tanh, p.sin, p.cos, p.exp, p.ones, p.branch, p.fetch, p.block.last_op])
    hoist_producers(p.block)
    assert list(p.block.ops)[2:6] == [p.exp, p.tanh, p.sin, p.cos]


def test_dead_code_goes_at_any_depth_but_inputs_stay(p):
    before = set(p.block.walk())
    remove_dead_code(p.block)
    assert before - set(p.block.walk()) == {p.sin, p.cos, p.log}
    p.block.erase_op(p.fetch)
    remove_dead_code(p.block)
    assert list(p.block.ops)[:-1] == [p.x, p.c]


def test_an_op_that_must_stay_keeps_its_operands(p):
    remove_dead_code(p.block, lambda op: is_pure(op) and op is not p.cos)
    assert p.sin.parent is p.cos.parent is p.block


def test_erasing_a_chain_leaves_other_dead_code(p):
    before = set(p.block.walk())
    erase_dead_chains([p.cos, p.tanh])
    assert before - set(p.block.walk()) == {p.sin, p.cos}


def test_a_value_dies_with_the_last_reader_of_its_data(p):
    dying = {op: owners(values) for op, values in Lifetimes(p.block).dying.items()}
    assert dying[p.tanh] == [p.exp]
    assert dying[p.cos] == [p.sin, p.cos]
    assert dying[p.branch] == [p.c, p.tanh, p.ones]
    assert dying[p.log] == [p.log]


def test_the_bytes_that_cross_each_cut(p):
    ops = [p.exp, p.tanh, p.sin, p.cos, p.ones, p.branch]
    assert live_at_cuts(ops, assumed_bytes) == [0, 16, 16, 32, 16, 32, 0]
