"""A file for a target holds the fused ops that Paddle runs there, in the form that their kernels take."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from dry_run import faults_of, needs_compiler
from pirkit.analysis.dataflow import data_read
from pirkit.dialects import pd
from pirkit.dialects.define.definition import OPS, map_tensors
from pirkit.dialects.define.targets import KERNELS, private_results
from pirkit.dialects.dist.jobs import JobOp
from pirkit.dialects.ir.control_flow import yielded
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load, save
from pirkit.formats.paddle.job.roles import write_job
from pirkit.formats.paddle.write.writer import write_paddle
from pirkit.runtime import run
from sample_programs import sample_program
from samples import all_samples, between, bools, sample
from small_steps import pipeline, sgd_step
from support import FOLDERS, Model, apply, assert_same, build, command, floats, in_paddle, megatron

Q, K, V = (floats(2, 4, 2, 8, seed=seed, dtype="float16") for seed in range(3))
IMAGE, CHANNELS = floats(2, 4, 4, 8, dtype="float16"), [between(0.2, 0.9, 8, seed=seed) for seed in range(4)]
X, NORM = floats(2, 4, 16), [between(0.5, 1, 16), floats(16)]
ATTENTION = [floats(3, 2, 8, 16) / 4, floats(3, 2, 8), None, floats(1, 1, 4, 4), floats(16, 16) / 4, floats(16)]
FEEDFORWARD = [floats(16, 24) / 4, floats(24), floats(24, 16) / 4, floats(16)]


def narrowed(given, dtype):
    operands = map_tensors(lambda x: x.astype(dtype) if x.dtype == np.float32 else x, given.operands)
    return replace(given, operands=tuple(operands))


def census(*paths):
    return Counter(name for path in paths for name in re.findall(r'\{"#":"1\.(\w+?)_?","A"', path.read_text()))


BLOCKS = {
    "fused_attention": sample(X, *NORM, *ATTENTION, pre_layer_norm=True),
    "fused_feedforward": sample(X, None, None, *FEEDFORWARD, None, None, *NORM),
}
CORE = sample(Q, K, V, floats(1, 1, 4, 4, dtype="float16"), scaling_factor=0.3, bias_type_str="post_scale_bias")
FOR_KERNELS = [
    ("fused_attention", BLOCKS["fused_attention"], "gpu", {"fused_attention": 1, "fused_attention_grad": 1}),
    ("fused_feedforward", BLOCKS["fused_feedforward"], "gpu", {"fused_feedforward": 1, "fused_feedforward_grad": 1}),
    (
        "fused_attention",
        narrowed(BLOCKS["fused_attention"], "bfloat16"),
        "gpu",
        {"flash_attn": 1, "fused_gemm_epilogue": 2},
    ),
    ("fused_feedforward", narrowed(BLOCKS["fused_feedforward"], "bfloat16"), "gpu", {"fused_gemm_epilogue_grad": 2}),
    ("fused_dot_product_attention", sample(Q, K, V, scaling_factor=0.3), "gpu", {"flash_attn_grad": 1}),
    ("fused_dot_product_attention", CORE.forward_only(), "gpu", {"flash_attn": 1}),
    ("fused_dot_product_attention", CORE, "gpu", {"flash_attn": 0}),  # it gives no gradient for the mask
    ("fused_dot_product_attention", CORE, "gpu-cudnn", {"fused_dot_product_attention_grad": 1, "flash_attn": 0}),
    ("flash_attn", sample(Q, K, V, None, bools(4, 4) | np.eye(4, dtype=bool)), "gpu", {"flash_attn_grad": 1}),
    ("flash_attn", sample(Q[..., :6], K[..., :6], V[..., :6]), "gpu", {"flash_attn": 0, "flash_attn_grad": 0}),
    (
        "fused_gemm_epilogue",
        sample(X, *FEEDFORWARD[:2], activation="relu"),
        "gpu",
        {"fused_gemm_epilogue": 1, "relu": 0},
    ),
    (
        "fused_gemm_epilogue",
        sample(X, floats(16, 5), floats(5), activation="gelu"),
        "gpu",
        {"fused_gemm_epilogue": 1, "gelu": 1},
    ),
    ("rms_norm", sample(X, NORM[0]), "gpu", {"rms_norm": 1, "rms_norm_grad": 1}),
    ("fused_rms_norm_ext", sample(X, NORM[0]), "gpu", {"rms_norm": 1, "rms_norm_grad": 1}),
    ("fused_rotary_position_embedding", sample(Q, K), "gpu", {"fused_rotary_position_embedding_grad": 1}),
    ("fused_dropout_add", sample(X, -X, p=0.0), "gpu", {"fused_dropout_add_grad": 1}),
    ("fused_batch_norm_act", sample(IMAGE, *CHANNELS), "gpu", {"fused_batch_norm_act_grad": 1}),
    ("fused_bn_add_activation", sample(IMAGE, -IMAGE, *CHANNELS), "gpu", {"fused_bn_add_activation_grad": 1}),
    (
        "fused_scale_bias_relu_conv_bn",
        sample(IMAGE, floats(8, 8, 1, 1, dtype="float16"), None, None, *CHANNELS),
        "gpu-cudnn",
        {"fused_scale_bias_relu_conv_bn": 1},
    ),
    (
        "fused_bias_dropout_residual_layer_norm",
        sample(X, -X, floats(16), *NORM, dropout_rate=0.0),
        "gpu",
        {"fused_bias_dropout_residual_layer_norm_grad": 1},
    ),
    ("fused_scale_bias_add_relu", sample(IMAGE, *CHANNELS[:2], -IMAGE), "gpu-cudnn", {"fused_scale_bias_add_relu": 1}),
    ("fused_scale_bias_add_relu", sample(IMAGE, *CHANNELS[:2], -IMAGE), "gpu", {"fused_scale_bias_add_relu": 0}),
]


def without_scratch(name, given):
    """Fetches nothing that only a kernel can read, like a program that a pattern fused."""
    built, op = sample_program(f"pd_op.{name}", given), OPS[f"pd_op.{name}"]
    for spec, value in zip(op.results, built.ops[0].results):
        for use in list(value.uses) if spec.name in ["reserve_space", *private_results(op)] else ():
            if use.operation.name == "pd_op.fetch":
                use.operation.parent.erase_op(use.operation)
    return built


@pytest.fixture(scope="module")
def kernel_files(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("kernels"), []
    for index, (name, given, target, _) in enumerate(FOR_KERNELS):
        built, path = without_scratch(name, given), folder / f"{index}-{name}.json"
        save(built.program, path, target=target)
        files.append((built, path))
    return files


@pytest.mark.parametrize("index", range(len(FOR_KERNELS)))
def test_what_the_kernel_runs_stays_fused_and_computes_the_same(kernel_files, index):
    (built, path), wanted = kernel_files[index], FOR_KERNELS[index][3]
    found = census(path)
    assert {name: found[name] for name in wanted} == wanted
    tolerance = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 5e-2}[built.inputs["in0"].dtype.name]
    assert_same(run(load(path), built.inputs).outputs, run(built.program, built.inputs).outputs, tolerance)


@needs_compiler
def test_gpu_files_pass_the_dry_run_and_unchanged_ops_do_not(kernel_files, tmp_path):
    model = Model("gpt_adamw").load()
    plan = megatron(dp=1, pipeline={"axis": "pp"}, mesh={"dp": 1, "mp": 2, "pp": 2})
    plan["passes"] = {"fuse": {}, "auto_parallel_amp": {}, "pipeline_scheduler_1F1B": {"num_micro_batches": 2}}
    save(apply(model, plan=plan), tmp_path / "job.mlir")
    assert not command(
        "pirkit-opt", tmp_path / "job.mlir", "--emit=paddle", "--target=gpu", "-o", tmp_path / "job"
    ).returncode
    dynamic = apply(
        build(lambda x: pd.tanh(x), ["x"], x=X[0, 0]), plan={"mesh": {"a": 2}, "shard": {"x": ["a"], "out0": ["_"]}}
    )
    save(dynamic, tmp_path / "sizes.json", rank=0, target="gpu")
    bad = {
        "rms_norm": sample(X, NORM[0]),
        "fused_feedforward": BLOCKS["fused_feedforward"],
        "flash_attn": sample(X[None], X[None], X[None]),
    }
    for name, given in bad.items():
        (tmp_path / f"{name}.json").write_text(write_paddle(without_scratch(name, given).program))
    paths = [
        *(path for _, path in kernel_files),
        *tmp_path.glob("job/programs/*"),
        *(tmp_path / f"{name}.json" for name in (*bad, "sizes")),
    ]
    faults = faults_of(paths)
    assert faults.keys() == {f"{name}.json" for name in bad}, faults
    assert census(*paths)["send_v2"] == census(*paths)["recv_v2"] > 0


@needs_compiler
@pytest.mark.sweep
def test_every_op_that_the_cpu_cannot_run_passes_the_dry_run(tmp_path):
    samples = {name: given for name, given in all_samples().items() if OPS[name].is_fused} | all_samples("accelerated")
    for name, calls in samples.items():
        for number, given in enumerate(calls):
            for dtype in ("float32", "float16", "bfloat16"):
                if (name, dtype) == ("pd_op.moe_gate_dispatch", "bfloat16"):
                    continue  # it is unfused, and a stand-in for topk does not size its results
                program = without_scratch(name.removeprefix("pd_op."), narrowed(given, dtype)).program
                save(program, tmp_path / f"{name}-{number}-{dtype}.json", target="gpu-cudnn")
    assert faults_of(sorted(tmp_path.iterdir())) == {}


@needs_compiler
@pytest.mark.sweep
@pytest.mark.parametrize("passes", ["fuse", "auto_parallel_amp,fuse", 'fuse,auto_parallel_fp16{dtype="bfloat16"}'])
def test_every_model_passes_the_dry_run(tmp_path, passes):
    for name in FOLDERS:
        save(apply(Model(name).load(), passes), tmp_path / f"{name}.json", target="gpu")
    assert faults_of(sorted(tmp_path.iterdir())) == {}


def test_the_cpu_kernels_that_are_declared_are_paddles():
    import paddle

    registered = paddle.base.core._get_registered_phi_kernels("function")
    for op in filter(lambda op: op.is_fused, OPS.values()):
        theirs = {
            key.strip("()").split(", ")[-1] for key in registered.get(op.short_name, ()) if key.startswith("(CPU")
        }
        assert set(KERNELS[op].cpu.split() if op in KERNELS else ()) <= theirs, op


def test_the_cpu_file_runs_in_paddle_with_what_it_can_keep(tmp_path):
    model = Model("ctr_adam")
    save(apply(model.load(), "fuse"), tmp_path / "cpu.json", target="cpu")
    found = census(tmp_path / "cpu.json")
    assert (found["merged_adam"], found["fused_elemwise_add_activation"], found["fused_gemm_epilogue"]) == (1, 1, 0)
    model.compare(in_paddle(load(tmp_path / "cpu.json"), model.inputs(), dict(np.load(model.weights)), steps=3))


def test_an_op_and_its_gradient_are_unfused_together(tmp_path):
    """The fetch of the log-sum-exp is of a layout that only the kernels know."""
    built = sample_program("pd_op.flash_attn", sample(Q, K, V))
    save(built.program, tmp_path / "out.json", target="gpu")
    assert not census(tmp_path / "out.json").keys() & {"flash_attn", "flash_attn_grad"}


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [([], "kept, and needs a GPU", "no CPU kernel"), (["--target", "cpu"], "unfused", "no CPU kernel")],
)
def test_the_report_says_which_ops_and_why(tmp_path, options, change, reason):
    report = tmp_path / "report.json"
    done = command(
        "pirkit-opt", Model("ctr").folder, "-p", "fuse", *options, "-o", tmp_path / "x.json", "--report", report
    )
    (note,) = json.loads(report.read_text())["export_notes"]
    assert (note["op"], note["times"], note["change"]) == ("pd_op.fused_gemm_epilogue", 3, change)
    assert reason in note["reason"] and f"fused_gemm_epilogue (3x) is {change}" in done.stderr


def test_a_merged_adam_whose_results_are_read_is_unfused():
    """As under ZeRO, where it updates slices of the parameters."""

    def model(x, y):
        tensors = [[x * (n + 1.0), y * (n + 1.0)] for n in range(4)]
        rates, first, second = ([pd.full(shape=[1], value=value) for _ in "xy"] for value in (0.1, 0.9, 0.99))
        return [new + 1.0 for new in pd.merged_adam(*tensors[:2], rates, *tensors[2:], None, first, second)[0]]

    inputs = {"x": between(1, 2, 3), "y": between(1, 2, 4)}
    program = build(model, **inputs)
    assert_same(in_paddle(program, inputs), run(program, inputs).outputs)


def test_a_norm_with_an_epsilon_that_paddle_refuses_is_written_in_other_ops():
    program = build(lambda x: pd.layer_norm(x, epsilon=0.01, begin_norm_axis=2)[0], x=X)
    assert_same(in_paddle(program, {"x": X}), run(program, {"x": X}).outputs)


SAVING = {
    "flash_attn": (lambda x: pd.flash_attn(x, x * 0.5, x * 2.0)[0], ["out", "softmax_lse", "seed_offset"]),
    "fused_dot_product_attention": (
        lambda x: pd.fused_dot_product_attention(x, x * 0.5, x * 2.0, scaling_factor=0.3)[0],
        ["out", "softmax_out", "rng_state"],
    ),
}


@pytest.mark.parametrize("passes", [{}, {"auto_parallel_recompute": {"segments": ["w[01]"]}}], ids=["kept", "again"])
@pytest.mark.parametrize("name", SAVING)
def test_a_grad_kernel_gets_all_that_it_reads_of_the_forward_pass(name, passes):
    attend, saved = SAVING[name]

    def loss(x, w0, w1, w2):
        return pd.mean(pd.tanh((attend(x * w0) + 1.0) * w1 * w2))

    inputs, weights = {"x": floats(4, 4, 2, 8, dtype="float16")}, {f"w{i}": Q[0, 0] for i in range(3)}
    plan = pipeline("1F1B", 2, 2, passes, stages=[["w0", "w1"], ["w2"]])
    plan |= {"mesh": {"dp": 2, "pp": 2, "mp": 2}, "shard": {"x": ["dp", "_", "mp", "_"]}}
    program = apply(sgd_step(loss, inputs, weights), plan=plan)
    (grad,) = (op for op in program.walk() if op.name == f"pd_op.{name}_grad")
    assert {grad[operand] for operand in saved} <= set(data_read(grad))
    _, texts, _ = write_job(main_function(program), "gpu-cudnn")
    assert sum(f'"1.{name}_grad"' in text for text in texts.values()) == 1
    for operand in saved:
        value = grad[operand]
        while isinstance(value.owner, JobOp):
            value = yielded(value.owner.regions[0])[value.index]
        assert value.owner.name == f"pd_op.{name}"
