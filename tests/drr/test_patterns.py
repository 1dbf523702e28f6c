"""The pattern language and its engine, as the author of a pattern meets them."""

import re
import runpy

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import DefinedOp, PirkitError, pd, verify
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.define.definition import active_builder
from pirkit.drr import PatternError, apply_patterns, attribute, pattern, tensor
from pirkit.formats import load, parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.runtime import prove, run
from support import ROOT, Model, assert_same, build, command, count, floats

SQUARES = {name: floats(4, 4, seed=seed) for seed, name in enumerate("xab")}


def names(program):
    ops = (op.name.removeprefix("pd_op.") for op in program.walk() if isinstance(op, DefinedOp))
    return [name for name in ops if name not in ("data", "fetch")]


def rewritten(program, *patterns, inputs=SQUARES):
    """A copy that the patterns changed, and that gives the same results."""
    copy = program.clone()
    assert apply_patterns(copy, patterns).applied
    verify(copy)
    assert_same(run(parse(print_mlir(copy)), inputs).outputs, run(program, inputs).outputs)
    return copy


def snapshot(program):
    uses = [len(list(value.uses)) for op in program.walk() for value in op.results]
    return print_mlir(program), uses


def refused(program, *patterns):
    """Why nothing was rewritten. The text is as before, and no discarded op still reads a value."""
    before = snapshot(program)
    outcome = apply_patterns(program, patterns, explain=True)
    assert not outcome.applied and snapshot(program) == before
    return " ".join(map(str, outcome.near_misses))


def with_gradients(function):
    def model(**inputs):
        out = function(**inputs)
        forward = [op for op in active_builder.get().ops if isinstance(op, DefinedOp)]
        gradients = backpropagate(forward, {out.value: pd.cos(out).value}, [x.value for x in inputs.values()])
        return [out, *filter(None, gradients)]

    return build(model, **SQUARES)


@pattern
def sibling_products(src, dst, x=tensor("m k"), a=tensor("k n"), b=tensor("k n")):
    halves = dst.split_with_num(dst.matmul(x, dst.concat([a, b], axis=1)), num=2, axis=1)
    return {x @ a: halves[0], x @ b: halves[1]}


@pattern
def to_silu(src, dst, x):
    return {x * src.sigmoid(x): dst.silu(x)}


@pattern
def from_silu(src, dst, x):
    return {src.silu(x): dst.multiply(x, dst.sigmoid(x))}


@pattern
def double_negation(src, dst, x):
    return {src.scale(src.scale(x, scale=-1), scale=-1): x}


def swish(x):
    return x * pd.sigmoid(x)


def test_sibling_roots_are_found_through_their_shared_operand():
    program = build(lambda x, a, b: (x @ a, a @ b, x @ b), **SQUARES)
    assert sorted(names(rewritten(program, sibling_products))) == ["concat", "matmul", "matmul", "split_with_num"]


def test_each_result_of_an_op_gets_its_own_replacement():
    @pattern
    def smallest_of_negation(src, dst, x, k=attribute(1, 2)):
        old, new = src.topk(src.scale(x, scale=-1), k=k), dst.topk(x, k=k, largest=False)
        return {old[0]: dst.scale(new[0], scale=-1), old[1]: new[1]}

    program = build(lambda x, a, b: pd.topk(pd.scale(x, scale=-1), k=2), **SQUARES)
    assert names(rewritten(program, smallest_of_negation)) == ["topk", "scale"]
    assert prove(smallest_of_negation, instances=4).instances == 4


def test_a_forward_pattern_gets_its_backward():
    program = with_gradients(lambda x, a, b: swish(x @ a) @ b)
    assert {"sigmoid_grad", "multiply_grad", "add_n"} < set(names(program))
    assert names(rewritten(program, to_silu)) == [
        "matmul",
        "silu",
        "matmul",
        "cos",
        "matmul_grad",
        "silu_grad",
        "matmul_grad",
    ]


def test_sibling_roots_get_their_backward():
    program = with_gradients(lambda x, a, b: pd.tanh(x @ a) * pd.sin(x @ b))
    result = rewritten(program, sibling_products)
    assert (count(result, "matmul"), count(result, "matmul_grad")) == (1, 1)


def test_a_replacement_may_be_an_input():
    program = with_gradients(lambda x, a, b: pd.tanh(pd.scale(pd.scale(x @ a, scale=-1), scale=-1)))
    assert count(rewritten(program, double_negation), "scale") == 0


@pytest.mark.parametrize("right", [sibling_products, to_silu, from_silu, double_negation], ids=lambda p: p.name)
def test_a_right_pattern_is_proved(right):
    assert prove(right, instances=6).instances == 6


def swapped_operands(src, dst, x, y):
    return {x + src.scale(y, scale=-1): dst.subtract(y, x)}


def dropped_bias(src, dst, x, bias=attribute(0.0, 0.5)):
    return {src.scale(x, scale=2, bias=bias): dst.add(x, x)}


def other_gelu(src, dst, x):
    return {src.gelu(x): dst.gelu(dst.assign(x), approximate=True)}


def wrong_in_one_spelling(src, dst, x):
    return {src.either(x * src.sigmoid(x), x * src.tanh(x)): dst.silu(x)}


def wrong_second_result(src, dst, x=tensor("m k"), a=tensor("k n"), b=tensor("k n")):
    half = dst.split_with_num(dst.matmul(x, dst.concat([a, b], axis=1)), num=2, axis=1)[0]
    return {x @ a: half, x @ b: half}


@pytest.mark.parametrize(
    "wrong", [swapped_operands, dropped_bias, other_gelu, wrong_in_one_spelling, wrong_second_result]
)
def test_a_wrong_pattern_is_caught(wrong):
    with pytest.raises(PirkitError, match=rf"pattern {wrong.__name__} changes out\d"):
        prove(pattern(wrong))


def test_a_pattern_that_never_fires_is_not_proved():
    @pattern
    def never(src, dst, x):
        src.require("seven dimensions", lambda x: x.ndim == 7, x)
        return {src.relu(x): dst.abs(x)}

    with pytest.raises(PirkitError, match=r"never is not checked.*seven dimensions"):
        prove(never, instances=1)


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("{src.relu(x): dst.add(x, y)}", 3, "y is used, but the source graph does not bind it"),
        ("{src.relu(x): dst.scale(x, scale=k)}", 3, "k is used, but the source graph does not bind it"),
        ("{src.relu(x): dst.reshape(x, shape=[src.size('n')])}", 3, "n is used"),
        ("{src.matmul(x): dst.relu(x)}", 5, "matmul"),
        ("{src.relu(x, y): dst.relu(x)}", 5, "relu"),
        ("{src.relu(x): dst.add(x)}", 5, "add"),
        ("{src.relu(x): dst.tanh(x, x)}", 5, "tanh"),
        ("{src.add(x, None): dst.relu(x)}", 5, "operand y"),
        ("{src.relu(x): dst.add(x, None)}", 5, "operand y"),
        ("{src.relu(x): dst.add(x, 2)}", 5, "operand y"),
        ("{src.matmull(x, y): dst.relu(x)}", 5, "there is no op matmull.*matmul"),
        ("{src.relu(x): dst.rellu(x)}", 5, "there is no op rellu"),
        ("{src.softmax(x, axes=1): dst.relu(x)}", 5, "axes"),
        ("{x * '2': dst.add(x, x)}", 5, "must be a tensor of the pattern, a number or an attribute"),
        ("{src.concat(x): dst.relu(x)}", 5, "must be a list of source values"),
        ("{src.scale(x, scale=y): dst.relu(x)}", 5, "attribute scale"),
        ("{src.scale(x, scale=src.compute(abs, k)): dst.relu(x)}", 5, "attribute scale"),
        ("{src.relu(x): x * k}", 3, "k is used, but the source graph does not bind it"),
        ("{src.relu(x): dst.scale(x, scale=k > 2)}", 5, "k has no value until a match"),
        ("{src.scale(x, scale=k): dst.relu(x) if k else x}", 5, "k has no value until a match"),
        ("{src.relu(x).shaped('a, b'): dst.relu(x)}", 5, "is not a shape"),
        ("{src.relu(inner := src.exp(x)): dst.abs(inner)}", 5, "exp is removed by the rewrite"),
        ("dst.relu(x)", 3, "must return a table"),
    ],
)
def test_a_faulty_definition_is_refused_at_its_line(tmp_path, body, line, cause):
    path = tmp_path / "mine.py"
    header = "from pirkit.drr import attribute, pattern\n\n@pattern\ndef mine(src, dst, x, y, k=attribute(2.0)):"
    path.write_text(f"{header}\n    return {body}\n")
    with pytest.raises(PatternError, match=rf"mine\.py:{line}: .*{cause}"):
        runpy.run_path(str(path))


def test_a_rewrite_that_would_make_a_cycle_is_skipped():
    program = build(lambda x, a, b: x @ pd.tanh(x @ a), **SQUARES)
    assert "would make a cycle" in refused(program, sibling_products)


def test_a_rewrite_that_would_lose_a_value_is_skipped():
    program = build(lambda x, a, b: (x * (gate := pd.sigmoid(x)), pd.exp(gate)), **SQUARES)
    assert "pd_op.sigmoid: to_silu: its result is also read by pd_op.exp" in refused(program, to_silu)


def test_a_replacement_of_another_type_is_skipped():
    @pattern
    def summed(src, dst, x):
        return {src.relu(x): dst.sum(x)}

    assert "but the replacement is tensor<f32>" in refused(build(lambda x, a, b: pd.relu(x), **SQUARES), summed)


def test_an_error_in_the_authors_function_leaves_the_program_as_it_was():
    @pattern
    def faulty(src, dst, x):
        return {src.relu(x): dst.scale(dst.exp(x), scale=dst.compute(lambda: 1 / 0))}

    program = build(lambda x, a, b: pd.relu(x), **SQUARES)
    before = snapshot(program)
    with pytest.raises(ZeroDivisionError):
        apply_patterns(program, [faulty])
    assert snapshot(program) == before


def test_only_the_readers_that_must_follow_are_moved():
    def model(x, a, b):
        return pd.exp(pd.tanh(x @ a)), pd.cos(x), x @ pd.sin(b)

    result = rewritten(build(model, **SQUARES), sibling_products)
    assert names(result) == ["cos", "sin", "concat", "matmul", "split_with_num", "tanh", "exp"]


def test_patterns_that_undo_each_other_are_reported():
    program = build(lambda x, a, b: swish(x), **SQUARES)
    with pytest.raises(PatternError, match="rewriting does not end") as caught:
        apply_patterns(program, [to_silu, from_silu])
    assert "to_silu" in str(caught.value) and "from_silu" in str(caught.value)
    verify(program)


def test_the_greater_benefit_wins():
    @pattern(benefit=2)
    def by_tanh(src, dst, x):
        return {src.sigmoid(x): dst.scale(dst.tanh(dst.scale(x, scale=0.5)), scale=0.5, bias=0.5)}

    assert count(rewritten(build(lambda x, a, b: swish(x), **SQUARES), to_silu, by_tanh), "silu") == 0


def with_regions(body):
    text = f"""func.func @main() {{
      %x = pd_op.data(name = "x", shape = [4, 4], dtype = float32) : T
      %a = pd_op.data(name = "a", shape = [4, 4], dtype = float32) : T
      %b = pd_op.data(name = "b", shape = [4, 4], dtype = float32) : T
      %yes = pd_op.full(shape = [], value = 1.0, dtype = bool) : tensor<i1>
      %no = pd_op.logical_not(%yes) : tensor<i1>
      {body}
      pd_op.fetch(%out, name = "out")
      func.return
    }}"""
    return parse(text.replace(": T", ": tensor<4x4xf32>"))


def test_patterns_fire_inside_while_and_if():
    program = with_regions("""
      %out = pd_op.while(%yes, %x) {
      ^bb0(%h: T):
        %0 = pd_op.sigmoid(%h) : T
        %1 = pd_op.multiply(%0, %h) : T
        %2 = pd_op.if(%yes) {
          %3 = pd_op.sigmoid(%1) : T
          %4 = pd_op.multiply(%1, %3) : T
          pd_op.yield(%4)
        } else {
          pd_op.yield(%1)
        } : T
        pd_op.yield(%no, %2)
      } : T""")
    assert names(rewritten(program, to_silu))[2:] == ["silu", "silu"]


def test_a_match_does_not_reach_into_a_loop():
    program = with_regions("""
      %0 = pd_op.sigmoid(%x) : T
      %out = pd_op.while(%yes, %a) {
      ^bb0(%h: T):
        %1 = pd_op.multiply(%x, %0) : T
        pd_op.yield(%no, %1)
      } : T""")
    refused(program, to_silu)


@pytest.mark.parametrize("operand", ["%b", "%1"])
def test_an_if_that_reads_a_replaced_value_moves_whole_or_blocks_the_match(operand):
    program = with_regions(f"""
      %0 = pd_op.matmul(%x, %a) : T
      %1 = pd_op.if(%yes) {{
        %2 = pd_op.tanh(%0) : T
        pd_op.yield(%2)
      }} else {{
        pd_op.yield(%x)
      }} : T
      %3 = pd_op.sin({operand}) : T
      %4 = pd_op.matmul(%x, %3) : T
      %out = pd_op.add(%1, %4) : T""")
    if operand == "%1":
        assert "would make a cycle" in refused(program, sibling_products)
    else:
        assert names(rewritten(program, sibling_products))[-3:] == ["split_with_num", "tanh", "add"]


EXAMPLE = ROOT / "examples/custom_pattern.py"


def test_the_example_proves_itself_and_is_the_one_in_the_manual(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert re.fullmatch(r"Proof\(instances=20, with_backward=[1-9]\d?\)\n", capsys.readouterr().out)
    assert EXAMPLE.read_text() in (ROOT / "docs/adding-a-pattern.md").read_text()


def test_the_example_fuses_a_training_step_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr("pirkit.passes.registry._registered", {})
    model, out = Model("llama_adamw"), tmp_path / "step.mlir"
    done = command("pirkit-opt", model.folder / "model.json", "--load", EXAMPLE, "-p", "gated_silu", "-o", out)
    assert done.returncode == 0, done.stderr
    program = load(out)
    assert [count(program, name) for name in ("swiglu", "swiglu_grad", "silu", "silu_grad")] == [4, 4, 0, 0]
    model.verify(program)


def test_the_example_leaves_a_broadcast_alone():
    gated_silu = runpy.run_path(str(EXAMPLE))["gated_silu"]
    program = build(lambda x, y: pd.silu(x) * y, x=floats(3, 4), y=np.ones((1, 4), "float32"))
    assert "up is 1x4, expected [... n]" in refused(program, gated_silu)


def test_patterns_apply_to_a_program_a_module_or_a_path(tmp_path):
    with pir.program_guard(pir.Program()) as program:
        x, a, b = (pir.data(name, [4, 4], "float32") for name in "xab")
        pir.fetch(x @ a + x @ b, "out")
    path = tmp_path / "program.mlir"
    path.write_text(before := print_mlir(program.module))
    module = parse(before)

    read = apply_patterns(path, [sibling_products]).program
    assert apply_patterns(module, [sibling_products]).program is module
    assert apply_patterns(program, [sibling_products]).program is program
    for rewritten_module in (read.module, module, program.module):
        assert names(rewritten_module) == ["concat", "matmul", "split_with_num", "add"]
    assert path.read_text() == before
    verify(program)
    verify(path)
    with pytest.raises(PirkitError, match="expected a pirkit.pir.Program, an xDSL module or a path, not a int"):
        apply_patterns(3, [sibling_products])
