"""Build a small transformer, train it, shard it and save it for Paddle. Paddle need not be installed."""

import sys
from pathlib import Path

import numpy as np
from pirkit import pir
from pirkit.pir import ops, optimizer
from pirkit.runtime import run
from pirkit.tools import compile_program

BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY = 8, 8, 32, 4, 2, 16


def linear(x, name, width):
    weight = pir.parameter(f"{name}.weight", [x.shape[-1], width])
    return x @ weight + pir.parameter(f"{name}.bias", [width], initializer=0)


def norm(x, name):
    weight, bias = (pir.parameter(f"{name}.{part}", [WIDTH], initializer=n) for part, n in [("weight", 1), ("bias", 0)])
    return ops.layer_norm(x, weight, bias, begin_norm_axis=2)[0]


def attention(x, name):
    q, k, v = (linear(x, f"{name}.{part}", WIDTH).reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3]) for part in "qkv")
    future = ops.triu(ops.full([LENGTH, LENGTH], -1e9), diagonal=1)
    weights = ops.softmax((q * q.shape[-1] ** -0.5).matmul(k, transpose_y=True) + future)
    return linear((weights @ v).transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH]), f"{name}.o", WIDTH)


def build():
    with pir.program_guard(pir.Program()) as program:
        tokens = pir.data("tokens", [BATCH, LENGTH + 1], "int64")
        x = ops.embedding(tokens[:, :-1], pir.parameter("embed.weight", [VOCABULARY, WIDTH]))
        x = x + pir.parameter("positions", [LENGTH, WIDTH])
        for layer in (f"layers.{index}" for index in range(LAYERS)):
            x = x + attention(norm(x, f"{layer}.norm1"), layer)
            hidden = ops.gelu(linear(norm(x, f"{layer}.norm2"), f"{layer}.up", 4 * WIDTH))
            x = x + linear(hidden, f"{layer}.down", WIDTH)
        logits = linear(norm(x, "norm"), "head", VOCABULARY)
        loss = ops.cross_entropy_with_softmax(logits, tokens[:, 1:, None])[1].mean()
        optimizer.AdamW(0.01, epsilon=1e-5, grad_clip=optimizer.ClipGradByGlobalNorm(1.0)).minimize(loss)
        pir.fetch(loss, "loss")
    return program


def batch(seed):
    """Each row counts upwards from a random token."""
    starts = np.random.default_rng(seed).integers(VOCABULARY, size=(BATCH, 1))
    return {"tokens": (starts + np.arange(LENGTH + 1)) % VOCABULARY}


def train(program, seeds):
    for seed in seeds:
        result = run(program, batch(seed))
        program.weights.update(result.state)
    return result.outputs["loss"]


PLAN = {
    "mesh": {"dp": 2, "mp": 2},
    "shard": {
        "tokens": ["dp", "_"],
        **{f"layers.*.{name}.weight": ["_", "mp"] for name in ("q", "k", "v", "up")},
        **{f"layers.*.{name}.weight": ["mp", "_"] for name in ("o", "down")},
    },
    "passes": {"fuse": {}, "auto_parallel_sharding": {"stage": 2, "axis": "dp"}},
}

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/transformer")
    folder.mkdir(parents=True, exist_ok=True)
    program = build()
    print(f"Loss at step 1: {train(program, [0]):.3f}")
    print(f"Loss at step 10: {train(program, range(1, 10)):.3f}")

    sharded = compile_program(program, PLAN).program
    print(f"Loss at step 12, on 4 ranks: {train(sharded, range(10, 12)):.3f}")

    program.weights = sharded.weights
    pir.save(program, folder / "whole.json")
    for rank in range(4):
        pir.save(sharded, folder / f"rank{rank}.json", rank=rank)
    print(f"Saved the training step for Paddle in {folder}, whole and for each rank.")
