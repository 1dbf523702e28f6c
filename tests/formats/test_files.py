"""Programs and weights in the forms in which users have them."""

import importlib.util
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from pirkit.dialects import PirkitError, PirkitWarning, pd
from pirkit.dialects.dist.program import mesh_of
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.dialects.types import to_dtype
from pirkit.formats import load, load_weights, parse, save
from pirkit.formats.mlir.text import print_mlir
from pirkit.formats.weights.tensors import write_npz, write_pdiparams
from pirkit.runtime import run
from sample_files import printed, safetensors
from support import ENV, Model, apply, assert_same, build, command, count, floats, from_paddle, in_paddle

MLP, FLOW = Model("mlp"), Model("control_flow")
LEGACY = """
import sys, paddle
paddle.enable_static()
weights = [paddle.static.create_parameter([3, 2], "float32", name=name) for name in ("unused", "w")]
x, program = paddle.static.data("x", [4, 3], "float32"), paddle.static.default_main_program()
y = program.global_block().create_var(name="y", shape=[4, 2], dtype="float32")
program.global_block().append_op(type="matmul_v2", inputs={"X": x, "Y": weights[1]}, outputs={"Out": y})
paddle.static.io.prepend_feed_ops(program, ["x"])
paddle.static.io.append_fetch_ops(program, [y.name])
open(sys.argv[1], "wb").write(program.desc.serialize_to_string())
"""


def ops_of(document):
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def as_json(program, folder):
    save(program, folder / "written.json")
    return json.loads((folder / "written.json").read_text())


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("    ", "\t").replace("\n", "  \n\n").encode(),
    ],
)
@pytest.mark.parametrize("form", ["json", "pir", "mlir"])
def test_editors_change_nothing(tmp_path, form, resave):
    text = print_mlir(FLOW.load()) if form == "mlir" else (FLOW.folder / f"model.{form}").read_text()
    (tmp_path / "saved").write_bytes(resave(json.dumps(json.loads(text), indent=4) if form == "json" else text))
    assert print_mlir(load(tmp_path / "saved")) == print_mlir(parse(text))


@pytest.mark.parametrize("opening", ["", "[INFO] starting\n", '{"level": "info"}\n'])
def test_the_first_program_in_a_log(opening):
    text, noise = (FLOW.folder / "model.pir").read_text(), "I0102 03:04:05.678 99 executor.cc:60] busy {\n"
    lines = text.splitlines(keepends=True)
    log = f"{opening}{noise}IR before lowering = {''.join([*lines[:3], noise, *lines[3:]])}{noise}{text[:300]}"
    assert print_mlir(parse(log)) == print_mlir(parse(text))


def test_text_around_json_is_named():
    with pytest.raises(PirkitError, match="^pasted:2: Paddle's JSON starts here"):
        parse(f"```json\n{(MLP.folder / 'model.json').read_text()}\n```", "pasted")


def test_names_are_printed_in_any_locale(tmp_path):
    save(build(lambda größe: größe, größe=floats(1)), tmp_path / "p.json")
    environment = {**ENV, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(["pirkit-opt", tmp_path / "p.json"], env=environment, capture_output=True)
    assert 'name = "größe"' in done.stdout.decode()


def test_printed_text_warns_of_lost_digits():
    text = '{\n(%0) = "pd_op.full" () {dtype:float64,shape:[1],value:0.333333} : () -> tensor<1xf64>\n}'
    with pytest.warns(PirkitWarning, match=":2: 0.333333 may be rounded"):
        parse(text)


def test_a_folder_or_a_prefix_stands_for_the_file(tmp_path):
    for suffix in (".json", ".pdiparams"):
        shutil.copy(MLP.folder / f"model{suffix}", tmp_path / f"net.v2{suffix}")
    (tmp_path / "config.json").write_text('{"hidden": 4}')
    for path in (tmp_path, tmp_path / "net.v2"):
        assert (
            command("pirkit-run", path, "--inputs", MLP.folder / "inputs.npz", "-o", tmp_path / "o.npz").returncode == 0
        )
        MLP.compare(dict(np.load(tmp_path / "o.npz")))
    assert command("pirkit-opt", tmp_path, "-o", tmp_path / "copy.json").returncode == 0
    assert (tmp_path / "copy.pdiparams").read_bytes() == MLP.weights.read_bytes()
    assert "several programs (copy.json, net.v2.json)" in command("pirkit-opt", tmp_path).stderr
    (tmp_path / "empty").mkdir()
    assert "holds no program" in command("pirkit-opt", tmp_path / "empty").stderr


def test_older_versions_have_narrower_and_fewer_attributes(tmp_path):
    def model(paddle, x):
        pooled = paddle.nn.functional.avg_pool2d(paddle.nn.functional.leaky_relu(x, 0.25), 2)
        return paddle.kthvalue(paddle.repeat_interleave(paddle.nn.functional.softplus(pooled), 2, axis=1), 2)[0]

    inputs = {"x": floats(1, 2, 4, 4)}
    program, expected = from_paddle(model, **inputs)
    current = as_json(program, tmp_path)
    document = json.loads(json.dumps(current).replace('"0.a_i64"', '"0.a_i32"').replace('"0.a_f64"', '"0.a_f32"'))
    for op in ops_of(document):
        op["A"] = [entry for entry in op["A"] if entry["N"] != "output_size"]
    for version in (1, 2, 3):
        document["base_code"]["version"] = version
        old = parse(json.dumps(document))
        assert_same(run(old, inputs).outputs, expected)
        assert as_json(old, tmp_path) == current
    document["base_code"]["version"] = 5
    with pytest.warns(PirkitWarning, match="version 5 is newer"):
        parse(json.dumps(document))


def test_a_legacy_program_opens_through_paddle(tmp_path, monkeypatch):
    script = [sys.executable, "-c", LEGACY, tmp_path / "m.pdmodel"]
    subprocess.run(script, env={**os.environ, "FLAGS_enable_pir_api": "0"}, check=True, capture_output=True)
    data = (tmp_path / "m.pdmodel").read_bytes()
    state = {"unused": floats(3, 2, seed=1), "w": floats(3, 2)}
    (tmp_path / "m.pdiparams").write_bytes(write_pdiparams(state))
    program = parse(print_mlir(load(tmp_path / "m")))
    outputs = run(program, {"x": floats(4, 3)}, load_weights(tmp_path / "m.pdiparams", program)).outputs
    assert_same(outputs, {"y": floats(4, 3) @ state["w"]})
    (tmp_path / "cut.pdmodel").write_bytes(data[:-40])
    with pytest.raises(PirkitError, match="cut.pdmodel: Paddle cannot translate"):
        load(tmp_path / "cut.pdmodel")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PirkitError, match=r"legacy format.*pip install 'pirkit\[paddle\]'"):
        load(tmp_path / "m.pdmodel")


def distributed(type, mapping, sizes=(2, 2), processes=(0, 1, 2, 3)):
    mesh = {"#": "4.a_process_mesh", "D": [sizes, processes, ["dp", "mp"][: len(sizes)]]}
    return {"#": "4.t_dist_dtensor", "D": [type, {"#": "4.a_tensor_dist", "D": [mesh, mapping, []]}, []]}


def test_paddles_annotation_of_a_parameter_follows_its_updates():
    model = Model("mlp_sgd")
    document = json.loads((model.folder / "model.json").read_text())
    ops = ops_of(document)
    index, weight = next((i, op) for i, op in enumerate(ops) if op["#"] == "p" and len(op["O"]["TT"]["D"][1]) == 2)
    for operand in (operand for op in ops for operand in op.get("I", ()) if operand["%"] == weight["O"]["%"]):
        operand["%"] = 9999
    result = {"%": 9999, "TT": distributed(weight["O"]["TT"], [-1, 1])}
    ops.insert(index + 1, {"#": "dist_op.shard_tensor", "A": [], "I": [{"%": weight["O"]["%"]}], "O": [result]})
    lowered = apply(parse(json.dumps(document)), "spmd-propagate,spmd-lower")
    assert str(interface(main_function(lowered)).writes[weight["A"][3]].placement) == "[_, mp]"
    assert len(model.verify(lowered)) == 4


def test_paddles_printed_annotations_are_a_plan():
    program, x = parse(printed()), floats(4, 6)
    assert str(mesh_of(main_function(program))) == "<d0 = 2, d1 = 3>"
    assert [str(op["placement"]) for op in program.walk() if op.name.startswith("dist.")] == ["[d0, _]", "[_, d0]"]
    assert_same(run(apply(program), {"x": x}).outputs, {"y": x})
    with pytest.raises(PirkitError, match=r":2: pd_op.data: dims_mapping \[2, -1\] does not fit"):
        parse(printed(first="[2,-1]"))


@pytest.mark.parametrize(
    ("mesh", "holders"),
    [
        ("mesh_shape:[3],process_ids:[3,4,5]", 3),
        ("mesh_shape:[6],process_ids:[0,1,2,3,4,5]", 6),
        ("mesh_shape:[3,2],process_ids:[0,3,1,4,2,5]", 6),
        ("mesh_shape:[2,3],process_ids:[6,7,8,9,10,11]", 6),
    ],
)
def test_a_value_moves_to_another_of_paddles_meshes(mesh, holders):
    lowered, x = apply(parse(printed(mesh=mesh))), floats(4, 6)
    function = main_function(lowered)
    fetch, ranks = interface(function).fetches["y"], mesh_of(function)
    assert sum(fetch.is_on(ranks, rank) for rank in range(ranks.size)) == holders
    assert ranks.ways(fetch.placement.dims[1]) == int(mesh[12])
    assert_same(run(lowered, {"x": x}).outputs, {"y": x})


def test_a_mesh_that_cuts_across_another_is_dropped_with_a_warning():
    with pytest.warns(PirkitWarning, match=r"<d0 = 3, d1 = 2> of processes .* so its placements are dropped"):
        assert count(parse(printed(mesh="mesh_shape:[3,2],process_ids:[0,1,2,3,4,5]")), "dist.reshard") == 0


def test_a_program_that_paddle_partitioned_opens_but_does_not_run():
    with pytest.warns(PirkitWarning, match="Paddle has partitioned this program"):
        program = parse(printed(last="pd_op.all_gather", more="nranks:2,ring_id:5,"))
    with pytest.raises(PirkitError, match="all_gather"):
        run(program, {"x": floats(4, 6)})


def test_an_unknown_op_is_written_back_intact(tmp_path):
    inputs = {"x": floats(2, 3), "y": floats(2, 3, seed=1)}
    program, expected = from_paddle(lambda p, x, y: tuple(p.split(p.concat([x, y], 1), [2, 4], 1)), **inputs)
    text = json.dumps(as_json(program, tmp_path)).replace("1.concat", "1.joined").replace("1.split", "1.parted")
    with pytest.warns(PirkitWarning, match="is unknown"):
        unknown = apply(parse(text), "canonicalize,cse,dce")
    with pytest.raises(PirkitError, match="pd_op.joined: there is no kernel"):
        run(unknown, inputs)
    restored = json.dumps(as_json(unknown, tmp_path)).replace("1.joined", "1.concat").replace("1.parted", "1.split")
    assert_same(in_paddle(parse(restored), inputs), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_numbers_survive_every_form_to_the_bit(tmp_path, dtype):
    numbers = [np.nan, np.inf, -np.inf, -0.0, 0.1, 1 / 3, 1e-45, 5e-324, 3.4028234663852886e38, 1e22, 2.0**53 - 1]

    def constants(x):
        fills = [pd.full(shape=[1], value=number, dtype=dtype) for number in numbers]
        scaled = [pd.scale(x, scale=number) for number in numbers] + [pd.scale(x, bias=number) for number in numbers]
        return [*fills, *scaled, pd.assign_value(shape=[len(numbers)], dtype=dtype, values=numbers)]

    inputs = {"x": np.ones(1, dtype)}
    program = build(constants, **inputs)
    want = run(program, inputs).outputs
    assert want["out5"] == np.array(1 / 3, dtype) and np.signbit(want["out3"])
    save(program, tmp_path / "p.json")
    for copy in (parse(print_mlir(program)), parse(print_mlir(program, generic=True)), load(tmp_path / "p.json")):
        got = run(copy, inputs).outputs
        assert {name: x.tobytes() for name, x in got.items()} == {name: x.tobytes() for name, x in want.items()}
    for name, x in in_paddle(program, inputs).items():
        np.testing.assert_allclose(x, want[name], rtol=0, atol=1e-44, err_msg=name)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_weights_from_a_pickle(tmp_path, protocol):
    program = MLP.load()
    weights = load_weights(MLP.weights, program)
    layers = {f"layer{i}": np.asfortranarray(x) if i % 2 else x.astype(">f4") for i, x in enumerate(weights.values())}
    extras = {"StructuredToParameterName@@": dict(zip(layers, weights)), "step": np.float32(3), "none": np.zeros(0)}
    (tmp_path / "w").write_bytes(pickle.dumps(layers | extras, protocol))
    got = load_weights(tmp_path / "w", program)
    assert_same({name: got[name] for name in weights}, weights, 0)


def test_a_checkpoint_that_paddle_saved(tmp_path):
    import paddle

    model = Model("mlp_adam")
    program, state = model.load(), dict(np.load(model.weights))
    parameters = {
        name for name, variable in interface(main_function(program)).state.items() if variable.op.name != "pd_op.data"
    }
    paddle.disable_static()
    for suffix, names in ((".pdparams", parameters), (".pdopt", state.keys() - parameters)):
        paddle.save({name: paddle.to_tensor(state[name]) for name in names}, str(tmp_path / f"m{suffix}"))
    got = load_weights(tmp_path / "m.pdparams", program)
    assert_same({name: got[name] for name in state}, state, 0)


def test_weights_from_safetensors(tmp_path):
    tensors = {
        "w": floats(2, 3),
        "ü": floats(4).astype(to_dtype("bfloat16")),
        "step": np.array(7),
        "none": floats(0, 2),
    }
    (tmp_path / "w").write_bytes(safetensors(tensors))
    assert_same(load_weights(tmp_path / "w", MLP.load()), tensors, 0)
    (tmp_path / "w").write_bytes(safetensors(tensors)[:-3])
    with pytest.raises(PirkitError, match="w: this .safetensors file is cut short or damaged"):
        load_weights(tmp_path / "w", MLP.load())
    (tmp_path / "w").write_bytes(safetensors({"q": np.zeros(2, "float8_e5m2")}))
    with pytest.raises(PirkitError, match="w: cannot read parameter 'q' of dtype F8_E5M2"):
        load_weights(tmp_path / "w", MLP.load())


def test_safetensors_from_a_pipe():
    tensors, (reading, writing) = {"w": floats(2, 3)}, os.pipe()
    os.write(writing, safetensors(tensors))
    os.close(writing)
    assert_same(load_weights(f"/dev/fd/{reading}", MLP.load()), tensors, 0)
    os.close(reading)


def test_damaged_weights_name_the_file_and_the_parameter(tmp_path):
    program, data = MLP.load(), MLP.weights.read_bytes()
    last = max(interface(main_function(program)).state)
    for content, cause in [
        (data[:-100], f"cannot read parameter '{last}'.* 100 bytes too soon"),
        (data + data, "holds more than the program's"),
        (Model("gpt").weights.read_bytes(), "parameter .* here, but .* in the program"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        (tmp_path / "w.pdiparams").write_bytes(content)
        with pytest.raises(PirkitError, match=f"w.pdiparams: .*{cause}"):
            load_weights(tmp_path / "w.pdiparams", program)


def test_weights_execute_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "w.pdparams").write_bytes(pickle.dumps({"w": Trap()}))
    np.savez(tmp_path / "w.npz", w=np.array([Trap()]))
    for name in ("w.pdparams", "w.npz"):
        with pytest.raises(PirkitError, match="plain array"):
            load_weights(tmp_path / name, MLP.load())
    assert not (tmp_path / "sprung").exists()


def test_a_huge_tensor_is_refused_before_it_is_allocated(tmp_path):
    save(build(lambda x: x + pd.sum(pd.full(shape=[1 << 22, 1 << 22], value=1)), x=floats(1)), tmp_path / "p.json")
    np.savez(tmp_path / "in.npz", x=floats(1))
    for arguments in (["pirkit-run", "--inputs", tmp_path / "in.npz"], ["pirkit-opt", "-p", "canonicalize", "--check"]):
        done = command(*arguments, tmp_path / "p.json")
        assert done.returncode == 1 and "pd_op.full: tensor<4194304x4194304xf32> takes 65,536.0 GiB" in done.stderr
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with pytest.raises(PirkitError, match="'w'.* declares 1099511627776 float32"):
        load_weights(tmp_path / "w.npz", MLP.load())


def nested_ifs(depth):
    lines = ['%c = pd_op.data(name = "c", shape = [], dtype = bool) : tensor<i1>']
    lines += ["pd_op.if(%c) {"] * depth + ["pd_op.yield()\n} else {\npd_op.yield()\n}"] * depth
    return "func.func @main() {\n" + "\n".join(lines) + "\nfunc.return\n}"


def test_nesting_up_to_the_limit_is_read_and_written(tmp_path):
    assert count(parse(json.dumps(as_json(parse(nested_ifs(64)), tmp_path))), "if") == 64


@pytest.mark.parametrize(
    "text",
    [nested_ifs(70), "[" * 200_000, '"a.b"() ({' * 50_000, '{\n(%0) = "pd_op.full" () {shape:' + "[" * 50_000],
    ids=lambda text: text[:10],
)
def test_deeper_nesting_is_refused(text):
    with pytest.raises(PirkitError, match="^deep.*(nest|no op)"):
        parse(text, "deep")


def test_too_large_a_program_is_refused(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate((1 << 30) + 1)
    with pytest.raises(PirkitError, match="big.json: the file is larger than the limit of 1.0 GiB"):
        load(tmp_path / "big.json")


@pytest.mark.parametrize("name", ["w.pdiparams", "w.safetensors", "w.npz"])
def test_bfloat16_weights_are_read_by_a_process_that_has_met_none(tmp_path, name):
    tensors = {"w": np.array([1.5, -2], "bfloat16")}
    writer = {"w.pdiparams": write_pdiparams, "w.safetensors": safetensors, "w.npz": write_npz}[name]
    (tmp_path / name).write_bytes(writer(tensors))
    save(build(lambda: pd.parameter(name="w", shape=[2], dtype="float32") * 2.0), tmp_path / "m.mlir")
    arguments = ["pirkit-run", "m.mlir", "--params", name, "-o", "out.npz"]
    done = subprocess.run(arguments, cwd=tmp_path, env=ENV, capture_output=True, text=True)
    if name == "w.pdiparams":  # it has no names, so only its types show that it is the program's
        assert done.stderr.startswith("pirkit-run: error:") and "bfloat16" in done.stderr
    else:
        assert np.load(tmp_path / "out.npz")["out0"].tolist() == [3, -4]


@pytest.mark.parametrize("dynamic", [(), ("x",)])
def test_a_where_that_broadcasts_is_spelled_out_for_paddle(dynamic):
    def step(mask, x, y):
        return pd.where(mask, x, y), *pd.where_grad(mask, x, y, pd.where(mask, x, y))

    inputs = {"mask": floats(4) > 0, "x": floats(2, 3, 1), "y": floats(1, 4)}
    program = build(step, dynamic, **inputs)
    assert_same(in_paddle(program, inputs), run(program, inputs).outputs)


def test_lines_that_differ_only_in_a_name_keep_their_own():
    lines = [
        f'%{name} = pd_op.data(name = "{name}", shape = [2], dtype = float32, persistable = true{start})'
        for name, start in (("a", ""), ("b", ""), ("c", ', initial_from = "a"'), ("d", ', initial_from = "b"'))
    ]
    body = "".join(f"    {line} : tensor<2xf32>\n" for line in lines)
    state = interface(main_function(parse(f"func.func @main() {{\n{body}    func.return\n}}"))).state
    assert {name: found.op["initial_from"] for name, found in state.items()} == {"a": "", "b": "", "c": "a", "d": "b"}
