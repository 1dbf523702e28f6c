"""Programs as objects: walking, editing, copying, files, and misuse."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import PirkitError, ShapeError
from pirkit.dialects.ir.program import main_function
from pirkit.formats import Plan
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import PassManager
from pirkit.passes.planning import passes_of
from pirkit.pir import ops
from pirkit.runtime import run
from pirkit.spmd import annotate
from support import Model, assert_same, floats, paddle_loads
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.parser import Parser

MLP, FLOW, TRAINING = Model("mlp"), Model("control_flow"), Model("llama_adamw")
X = floats(2, 4)


def small():
    with pir.program_guard(pir.Program()) as program:
        x = pir.data("x", [2, 4])
        hidden = x @ pir.parameter("w", floats(4, 4))
        pir.fetch(ops.relu(hidden) + hidden, "y")
    return program, hidden


def names(program):
    return [op.name().removeprefix("pd_op.") for op in program.global_block().ops]


def find(program, name):
    return program.global_block().ops[names(program).index(name)]


def outputs(program, **inputs):
    program.verify()
    return run(program.module, inputs or {"x": X}, program.weights).outputs


def test_walking_gives_what_paddle_gives():
    def summary(op):
        tensors = [*op.operands_source(), *op.results()]
        shapes = [list(x.shape) if x.initialized() else None for x in tensors]
        readers = sorted(reader.name() for reader in op.result(0).all_used_ops())
        return op.name(), shapes, readers, op.get_input_names(), op.op_role, op.chunk_id, op.result(0).persistable

    with pir.program_guard(pir.Program()) as ours:
        x = pir.data("x", [-1, 4])
        pir.set_op_role(1)
        pir.set_chunk_id(3)
        hidden = x.matmul(pir.parameter("w", [4, 4]), transpose_y=True)
        pir.set_op_role(-1)
        pir.set_chunk_id(-1)
        ops.layer_norm(hidden + hidden, None, pir.parameter("b", [4]))
    theirs = paddle_loads(ours.module)
    pairs = list(zip(ours.global_block().ops, theirs.global_block().ops, strict=True))
    assert [a.name() for a, _ in pairs] == [b.name() for _, b in pairs]
    assert [summary(a) for a, _ in pairs[3:]] == [summary(b) for _, b in pairs[3:]]
    assert pairs[3][0].attrs().items() <= pairs[3][1].attrs().items()
    assert pairs[1][0].attrs()["parameter_name"] == pairs[1][1].attrs()["parameter_name"] == "w"
    assert ours.num_ops() == theirs.num_ops() and pairs[1][0].result(0).persistable


def test_objects_are_the_live_ir():
    program, hidden = small()
    assert pir.Program.from_module(program.module) is program is hidden.program
    assert pir.Value(hidden.ssa) is hidden and {hidden: 1}[find(program, "matmul").result(0)] == 1
    relu = find(program, "relu").op
    relu.results[0].replace_all_uses_with(hidden.ssa)
    relu.parent.erase_op(relu)
    assert [op.name() for op in hidden.all_used_ops()] == ["pd_op.add"] * 2
    assert_same(outputs(program), {"y": 2 * X @ floats(4, 4)})


def test_an_op_is_replaced_at_the_insertion_point():
    program, hidden = small()
    relu = find(program, "relu")
    with pir.program_guard(program):
        pir.set_insertion_point(relu)
        relu.replace_all_uses_with([ops.tanh(hidden)])
        relu.erase()
        find(program, "add").operand(1).set_source(-hidden)
    assert names(program)[3:] == ["tanh", "scale", "add", "fetch"]
    assert_same(outputs(program), {"y": np.tanh(X @ floats(4, 4)) - X @ floats(4, 4)})


def test_insertion_points():
    program, hidden = small()
    with pir.program_guard(program):
        pir.set_insertion_point_after(hidden.get_defining_op())
        ops.sin(hidden), ops.cos(hidden)
        saved = pir.get_current_insertion_point()
        pir.reset_insertion_point_to_start()
        pir.constant(1.0)
        pir.reset_insertion_point_to_end()
        ops.exp(hidden)
        pir.set_insertion_point(saved)
        ops.tan(hidden)
        pir.set_insertion_point_to_block_end(program.global_block())
        ops.log(hidden)
    assert " ".join(names(program)) == "full data builtin.parameter matmul sin cos tan relu add fetch exp log"
    program.global_block().move_op(find(program, "log"), 4)
    find(program, "exp").move_before(find(program, "sin"))
    assert names(program)[4:7] == ["log", "exp", "sin"] and pir.default_main_program() is not program
    program.global_block().move_op_to_block_end(find(program, "matmul"))
    with pytest.raises(PirkitError, match=r"test_objects.py:\d+:1: pd_op.log: operand 0 is used before"):
        program.verify()


def test_marks_go_on_new_ops():
    with pir.program_guard(pir.Program()):
        x = pir.data("x", [2])
        pir.set_op_role(2), pir.set_chunk_id(1), pir.set_comp_op_name("pd_op.gelu")
        assert (pir.get_op_role(), pir.get_chunk_id(), pir.get_comp_op_name()) == (2, 1, "pd_op.gelu")
        marked = x.exp().get_defining_op()
        pir.set_op_role(-1), pir.set_chunk_id(-1), pir.set_comp_op_name("")
        assert marked.attrs() == {"op_role": 2, "chunk_id": 1, "comp_op_name": "pd_op.gelu"}
        assert x.exp().get_defining_op().attrs() == {}


def test_attributes_and_types_can_be_edited():
    program, hidden = small()
    matmul = hidden.get_defining_op()
    matmul.set_bool_attr("transpose_y", True)
    matmul.set_int_array_attr("note", [1, 2])
    assert matmul.attrs() == {"transpose_x": False, "transpose_y": True, "note": [1, 2]}
    for value in program.list_vars():
        if not value.persistable:
            value.set_type(pir.create_shaped_type(value.type(), [-1, 4]))
    want = floats(5, 4) @ floats(4, 4).T
    assert_same(outputs(program, x=floats(5, 4)), {"y": np.maximum(want, 0) + want})
    with pytest.raises(ShapeError, match="transpose_y cannot be 'yes'"):
        matmul.set_attr("transpose_y", "yes")


def test_a_clone_is_independent_and_mapped():
    (program, hidden), mapping = small(), pir.IrMapping()
    other = program.clone(mapping)
    assert mapping.size() == len(program.list_vars()) and mapping.look_up(hidden).program is other
    other.set_state_dict({"w": np.eye(4, dtype="float32")})
    assert_same(outputs(other), {"y": np.maximum(X, 0) + X})
    assert_same(outputs(copy.deepcopy(program)), outputs(small()[0]))
    with pytest.raises(pir.NotFoundError):
        mapping.look_up(mapping.look_up(hidden))


def test_ops_with_regions_are_cloned_into_another_program():
    source, mapping = pir.load(FLOW.folder), pir.IrMapping()
    with pir.program_guard(pir.Program()) as target:
        for op in source.global_block().ops:
            op.clone(mapping, pir.CloneOptions(True, True, True))
    assert target.num_blocks == source.num_blocks > 1 and target.num_ops() == source.num_ops()
    target.verify()
    FLOW.verify(target.module)
    loop = next(op for op in target.global_block().ops if op.num_regions())
    with loop.blocks()[0] as block:
        assert pir.constant(1).block is block and block.back().name() == "cf.yield" and block.parent_op is loop
        with pytest.raises(pir.EditError, match="inside a region"):
            pir.fetch(pir.constant(1))
        with pytest.raises(pir.EditError, match="without its regions"):
            loop.clone(pir.IrMapping(), pir.CloneOptions(False, True, False))


def test_fake_values():
    fake = pir.fake_value()
    assert pir.is_fake_value(fake) and fake.get_defining_op() is None and pir.get_fake_value_name() == "Fake_var"
    with pir.program_guard(pir.Program()):
        x = pir.data("x", [2, 4])
        norm = ops.layer_norm(x, fake, fake)[0].get_defining_op()
        assert list(map(pir.is_fake_value, norm.operands_source())) == [False, True, True]
        for misuse in (lambda: x + fake, lambda: ops.relu(fake), lambda: fake.shape):
            with pytest.raises(ShapeError):
                misuse()


def test_an_erased_op_raises():
    program, hidden = small()
    with pytest.raises(pir.EditError, match="pd_op.matmul cannot be erased: its result 0 is read by .*pd_op.add"):
        hidden.get_defining_op().erase()
    with pir.program_guard(program):
        spare = hidden.exp()
        op, use = spare.get_defining_op(), spare.get_defining_op().operand(0)
        op.erase()
        misuses = [op.name, op.erase, op.results, op.clone, use.source, lambda: spare.shape, lambda: spare + 1]
        misuses += [lambda: ops.relu(spare), lambda: hidden.replace_all_uses_with(spare)]
        for misuse in [*misuses, lambda: pir.set_insertion_point(op)]:
            with pytest.raises(pir.ErasedError, match=r"test_objects.py:\d+: .*pd_op.exp.* was erased"):
                misuse()


def test_objects_that_a_pass_replaced_raise_and_the_program_goes_on():
    program, hidden = small()
    block, plan = program.global_block(), Plan.of({"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}})
    with pir.program_guard(program):
        annotate(main_function(program.module), plan)
        PassManager(passes_of(plan, program.module)).apply(program.module)
        for misuse in (lambda: block.ops, lambda: hidden.shape, hidden.exp):
            with pytest.raises(pir.ErasedError, match="a pass has replaced"):
                misuse()
        assert program.get_input_value_by_name("x").exp().shape == [1, 4]
    assert_same(outputs(program), outputs(small()[0]))


def test_a_value_of_another_program_raises():
    (program, hidden), (_, foreign) = small(), small()
    before, add = str(program), find(program, "add")
    with pir.program_guard(program):
        misuses = [lambda: hidden + foreign, lambda: ops.concat([hidden, foreign]), lambda: pir.fetch(foreign)]
        misuses += [lambda: hidden.replace_all_uses_with(foreign), lambda: add.operand(0).set_source(foreign)]
        misuses += [foreign.get_defining_op().clone, lambda: foreign.get_defining_op().move_before(add)]
        for misuse in [*misuses, lambda: ops.scale(hidden, foreign), lambda: hidden[foreign]]:
            with pytest.raises(pir.ForeignValueError, match=r"test_objects.py:\d+: .*another program"):
                misuse()
    assert str(program) == before


@pytest.mark.parametrize("name", ["copy.json", "copy.mlir"])
def test_weights_travel_with_a_program(tmp_path, name):
    program = pir.load(MLP.folder / "model.json")
    with pir.program_guard(program):
        pir.fetch(pir.parameter("added", [3]), "added")
    pir.save(program, tmp_path / name)
    again = pir.load(tmp_path / name)
    assert_same(again.weights, program.weights, 0)
    MLP.compare(outputs(again, **MLP.inputs()))
    del again.weights["added"]
    with pytest.raises(PirkitError, match="the weights have no 'added'"):
        pir.save(again, tmp_path / f"partial_{name}")
    assert not list(tmp_path.glob("partial*"))


def test_a_training_step_has_paddles_names():
    program = pir.load(TRAINING.folder / "model.json", TRAINING.weights)
    update = find(program, "adamw_")
    assert update.operand_source(0).is_parameter and pir.value_is_persistable(update.result(0))
    assert not pir.value_is_persistable(update.operand_source(1))
    assert program.state_dict().keys() == program.weights.keys()


def test_another_compilers_context_reads_a_program():
    context, program = Context(), small()[0]
    context.load_dialect(Builtin), context.load_dialect(Func)
    pir.register_paddle_dialect(context), pir.register_dist_dialect(context), pir.register_paddle_dialect(context)
    module = Parser(context, print_mlir(program.module)).parse_module()
    assert_same(outputs(pir.Program.from_module(module, program.weights)), outputs(program))


LEGACY = """
import sys, paddle
paddle.enable_static()
program = paddle.static.default_main_program()
x, block = paddle.static.data("x", [2, 4], "float32"), program.global_block()
left, right = (block.create_var(name=name, shape=[2, 2], dtype="float32") for name in "ab")
block.append_op(type="split", inputs={"X": x}, outputs={"Out": [left, right]}, attrs={"axis": 1, "num": 2})
block.append_op(type="relu", inputs={"X": left}, outputs={"Out": left})
open(sys.argv[1], "wb").write(program.desc.serialize_to_string())
block.desc.append_op().set_type("frobnicate")
open(sys.argv[2], "wb").write(program.desc.serialize_to_string())
"""


@pytest.mark.sweep
def test_legacy_programs(tmp_path):
    good, bad = tmp_path / "good.pdmodel", tmp_path / "bad.pdmodel"
    environment = {**os.environ, "FLAGS_enable_pir_api": "0"}
    subprocess.run([sys.executable, "-c", LEGACY, good, bad], env=environment, check=True, capture_output=True)
    program, values = pir.translate_to_pir_with_param_map(good)
    assert names(program) == names(pir.translate_to_pir(good.read_bytes())) == ["data", "split_with_num", "relu"]
    with pir.program_guard(program):
        for value in (*values["a"], *values["b"]):
            pir.fetch(value)
    assert_same(outputs(program), {"out0": X[:, :2], "out1": np.maximum(X[:, :2], 0), "out2": X[:, 2:]})
    assert pir.check_unregistered_ops(bad) == ["frobnicate"]


def test_only_a_legacy_program_is_translated():
    for given in (MLP.folder / "model.json", b"text", pir.Program()):
        with pytest.raises(PirkitError, match="expected a legacy program"):
            pir.translate_to_pir(given)
