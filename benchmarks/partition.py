"""Propagating and lowering a Llama AdamW step on dp=2 x mp=2, beside Paddle's partition step and Shardy's propagation.

All three get the model of llama.py with Megatron's annotations. Paddle infers placements while it builds a program,
so its figure holds only its passes that partition, reshard and clean up. Shardy's holds no lowering and no verifying.
"""

import partition_jax
import partition_paddle
from llama import MEGATRON, llama_step
from pirkit.dialects.ir.program import main_function
from pirkit.formats import Plan
from pirkit.passes import new_pass
from pirkit.spmd import annotate
from timing import best_in_turn, cpu_seconds, in_child, show

LAYERS = 40
WIDE = {"batch": 256, "hidden": 1024, "heads": 128, "kv_heads": 128, "inner": 2048}


def ours(ways, sizes):
    program, passes = llama_step(LAYERS, **sizes), [new_pass("spmd-propagate"), new_pass("spmd-lower")]
    annotate(main_function(program), Plan.of({"mesh": {"dp": ways, "mp": ways}, "shard": MEGATRON}))
    return cpu_seconds(lambda: [step.apply(None, program) for step in passes])


def main():
    we, paddle, shardy = best_in_turn(
        lambda: in_child(ours, 2, {}),
        lambda: in_child(partition_paddle.seconds, LAYERS),
        lambda: in_child(partition_jax.seconds, LAYERS, MEGATRON),
        runs=2,
    )
    show("propagate and lower / Paddle's partition step", we, paddle, 0.5)
    show("propagate and lower / Shardy's propagation", we, shardy, 0.3)
    times = best_in_turn(lambda: in_child(ours, 128, WIDE), lambda: in_child(ours, 2, WIDE))
    show("propagate and lower for 16,384 ranks / for 4", *times, 1.5)


if __name__ == "__main__":
    main()
