"""CPU time of fuse_gemm_epilogue on a chain of feed-forward blocks, and of Paddle's pass on the same program.

The program is in float16, because Paddle's pass leaves float32 alone. Each figure is the best of a few runs.
"""

import argparse
import gc
import importlib.util
import tempfile
import time
from pathlib import Path

from pirkit.dialects import Builder, pd
from pirkit.dialects.program import new_program
from pirkit.formats import save
from pirkit.passes import new_pass
from xdsl.ir import Block

OPS_PER_BLOCK = 13
WIDTH, HIDDEN = 128, 512


def chain(blocks):
    """Each block has six inputs, then matmul, add, gelu, matmul, add, the residual add and layer_norm."""

    def data(name, *shape):
        return pd.data(name=name, shape=shape, dtype="float16")

    with Builder(body := Block()):
        x = data("x", 8, 64, WIDTH)
        for i in range(blocks):
            hidden = pd.gelu(x @ data(f"up{i}", WIDTH, HIDDEN) + data(f"up_bias{i}", HIDDEN), approximate=True)
            total = x + (hidden @ data(f"down{i}", HIDDEN, WIDTH) + data(f"down_bias{i}", WIDTH))
            x = pd.layer_norm(total, data(f"scale{i}", WIDTH), data(f"shift{i}", WIDTH), begin_norm_axis=2)[0]
        pd.fetch(x, name="out")
    return new_program(body)


def cpu_seconds(work, *args):
    gc.collect()
    gc.disable()  # as the commands do
    start = time.process_time()
    work(*args)
    seconds = time.process_time() - start
    gc.enable()
    return seconds


def ours(blocks):
    program = chain(blocks)
    seconds = cpu_seconds(new_pass("fuse_gemm_epilogue").apply, None, program)
    return seconds, [op.name for op in program.walk() if op.name.startswith("pd_op.")]


def paddles(blocks):
    import paddle

    paddle.enable_static()
    program, manager = paddle.static.Program(), paddle.pir.PassManager()
    with tempfile.TemporaryDirectory() as folder:
        save(chain(blocks), path := Path(folder) / "chain.json")
        paddle.base.core.deserialize_pir_program(str(path), program)
    manager.add_pass("fused_gemm_epilogue_pass", {})
    seconds = cpu_seconds(manager.run, program)
    return seconds, [op.name() for op in program.global_block().ops]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs="+", default=[10_000, 50_000], help="sizes for pirkit")
    parser.add_argument("--paddle-ops", type=int, nargs="*", default=[10_000], help="sizes for Paddle")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    rows = [("pirkit", ours, size) for size in args.ops]
    rows += [("Paddle", paddles, size) for size in args.paddle_ops if importlib.util.find_spec("paddle")]
    print(f"{'':8}{'ops':>8}{'ops after':>11}{'fused':>8}{'seconds':>9}")
    for name, measure, size in rows:
        blocks = max(size // OPS_PER_BLOCK, 1)
        seconds, left = min(measure(blocks) for _ in range(args.runs))
        fused = sum("gemm_epilogue" in op for op in left)
        print(f"{name:8}{blocks * OPS_PER_BLOCK + 2:8}{len(left):11}{fused:8}{seconds:9.2f}", flush=True)


if __name__ == "__main__":
    main()
