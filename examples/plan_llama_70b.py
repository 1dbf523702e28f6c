"""Plan a 70B-parameter Llama on 1,024 ranks: no weights, no Paddle, and nothing is run.

python examples/plan_llama_70b.py [REPORT.html]
"""

import math
import sys
import time

from pirkit import pir
from pirkit.pir import ops
from pirkit.tools import compile_program

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, VOCABULARY = 80, 8192, 28672, 64, 8, 32000
BATCH, SEQUENCE = 512, 4096

PLAN = {
    "mesh": {"pp": 8, "dp": 16, "mp": 8},
    "shard": {
        "input_ids": ["dp", "_"],
        "embed.weight": ["mp", "_"],
        **{f"layers.*.{name}.weight": ["_", "mp"] for name in ("q", "k", "v", "gate", "up")},
        **{f"layers.*.{name}.weight": ["mp", "_"] for name in ("o", "down")},
        "head.weight": ["_", "mp"],
    },
    "pipeline": {"axis": "pp"},
    "passes": {
        "auto_parallel_recompute": {"segments": [f"layers.{index}.*" for index in range(LAYERS)]},
        "auto_parallel_sharding": {"stage": 1, "axis": "dp"},
        "pipeline_scheduler_1F1B": {"num_micro_batches": 32},
    },
}


def weight(name, *shape):
    # `pir.parameter` would draw initial values; the bare op only declares the tensor.
    return ops.parameter(f"{name}.weight", shape, "bfloat16")


def linear(x, name, outputs):
    return x @ weight(name, x.shape[-1], outputs)


def norm(x, name):
    return ops.rms_norm(x, weight(name, HIDDEN))[0]


def layer(x, name):
    y = norm(x, f"{name}.norm1")
    q, k, v = (
        linear(y, f"{name}.{part}", heads * HIDDEN // HEADS).reshape([BATCH, SEQUENCE, heads, -1])
        for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS))
    )
    q, k, _ = ops.fused_rotary_position_embedding(q, k)
    context = ops.flash_attn(q, k, v, causal=True)[0]
    x = x + linear(context.reshape([BATCH, SEQUENCE, HIDDEN]), f"{name}.o", HIDDEN)
    y = norm(x, f"{name}.norm2")
    gated = ops.swiglu(linear(y, f"{name}.gate", INNER), linear(y, f"{name}.up", INNER))
    return x + linear(gated, f"{name}.down", HIDDEN)


def training_step():
    with pir.program_guard(pir.Program()) as program:
        x = ops.embedding(pir.data("input_ids", [BATCH, SEQUENCE], "int64"), weight("embed", VOCABULARY, HIDDEN))
        for index in range(LAYERS):
            x = layer(x, f"layers.{index}")
        logits = linear(norm(x, "norm"), "head", VOCABULARY).astype("float32")
        loss = ops.cross_entropy_with_softmax(logits, pir.data("label", [BATCH, SEQUENCE, 1], "int64"))[1].mean()
        clip = pir.optimizer.ClipGradByGlobalNorm(1.0)
        pir.optimizer.AdamW(1.5e-4, grad_clip=clip, multi_precision=True).apply_gradients(pir.append_backward(loss))
        pir.fetch(loss, "loss")
    return program


def main(page="llama_70b.html"):
    start = time.perf_counter()
    _, report = compile_program(training_step(), PLAN)
    report.save(page)
    totals, parameters = report["totals"], (p for p in report["parameters"] if p["role"] == "parameter")
    count = sum(math.prod(map(int, p["shape"].split("x"))) for p in parameters)
    ranks, seconds = math.prod(report["mesh"].values()), time.perf_counter() - start
    print(f"{count / 1e9:.1f}B parameters on {ranks:,} ranks, planned in {seconds:.1f} s. For each rank and step:")
    print(f"  state {totals['state_bytes'] / 2**30:.1f} GiB, peak {totals['peak_bytes'] / 2**30:.1f} GiB")
    print(f"  {totals['flops'] / 1e12:,.0f} TFLOP, with a bubble of {totals['bubble']:.1%}")
    for entry in totals["traffic"][:4]:
        print(f"  {entry['sent'] / 2**30:.1f} GiB sent by {entry['kind']} over {', '.join(entry['axes'])}")
    print(f"Open {page} for the rest.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
