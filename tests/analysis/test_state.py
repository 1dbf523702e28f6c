"""Each parameter's family, whichever passes added to it. Names are the oracle here, since the analysis reads none."""

import pytest
from pirkit import pir
from pirkit.analysis.state import Kind, families
from pirkit.analysis.training_step import Role, analyse
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.tools import compile_program

pytestmark = pytest.mark.filterwarnings("ignore::pirkit.dialects.PirkitWarning")

WEIGHTS = ("first", "second", "third")
FP16 = {"auto_parallel_fp16": {}}
MERGE = {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}
BUCKETS = {"auto_parallel_data_parallel_optimization": {}}
TIED = {"auto_parallel_sync_shared_params": {}, "pipeline_scheduler_1F1B": {"num_micro_batches": 2}}


def zero(stage):
    return {"auto_parallel_sharding": {"stage": stage, "axis": "dp"}}


def step(optimizer="AdamW", dtype="float32", **options):
    """The weights have one shape, the first is used again at the end, and clipping joins all gradients."""
    program = pir.Program()
    with pir.program_guard(program, pir.Program()):
        x = pir.data("x", [12, 5], dtype)
        weights = [pir.parameter(name, [5, 5], dtype) for name in WEIGHTS]
        for weight in [*weights, weights[0]]:
            x = pir.ops.tanh(x @ weight)
        loss = pir.ops.mean(pir.ops.cast(x, "float32"))
        pir.fetch(loss, "loss")
        clip = pir.optimizer.ClipGradByGlobalNorm(1.0)
        getattr(pir.optimizer, optimizer)(0.1, grad_clip=clip, **options).minimize(loss)
    return program.module


def compiled(program, passes):
    plan = {"mesh": {"dp": 3}, "shard": {"x": ["dp", "_"]}, "passes": passes}
    if TIED.keys() <= passes.keys():
        plan |= {"mesh": {"dp": 3, "pp": 2}, "pipeline": {"axis": "pp", "stages": [["first", "second"], ["third"]]}}
    return main_function(compile_program(program, plan).program)


def kind_by_name(name):
    if name.endswith("@MERGE"):
        return Kind.MERGED_GRADIENT
    if name.endswith(("@MASTER", "master_0")):
        return Kind.MASTER
    if name.removeprefix("shared_") in WEIGHTS:
        return Kind.PARAMETER if name in WEIGHTS else Kind.TIED_COPY
    return Kind.OPTIMIZER_STATE


def assert_families(function, extra_kinds):
    found, state = families(function), interface(function).state
    assert sorted(found) == list(WEIGHTS)
    for parameter, family in found.items():
        expected = {name: kind_by_name(name) for name in state if parameter in name}
        assert {name: member.kind for name, member in family.members.items()} == expected
    assert {member.kind for member in found["first"].members.values()} == {
        Kind.PARAMETER,
        Kind.OPTIMIZER_STATE,
        *extra_kinds,
    }


@pytest.mark.parametrize(
    ("passes", "kinds"),
    [
        ({}, []),
        (FP16, [Kind.MASTER]),
        (zero(3) | BUCKETS, []),
        (MERGE | BUCKETS | {"fuse_optimizer": {}}, [Kind.MERGED_GRADIENT]),
        (FP16 | zero(1) | MERGE | BUCKETS, [Kind.MASTER, Kind.MERGED_GRADIENT]),
        (TIED, [Kind.TIED_COPY]),
        (TIED | zero(2) | MERGE | BUCKETS, [Kind.TIED_COPY, Kind.MERGED_GRADIENT]),
    ],
    ids=["plain", "fp16", "zero3", "merge", "fp16-zero1-merge", "tied", "tied-zero2-merge"],
)
def test_families_after_passes(passes, kinds):
    assert_families(compiled(step(), passes), kinds)


def test_the_optimizers_own_master_copies_and_those_of_a_tied_weight():
    function = compiled(step("Momentum", "bfloat16", multi_precision=True), TIED)
    assert_families(function, [Kind.MASTER, Kind.TIED_COPY])
    assert len(families(function)["first"].of_kind(Kind.MASTER)) == 2


def test_each_member_says_which_operand_it_is():
    family = families(compiled(step(), {"fuse_optimizer": {}}))["second"]
    operands = {member.operand for member in family.members.values()}
    assert operands == {"param", "moment1", "moment2", "beta1_pow", "beta2_pow"}


def test_roles_from_dataflow_are_those_that_the_builder_recorded():
    found = analyse(main_function(step()))
    marked = {op: op.attributes["op_role"].value.data for op in found.roles if "op_role" in op.attributes}
    working = [op for op in marked if op.name in ("pd_op.matmul_grad", "pd_op.squared_l2_norm", "pd_op.adamw")]
    assert {found.roles[op] for op in working} == {Role.BACKWARD, Role.OPTIMIZE}
    assert all(found.roles[op] == marked[op] for op in working)
    assert [update.raw_grad.owner.name for update in found.updates] == ["pd_op.add_n", *["pd_op.matmul_grad"] * 2]
