"""CPU time of fuse_gemm_epilogue on a chain of feed-forward blocks, and of Paddle's pass on the same program.

The program is in float16, because Paddle's pass leaves float32 alone. Paddle needs minutes for 50,000 ops.
"""

import tempfile
from pathlib import Path

from pirkit.dialects import Builder, pd
from pirkit.dialects.ir.program import new_program
from pirkit.formats import load, save
from pirkit.passes import new_pass
from timing import best_in_turn, cpu_seconds, in_child, show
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


def ours(path):
    program, fusion = load(path), new_pass("fuse_gemm_epilogue")
    seconds = cpu_seconds(fusion.apply, None, program)
    return seconds, sum("gemm_epilogue" in op.name for op in program.walk())


def paddles(path):
    import paddle

    paddle.enable_static()
    program, manager = paddle.static.Program(), paddle.pir.PassManager()
    paddle.base.core.deserialize_pir_program(path, program)
    manager.add_pass("fused_gemm_epilogue_pass", {})
    seconds = cpu_seconds(manager.run, program)
    return seconds, sum("gemm_epilogue" in op.name() for op in program.global_block().ops)


def compare(ops, target, runs):
    with tempfile.TemporaryDirectory() as folder:
        save(chain(ops // OPS_PER_BLOCK), path := Path(folder) / "chain.json")
        we, they = best_in_turn(lambda: in_child(ours, path), lambda: in_child(paddles, path), runs=runs)
    assert we[1] == they[1], "the two passes fuse different numbers of layers"
    show(f"fuse_gemm_epilogue, {ops} ops, {we[1]} rewrites / Paddle", we[0], they[0], target)


if __name__ == "__main__":
    compare(10_000, 0.2, runs=3)
    compare(50_000, 0.02, runs=1)
