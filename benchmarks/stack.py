"""Sharding an SGD step of 400 residual blocks on dp=2 x mp=2, beside Shardy: with equal blocks, and with no two alike.

Our figure is all of `apply_plan` as a script meets it: importing the passes, annotating, propagating, lowering,
verifying and collecting garbage. Shardy's is its propagation alone.
"""

import time

import partition_jax
from pirkit import pir
from pirkit.formats import Plan
from pirkit.passes import apply_plan
from timing import best_in_turn, in_child, show

BLOCKS, ROWS, HIDDEN, RATE = 400, 16, 64, 0.1
INPUT, BY_COLUMN, BY_ROW = ["dp", "_"], ["_", "mp"], ["mp", "_"]
CASES = {"equal blocks": ([128] * BLOCKS, 1.0), "no two alike": (list(range(128, 128 + 2 * BLOCKS, 2)), 3.0)}


def model(x, blocks, tanh):
    for first, second in blocks:
        x = x + tanh(x @ first) @ second
    return (x * x).mean()


def ours(widths):
    def block(number, width):
        first = pir.ops.parameter(f"block{number}.first", [HIDDEN, width], "float32")
        return first, pir.ops.parameter(f"block{number}.second", [width, HIDDEN], "float32")

    with pir.program_guard(pir.Program()) as program:
        blocks = [block(number, width) for number, width in enumerate(widths)]
        loss = model(pir.data("x", [ROWS, HIDDEN], "float32"), blocks, pir.ops.tanh)
        pir.optimizer.SGD(RATE).apply_gradients(pir.append_backward(loss))
        pir.fetch(loss, "loss")
    plan = Plan.of({"mesh": {"dp": 2, "mp": 2}, "shard": {"x": INPUT, "*.first": BY_COLUMN, "*.second": BY_ROW}})
    start = time.process_time()
    apply_plan(program, plan)
    return time.process_time() - start


def shardys(widths):
    import jax

    def tensor(entries, *shape):
        return partition_jax.outline(shape, "float32", entries)

    def step(x, blocks):
        loss, gradients = jax.value_and_grad(model, argnums=1)(x, blocks, jax.numpy.tanh)
        return loss, jax.tree.map(lambda weight, gradient: weight - RATE * gradient, blocks, gradients)

    blocks = [(tensor(BY_COLUMN, HIDDEN, width), tensor(BY_ROW, width, HIDDEN)) for width in widths]
    return partition_jax.propagation_seconds(step, tensor(INPUT, ROWS, HIDDEN), blocks)


def compare(name, widths, target):
    times = best_in_turn(lambda: in_child(ours, widths), lambda: in_child(shardys, widths))
    show(f"apply_plan, {name} / Shardy's propagation", *times, target)


if __name__ == "__main__":
    for name, case in CASES.items():
        compare(name, *case)
