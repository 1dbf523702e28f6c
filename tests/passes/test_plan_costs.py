"""Under any plan, each stage holds, computes and sends what theory says."""

import functools
import random
from dataclasses import dataclass

import numpy as np
import pytest
from pirkit import pir
from pirkit.pir import ops
from pirkit.runtime import run
from pirkit.tools import compile_program
from plan_cases import AMP, FP16, MASTER_GRAD, MERGE, RECOMPUTE, ZERO, seeds
from support import floats, sent

pytestmark = pytest.mark.filterwarnings("ignore::pirkit.dialects.PirkitWarning")

BLOCKS, ROWS, SEQUENCE, HIDDEN, INNER = 4, 12, 4, 48, 96
BLOCK_PARAMETERS = 2 * HIDDEN * INNER
INPUTS = {"x": floats(ROWS, SEQUENCE, HIDDEN)}


@functools.cache
def stack(has_dead_ops=False):
    """Blocks as Megatron splits them, trained by AdamW with clipping. Gives the program and its weights."""
    weights = {"first_gain": np.float32(1), "last_gain": np.float32(1)}
    with pir.program_guard(pir.Program(), pir.Program()) as program:
        x = pir.data("x", [ROWS, SEQUENCE, HIDDEN]) * pir.parameter("first_gain", [])
        watched = []
        for index in range(BLOCKS):
            shapes = {f"blocks.{index}.up": (HIDDEN, INNER), f"blocks.{index}.down": (INNER, HIDDEN)}
            weights |= {name: floats(*shape, seed=index) / 10 for name, shape in shapes.items()}
            up, down = (pir.parameter(name, shape) for name, shape in shapes.items())
            inner = ops.gelu(x @ up)
            x = x + inner @ down
            watched += [up, inner]
        loss = ops.mean(ops.square(x * pir.parameter("last_gain", [])))
        for value in watched * has_dead_ops:
            ops.cumsum(ops.exp(value), axis=-1)
        pir.optimizer.AdamW(1e-3, grad_clip=pir.optimizer.ClipGradByGlobalNorm(1.0)).minimize(loss)
        pir.fetch(loss, "loss")
    return program.module, weights


@dataclass(frozen=True)
class Recipe:
    dp: int = 1
    mp: int = 1
    pp: int = 1
    micro_batches: int = 1
    scheduler: str = "1F1B"
    zero: int = 0
    precision: str = ""
    master_grad: bool = False
    sequence_parallel: bool = False
    recompute: bool = False
    merged_steps: int = 1
    buckets: bool = False
    dead_ops: bool = False

    @classmethod
    def draw(cls, seed):
        choose = random.Random(seed).choice
        stages, zero = choose([1, 2, 2, 4]), choose([0, 1, 2, 3])
        flags = ("master_grad", "sequence_parallel", "recompute", "buckets", "dead_ops")
        return cls(
            dp=choose([2, 3]),
            mp=choose([1, 2]),
            pp=stages,
            micro_batches=1 if stages == 1 else choose([stages, 4]),
            scheduler=choose(["1F1B", "FThenB"] + ["ZBH1"] * (zero < 3)),  # W jobs would gather a third time
            zero=zero,
            precision=choose(["", AMP, FP16, FP16]),
            merged_steps=choose([1, 1, 2]),
            **{flag: choose([False, True]) for flag in flags},
        )

    def plan(self):
        optional = [
            (self.precision, self.precision, {"dtype": "bfloat16"}),
            (self.master_grad, MASTER_GRAD, {}),
            (self.recompute, RECOMPUTE, {"segments": [f"blocks.{index}.*" for index in range(BLOCKS)]}),
            (self.zero, ZERO, {"stage": self.zero}),
            (self.merged_steps > 1, MERGE, {"k_steps": self.merged_steps}),
            (self.buckets, "auto_parallel_data_parallel_optimization", {}),
            (self.pp > 1, f"pipeline_scheduler_{self.scheduler}", {"num_micro_batches": self.micro_batches}),
        ]
        plan = {
            "mesh": {"pp": self.pp, "dp": self.dp, "mp": self.mp},
            "shard": {"x": ["dp", "_", "_"], "*.up": ["_", "mp"], "*.down": ["mp", "_"]},
            "passes": {name: options for is_wanted, name, options in optional if is_wanted},
        }
        if self.sequence_parallel:
            plan["shard"]["x"] = ["dp", "mp", "_"]
            plan["activations"] = {"*.down": ["dp", "mp", "_"]}
        return plan

    @property
    def blocks(self):
        return BLOCKS // self.pp

    @property
    def parameters(self):
        """Of one tensor-parallel rank of a stage."""
        return self.blocks * BLOCK_PARAMETERS / self.mp

    @property
    def tokens(self):
        return ROWS * SEQUENCE / self.dp

    def state_bytes(self):
        weight, optimizer = (2, 12) if self.precision == FP16 else (4, 8)
        merged = 4 if self.merged_steps > 1 else 0
        sharded_from_stage = [(optimizer, 1), (merged, 2), (weight, 3)]
        return self.parameters * sum(
            size / self.dp if self.zero >= stage else size for size, stage in sharded_from_stage
        )

    def flops(self):
        """A block has two products and four gradients of products. It recomputes its first product."""
        return self.blocks * (6 + self.recompute) * 2 * self.tokens * HIDDEN * INNER / self.mp

    def data_parallel_bytes(self, updates):
        is_merged_first = self.merged_steps > 1 and self.zero < 2
        gradient = 2 if self.precision and not self.master_grad and not is_merged_first else 4
        stored = 2 if self.precision == FP16 else 4
        multiplied = 2 if self.precision else 4
        by_stage = [
            updates * 2 * gradient,
            updates * (gradient + stored),
            self.micro_batches * gradient + updates * stored,
            self.micro_batches * (gradient + 2 * multiplied),
        ]
        return by_stage[self.zero] * self.parameters * (self.dp - 1) / self.dp

    def tensor_parallel_bytes(self):
        """Megatron's: an all-reduce each way, or a gather and a scatter. Recompute gathers a block's input again."""
        gathers_and_scatters = self.blocks * (4 + (self.sequence_parallel and self.recompute))
        activation = self.tokens * HIDDEN * (2 if self.precision else 4)
        return gathers_and_scatters * activation * (self.mp - 1) / self.mp

    def pipeline_bytes(self, stage):
        neighbours = (stage > 0) + (stage < self.pp - 1)
        activation = self.tokens * HIDDEN * (2 if self.precision == FP16 else 4)
        return neighbours * activation / (self.mp if self.sequence_parallel else 1)


@pytest.mark.parametrize("seed", seeds(8, 200))
def test_each_stage_costs_what_the_formulas_say(seed):
    recipe = Recipe.draw(seed)
    print(recipe)
    program, weights = stack(recipe.dead_ops)
    lowered, report = compile_program(program, recipe.plan())
    for steps in range(1, recipe.merged_steps + 1):
        ranks = run(lowered, INPUTS, weights, steps=steps).ranks
        for counted in report["ranks"]:
            stage, rank = counted["coordinates"]["pp"], ranks[counted["rank"]]
            measured = {"state": rank["state_bytes"], "flops": counted["flops"]}
            measured |= {axis: sent(rank, axis) for axis in ("dp", "mp", "pp")}
            formulas = {
                "state": recipe.state_bytes(),
                "flops": recipe.flops(),
                "dp": recipe.data_parallel_bytes(updates=steps == recipe.merged_steps),
                "mp": recipe.tensor_parallel_bytes(),
                "pp": recipe.pipeline_bytes(stage),
            }
            scalars = 200  # the loss, the norms and Adam's powers
            assert measured == pytest.approx(formulas, abs=scalars), f"stage {stage}, step {steps}"
