"""What the report explains, what it admits not to know, and its page."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.formats import parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.tools import compile_program
from support import ROOT, Model, build, command, floats

HOSTILE = "</script><script>alert('x')</script><!--\"&<img src=x>"


def weight(name, *shape):
    return pd.parameter(name=name, shape=shape, dtype="float32")


def two_layers(first="up.weight", last=lambda x: x):
    def step(x):
        return last(pd.relu(x @ weight(first, 8, 16) + weight("up.bias", 16)) @ weight("down.weight", 16, 8))

    return build(step, x=floats(4, 8))


def chain(report, value, axis):
    """The ops from a value back to the annotation, and who made that."""
    row, ops = report["values"][value], []
    while "value" in (origin := row["from"][axis]):
        ops.append((row["op"], origin["as"]))
        row = report["values"][origin["value"]]
    return ops, row["name"], origin["by"]


def port(report, name):
    return next(row for row in report["parameters"] if row["name"] == name)


def test_a_collective_has_its_reason_and_a_value_its_chain():
    report = compile_program(two_layers(), {"mesh": {"mp": 2}, "shard": {"up.weight": ["_", "mp"]}}).report
    (reduction,) = report["collectives"]
    (reason,) = reduction["reasons"]
    assert (reduction["kind"], reduction["bytes"], reduction["layer"]) == ("all_reduce", 4 * 8 * 4, "down")
    assert [reason[key] for key in ("what", "from", "to", "why")] == [
        "result of matmul",
        "[_, _] sum(mp)",
        "[_, _]",
        "to fetch out0",
    ]
    forward = [(op, "operand") for op in ("matmul", "relu", "add", "matmul")]
    assert chain(report, reason["value"], "mp") == (forward, "weight up.weight", "the plan")
    down = port(report, "down.weight")
    assert (down["placement"], down["local_shape"], down["set_by"]) == ("[mp, _]", "8x8", ["propagation"])
    assert chain(report, down["value"], "mp")[0] == [("parameter", "peer"), *forward[1:]]


def test_every_split_of_a_training_step_leads_back_to_who_asked_for_it():
    plan = {"mesh": {"pp": 2, "dp": 2, "mp": 2}, "pipeline": {}, "passes": {"auto_parallel_sharding": {"stage": 3}}}
    plan["shard"] = {"x": ["dp", "_"], "layers.*.up.weight": ["_", "mp"]}
    report = compile_program(Model("mlp_adam").load(), plan).report
    authors = set()
    for row in report["values"]:
        assert set(row["from"]) == set(re.findall("dp|mp|micro", row["placement"]))
        authors.update((axis, chain(report, row["id"], axis)[2]) for axis in row["from"])
    assert authors == {
        ("dp", "the plan"),
        ("mp", "the plan"),
        ("dp", "auto-parallel-sharding"),
        ("micro", "pipeline-micro-batches"),
    }
    assert port(report, "layers.0.up.weight")["set_by"] == ["auto-parallel-sharding", "the plan"]
    gathers = [row for row in report["collectives"] if row["kind"] == "all_gather"]
    assert gathers and not any(row["surprise"] for row in gathers), "a gather that was asked for is no surprise"


@pytest.mark.parametrize("pipeline", [None, "pipeline_scheduler_FThenB{num_micro_batches=2 pp_degree=1}"])
def test_a_bucket_keeps_the_reason_of_each_tensor(pipeline):
    plan = {"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}, "passes": {"fuse_all_reduce": {}}}
    report = compile_program(Model("mlp_sgd").load(), plan, passes=pipeline and f"{pipeline},fuse_all_reduce").report
    bucket = report["collectives"][0]
    gradients = {f"gradient of {row['name']}" for row in report["parameters"] if row["role"] == "parameter"}
    assert bucket["made_by"] == "fuse-all-reduce" and gradients <= {reason["what"] for reason in bucket["reasons"]}
    assert {r["layer"] for r in bucket["reasons"] if r["what"] == "gradient of head.weight"} == {"/MLP/Linear/"}


def test_surprises_come_first():
    def step(x, y, z):
        return x @ weight("w", 8, 4), pd.cumsum(y, axis=0), pd.sum(z, axis=[0])

    shard = dict.fromkeys("xyz", ["dp", "_"]) | {"w": ["dp", "_"]}
    program = build(step, x=floats(512, 8), y=floats(4, 2), z=floats(2, 999))
    report = compile_program(program, {"mesh": {"dp": 2}, "shard": shard}).report
    found = [(row["surprise"], row["reasons"][0]["what"]) for row in report["collectives"]]
    assert found == [("gathered weight", "weight w"), ("replicated fallback", "input y"), (None, "result of sum")]
    assert "for cumsum, which cannot take it split" in report.html()


def test_a_report_changes_nothing_in_the_program(tmp_path):
    folder, plan = Model("mlp_adam").folder, tmp_path / "plan.toml"
    plan.write_text('[mesh]\ndp = 2\n[shard]\nx = ["dp", "_"]\n[passes]\nfuse = {}\nfuse_all_reduce = {}')
    plain = command("pirkit-opt", folder, "--plan", plan).stdout
    assert (
        "all_reduce" in plain == command("pirkit-opt", folder, "--plan", plan, "--report", tmp_path / "r.html").stdout
    )


def test_dynamic_sizes_come_from_the_inputs(tmp_path):
    program = build(lambda x: pd.cumsum(x, axis=0), ["x"], x=floats(4, 2))
    plan = {"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}}
    report = compile_program(program, plan).report
    assert (
        report["collectives"][0]["bytes"] is None and "Give --inputs" in report["unknown"][0] and "≥" in report.html()
    )
    report = compile_program(program, plan, inputs={"x": (7, 2)}).report
    assert report["collectives"][0]["bytes"] == 4 * 2 * 4 and not report["unknown"]
    np.savez(tmp_path / "in.npz", x=floats(3, 5))
    page = tmp_path / "r.html"
    done = command("pirkit-opt", Model("mlp").folder, "--inputs", tmp_path / "in.npz", "--report", page)
    assert done.returncode == 1 and "in.npz: input 'x' is 3x5" in done.stderr and not page.exists()


def test_inputs_that_do_not_fit_each_other_are_refused():
    program = build(lambda x, y: x + y, ["x", "y"], x=floats(4), y=floats(4))
    with pytest.raises(PirkitError, match="pd_op.add: the sizes of the inputs do not fit: shapes 3 and 5"):
        compile_program(program, inputs={"x": (3,), "y": (5,)})
    with pytest.raises(PirkitError, match="input 'y' .* is missing"):
        compile_program(program, inputs={"x": (3,)})


def test_a_loop_is_counted_for_one_iteration():
    model = Model("control_flow")
    plan = {"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}}
    report = compile_program(model.load(), plan, inputs=model.inputs()).report
    (loop,) = report["ranks"][0]["loops"]
    assert 0 < loop["flops"] < report["totals"]["flops"] and "one iteration" in report["notes"][0]
    assert loop["sent"] == sum(row["sent"] for row in report["collectives"] if row["within"] == "loop")


def test_what_is_not_known_is_said():
    text = print_mlir(build(lambda x: pd.tanh(x), x=floats(4)))
    opaque = (
        '"pd_op.opaque"(%0) <{op_name = "mine.op", operand_layout = "t", result_layout = "t"}> : (tensor<4xf32>) ->'
    )
    programs = {
        "counted: mine.op": parse(text.replace("pd_op.tanh(%0) :", opaque)),
        "depend on data": build(lambda x: pd.nonzero(x), x=floats(4)),
        "one rank's program": build(lambda x: pd.all_reduce(x), x=floats(4)),
        "only the passes": parse("builtin.module {}"),
    }
    for words, program in programs.items():
        report = compile_program(program).report
        assert words in report["unknown"][0] and words.replace("'", "&#x27;") in report.html()


def test_a_parameter_server_job_is_not_passed_off_as_whole():
    report = compile_program(Model("ctr_adam").load(), {"ps": {"trainers": 2, "servers": 2, "mode": "sync"}}).report
    assert "parameter-server job" in report["unknown"][0] and report["totals"]["state_bytes"] == 0
    assert port(report, "embed.weight")["local_shape"] == "128x8" and "embed.weight" in report.html()


def test_the_json_keeps_what_each_pass_did(tmp_path):
    path = tmp_path / "r.json"
    assert not command("pirkit-opt", Model("gpt").folder, "-p", "fused_feedforward,fuse", "--report", path).stderr
    data = json.loads(path.read_text())
    assert data["version"] == 1 and list(data["passes"][0]) == ["name", "seconds", "applied", "notes", "near_misses"]
    assert "must end in .html or .json" in command("pirkit-opt", Model("gpt").folder, "--report", "r.txt").stderr


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def hostile_report():
    axis = f"{HOSTILE} axis"
    plan = {"mesh": {axis: 2, "pp": 2}, "shard": {HOSTILE: ["_", axis]}, "pipeline": {"axis": "pp"}}
    return compile_program(parse(print_mlir(two_layers(HOSTILE, pd.tanh)), f"{HOSTILE}.mlir"), plan).report


def test_names_stay_text_and_nothing_is_loaded():
    page = Elements(hostile_report().html())
    names = [name for name, _ in page.tags]
    assert (names.count("script"), names.count("svg"), names.count("img")) == (2, 2, 0)
    assert HOSTILE in page.text and f"{HOSTILE} axis" in page.text and f"{HOSTILE}.mlir" in page.text
    assert all("src" not in given and given.get("href", "#").startswith("#") for _, given in page.tags)


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_a_value_s_chain(tmp_path):
    report = hostile_report()
    report.save(tmp_path / "r.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [
        *flags.split(),
        "disable-sync",
        "dump-dom",
        f"user-data-dir={tmp_path}",
        *["no-sandbox"] * (not os.geteuid()),
    ]
    address = f"{(tmp_path / 'r.html').as_uri()}#value-{port(report, 'down.weight')['value']}"
    done = subprocess.run(
        ["chromium", *(f"--{flag}" for flag in flags), address], capture_output=True, text=True, timeout=120
    )
    shown = Elements(done.stdout.split('id="chain"')[1].split("</section>")[0])
    assert re.search(f"weight {re.escape(HOSTILE)}.*set by the plan.*relu.*down.weight.*read beside", shown.text)
    assert "img" not in dict(shown.tags)


def test_the_commands_start_without_the_report():
    script = "import sys, pirkit.tools.opt, pirkit.tools.run; assert 'pirkit.tools.report' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("layers", [8, pytest.param(80, marks=pytest.mark.sweep)])
def test_the_70b_example(layers, tmp_path, capsys):
    source = (ROOT / "examples/plan_llama_70b.py").read_text().replace("= 80,", f"= {layers},")
    example = {"__name__": "example"}
    exec(source, example)
    example["main"](tmp_path / "r.html")
    assert f"{'69.0' if layers == 80 else '7.4'}B parameters on 1,024 ranks" in capsys.readouterr().out
    assert (tmp_path / "r.html").stat().st_size < 2_500_000
