"""Predicted time and memory, against figures that are worked out on paper for a cluster with round numbers."""

from dataclasses import replace

import pytest
from pirkit import pir
from pirkit.analysis.cost.cluster import Cluster, Constants
from pirkit.analysis.cost.links import collective_seconds, transfer_seconds
from pirkit.analysis.cost.prediction import predict
from pirkit.analysis.cost.timeline import schedule_seconds
from pirkit.dialects.dist.jobs import Schedule
from pirkit.dialects.dist.placement import Mesh
from pirkit.dialects.ir.program import main_function
from pirkit.formats.programs import module_of
from pirkit.pir import ops
from pirkit.tools import compile_program

IDEAL = Constants(products=1, memory=1, links=1, kernel_seconds=0, hop_seconds=0, reserve=0)
CLUSTER = Cluster(
    tflops=1,
    memory_gib=1,
    memory_gbytes_per_s=100,
    link_gbytes_per_s=10,
    devices_per_node=4,
    nodes=2,
    node_gbytes_per_s=4,
    constants=IDEAL,
)
FREE = 1e30
ARITHMETIC_ONLY = replace(CLUSTER, memory_gbytes_per_s=FREE, link_gbytes_per_s=FREE, node_gbytes_per_s=FREE)
ROWS, WIDTH = 1024, 512
PRODUCT = 2 * ROWS * WIDTH * WIDTH / 1e12
"""The seconds of one layer's forward product, on the whole batch."""
ACTIVATION = 2 * ROWS * WIDTH
"""In bytes."""


def forward(function, dtype="bfloat16"):
    with pir.program_guard(pir.Program()) as program:
        pir.fetch(function(pir.data("x", [ROWS, WIDTH], dtype)), "out")
    return program


def layers(x, count):
    for index in range(count):
        x = x @ ops.parameter(f"layer{index}.weight", [WIDTH, WIDTH], x.dtype)
    return x


def training(count=4):
    """With its bias, the first layer's input has a gradient too, so every layer takes three products."""
    with pir.program_guard(pir.Program()) as program:
        x = pir.data("x", [ROWS, WIDTH], "bfloat16") + ops.parameter("layer0.bias", [WIDTH], "bfloat16")
        loss = layers(x, count).sum()
        pir.optimizer.SGD(0.1).apply_gradients(pir.append_backward(loss))
        pir.fetch(loss, "loss")
    return program


def predicted(program, plan=None, cluster=CLUSTER, **options):
    return predict(main_function(module_of(compile_program(program, plan, **options).program)), cluster)


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 1), ("float32", 2)])
def test_a_product_takes_its_arithmetic_and_its_loads(dtype, width):
    moved = 2 * ACTIVATION + 2 * WIDTH * WIDTH
    prediction = predicted(forward(lambda x: layers(x, 1), dtype))
    assert prediction.step_seconds == pytest.approx(width * (PRODUCT + moved / 100e9))


def test_a_compiled_group_goes_through_memory_once():
    program = forward(lambda x: ops.exp(ops.sin(ops.relu(x))))
    assert predicted(program).step_seconds == pytest.approx(6 * ACTIVATION / 100e9)
    assert predicted(program, passes="build-cinn").step_seconds == pytest.approx(2 * ACTIVATION / 100e9)


def test_a_view_takes_no_time_and_no_memory():
    program = forward(lambda x: x.reshape([-1]))
    prediction = predicted(program)
    assert (prediction.step_seconds, prediction.device_bytes) == (0, ACTIVATION)
    assert compile_program(program).report["totals"]["peak_bytes"] == 2 * ACTIVATION


def test_the_reserve_counts_against_the_limit():
    program, exact = forward(ops.relu), replace(CLUSTER, memory_gib=2 * ACTIVATION / 2**30)
    assert predicted(program, cluster=exact).fits
    assert not predicted(program, cluster=replace(exact, constants=Constants())).fits


@pytest.mark.parametrize(
    ("kind", "axes", "seconds"),
    [
        ("all_reduce", ["inner"], 1.5 / 10),  # within a node
        ("all_gather", ["inner"], 3 / 10),
        ("all_reduce", ["outer"], 1 / 1),  # each device has a quarter of its node's adapters
        ("all_reduce", ["outer", "inner"], 1.75 / 4),  # one ring has them all
        ("all_to_all", ["outer", "inner"], 0.5 / 1),
    ],
)
def test_a_collective_runs_at_the_pace_of_its_slowest_link(kind, axes, seconds):
    assert collective_seconds(kind, 1e9, axes, Mesh.of({"outer": 2, "inner": 4}), CLUSTER) == pytest.approx(seconds)


def test_a_transfer_is_slow_only_where_it_leaves_the_node():
    mesh = Mesh.of({"pp": 4, "mp": 2})
    seconds = [transfer_seconds(1e9, "pp", stage, stage + 1, mesh, CLUSTER) for stage in range(3)]
    assert seconds == pytest.approx([0.1, 1, 0.1])


def test_only_a_started_collective_is_hidden():
    plan = {"mesh": {"mp": 2}, "shard": {"layer0.weight": ["_", "mp"], "layer1.weight": ["mp", "_"]}}
    cluster = replace(CLUSTER, memory_gbytes_per_s=FREE)
    plain = predicted(training(2), plan, cluster)
    overlapped = predicted(training(2), plan | {"passes": {"allreduce_matmul_grad_overlapping": {}}}, cluster)
    assert plain.step_seconds > 3 * PRODUCT
    exposed = plain.ranks[0].seconds["all_reduce over mp"] - overlapped.ranks[0].seconds["all_reduce over mp"]
    assert plain.step_seconds - overlapped.step_seconds == pytest.approx(exposed)
    assert exposed == pytest.approx(ACTIVATION / 10e9)


@pytest.mark.parametrize(("schedule", "chunks"), [("1F1B", {}), ("VPP", {"vpp_degree": 2})])
def test_a_pipeline_has_the_bubble_of_its_schedule(schedule, chunks):
    count = 2 * chunks.get("vpp_degree", 1)
    stages = [[f"layer{index}.*" for index in range(4) if index * count // 4 == chunk] for chunk in range(count)]
    passes = {f"pipeline_scheduler_{schedule}": {"num_micro_batches": 4, **chunks}}
    plan = {"mesh": {"pp": 2}, "pipeline": {"axis": "pp", "stages": stages}, "passes": passes}
    prediction = predicted(training(), plan, ARITHMETIC_ONLY)
    bubble = 1 / (4 * chunks.get("vpp_degree", 1))
    assert prediction.step_seconds == pytest.approx(6 * PRODUCT * (1 + bubble))
    assert prediction.utilisation == pytest.approx(1 / (1 + bubble))
    for rank in prediction.ranks:
        assert rank.seconds["idle"] == pytest.approx(6 * PRODUCT * bubble)
        assert rank.memory["transfers"] == 2 * ACTIVATION // 4


def test_a_schedule_without_a_program():
    schedule = Schedule.parse(["F0 F1 B0 B1", "F0 B0 F1 B1"])
    seconds = {(stage, kind, 0): time for stage in range(2) for kind, time in (("F", 1), ("B", 2))}
    assert schedule_seconds(schedule, seconds) == 9


def test_sub_meshes_wait_for_each_other():
    plan = {"mesh": {"pp": 2}, "submesh": {f"layer{index}.*": {"pp": index} for index in range(2)}}
    prediction = predicted(forward(lambda x: layers(x, 2)), plan, ARITHMETIC_ONLY)
    assert prediction.step_seconds == pytest.approx(2 * PRODUCT)
    assert [rank.seconds["idle"] for rank in prediction.ranks] == pytest.approx([PRODUCT] * 2)


@pytest.mark.parametrize("pipeline", [{}, {"pipeline_scheduler_1F1B": {"num_micro_batches": 2}}], ids=len)
def test_gradient_merge_shares_the_reduction_among_its_steps(pipeline):
    def reducing(**passes):
        plan = {"mesh": {"pp": 1, "dp": 2}, "shard": {"x": ["dp", "_"]}, "passes": passes | pipeline}
        plan |= {"pipeline": {"axis": "pp"}} if pipeline else {}
        return predicted(training(1), plan).ranks[0].seconds["all_reduce over dp"]

    every_step = reducing(auto_parallel_master_grad_pass={})
    merged = reducing(auto_parallel_master_grad_pass={}, auto_parallel_gradient_merge_pass={"k_steps": 4})
    assert merged == pytest.approx(every_step / 4, rel=1e-3)


def test_recomputed_products_take_time_but_are_not_useful():
    passes = {"auto_parallel_recompute": {"segments": ["layer[012].*"]}}
    prediction = predicted(training(), {"passes": passes}, ARITHMETIC_ONLY)
    again = prediction.ranks[0].seconds["recompute"]
    assert again >= PRODUCT
    assert prediction.step_seconds == pytest.approx(12 * PRODUCT + again)
    assert prediction.utilisation == pytest.approx(12 * PRODUCT / prediction.step_seconds)
