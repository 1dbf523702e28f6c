"""The usual recipe for a Llama, against theory: state, each stage's share, and tensor-parallel traffic.

python benchmarks/recipe.py            a small model, run on simulated ranks
python benchmarks/recipe.py --large    70B parameters on 1,024 ranks, as the report counts them
"""

import sys
from typing import NamedTuple

from llama import MEGATRON, llama_step
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.dialects.types import product
from pirkit.runtime import bytes_sent, run
from pirkit.tools import compile_program
from pirkit.verify.samples import sample

BFLOAT16 = {"auto_parallel_fp16": {"dtype": "bfloat16"}, "fuse": {}}
VOCABULARY_PARALLEL = {"embed.weight": ["mp", "_"], "head.weight": ["_", "mp"]}
SEQUENCE_PARALLEL = {f"layers.*.{name}.weight": ["dp", "mp", "_"] for name in ("o", "down")}


class Sizes(NamedTuple):
    layers: int
    batch: int
    sequence: int
    hidden: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int

    def megatron_bytes(self, dp, mp):
        """Four ring all-reduces of a bfloat16 activation a layer; one more each for the embedding and the head."""
        activation = 2 * self.batch / dp * self.sequence * self.hidden
        return (4 * self.layers + 2) * 2 * (mp - 1) / mp * activation


SMALL = Sizes(layers=16, batch=8, sequence=32, hidden=64, heads=8, kv_heads=4, inner=192, vocabulary=128)
LARGE = Sizes(layers=80, batch=512, sequence=4096, hidden=8192, heads=64, kv_heads=8, inner=28672, vocabulary=32000)


def zero(stage):
    return {"auto_parallel_sharding": {"stage": stage, "axis": "dp"}}


def recompute(sizes):
    return {"auto_parallel_recompute": {"segments": [f"layers.{index}.*" for index in range(sizes.layers)]}}


def plan(passes, is_sequence_parallel=False, **mesh):
    sections = {"mesh": {"dp": 1, "mp": 1} | mesh, "shard": MEGATRON | VOCABULARY_PARALLEL, "passes": BFLOAT16 | passes}
    return sections | ({"activations": SEQUENCE_PARALLEL} if is_sequence_parallel else {})


def whole_recipe(sizes, stage, micro_batches, **mesh):
    pipeline = {"pipeline_scheduler_1F1B": {"num_micro_batches": micro_batches}}
    passes = zero(stage) | recompute(sizes) | pipeline | {"auto_parallel_master_grad_pass": {}}
    return plan(passes, is_sequence_parallel=True, **mesh)


def parameter_count(step):
    state = interface(main_function(step)).state
    return sum(product(variable.meta.shape) for name, variable in state.items() if name.endswith(".weight"))


def theory(stage, dp):
    """Bytes a parameter: 2 for the weight, and 12 for its master and moments."""
    return [14, 2 + 12 / dp, 2 + 12 / dp, 14 / dp][stage]


def measured(step, sections):
    """Run a step. For one rank of each stage: its statistics, and the FLOPs that the report counts for it."""
    variables = interface(main_function(step))
    inputs = {name: sample(variable, False, 0) for name, variable in variables.inputs.items()}
    state = {name: sample(variable, True, 0) for name, variable in variables.state.items()}
    program, report = compile_program(step, sections)
    ranks = run(program, inputs, state).ranks
    rows = []
    for row in _one_for_each_stage(report):
        rank = ranks[row["rank"]]
        over_mp = sum(bytes_sent(collective) for collective in rank["collectives"] if "mp" in collective["axes"])
        rows.append(rank | {"flops": row["flops"], "over_mp": over_mp})
    return rows


def counted(step, sections):
    """The same from the report alone."""
    rows = _one_for_each_stage(compile_program(step, sections).report)
    return [row | {"over_mp": sum(entry["sent"] for entry in row["traffic"] if "mp" in entry["axes"])} for row in rows]


def _one_for_each_stage(report):
    return list({row["coordinates"].get("pp", 0): row for row in reversed(report["ranks"])}.values())[::-1]


def shares(values):
    return " ".join(f"{value * len(values) / sum(values):.2f}" for value in values)


def show_state(step, dp):
    print(f"Bytes of state a parameter, at dp={dp}")
    for stage in range(4):
        (rank,) = measured(step, plan(zero(stage) if stage else {}, dp=dp))
        each = rank["state_bytes"] / parameter_count(step)
        print(f"  ZeRO stage {stage}: {each:.3f}, for {theory(stage, dp):.3f} in theory")


def show_tensor_parallel(sizes, step, mp):
    print(f"Tensor parallel at mp={mp}: bytes sent against Megatron's, and working memory")
    for passes, label in (({}, ""), (recompute(sizes), ", recompute")):
        for is_sequence_parallel in (False, True):
            (rank,) = measured(step, plan(passes, is_sequence_parallel, mp=mp))
            name = ("sequence parallel" if is_sequence_parallel else "plain") + label
            traffic = rank["over_mp"] / sizes.megatron_bytes(1, mp)
            print(f"  {name:29} {traffic:.3f}  {rank['peak_bytes'] - rank['state_bytes']:,} bytes")


def show_recipe(sizes, step, figures_of, micro_batches, **mesh):
    print(f"The whole recipe on {mesh}, {micro_batches} micro-batches")
    for stage in (1, 3):
        ranks = figures_of(step, whole_recipe(sizes, stage, micro_batches, **mesh))
        held = [rank["state_bytes"] for rank in ranks]
        each = sum(held) * mesh["mp"] / parameter_count(step)
        traffic = sum(rank["over_mp"] for rank in ranks) / sizes.megatron_bytes(mesh["dp"], mesh["mp"])
        print(f"  ZeRO stage {stage}: {each:.3f} bytes a parameter, for {theory(stage, mesh['dp']):.3f} in theory")
        print(f"    each stage's share of state: {shares(held)}")
        print(f"    and of FLOPs:                {shares([rank['flops'] for rank in ranks])}")
        print(f"    most state {max(held):,} bytes, highest peak {max(rank['peak_bytes'] for rank in ranks):,}")
        print(f"    tensor-parallel bytes, against Megatron's without recompute: {traffic:.3f}")


def main(arguments):
    if arguments == ["--large"]:
        show_recipe(LARGE, llama_step(*LARGE), counted, 32, pp=8, dp=16, mp=8)
        return
    step = llama_step(*SMALL)
    show_state(step, dp=8)
    show_tensor_parallel(SMALL, step, mp=4)
    show_recipe(SMALL, step, measured, 4, pp=4, dp=2, mp=2)


if __name__ == "__main__":
    main(sys.argv[1:])
