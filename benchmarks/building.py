"""CPU time to build a chain of feed-forward blocks in Python, with pirkit.pir and with Paddle's static graph.

Both make the same calls, with the garbage collector on. Each run has widths of its own, so that no inferred shape is
left over from the one before; `--distinct` gives each block its own, so that none is ever used twice.
"""

import argparse
import gc
import importlib.util
import time

from pirkit import pir

OPS_PER_BLOCK = 10


def chain(data, ops, blocks, width, is_distinct):
    """Each block has three inputs, two products, two sums, gelu, softmax and a multiplication."""
    x = data("x", [-1, 64, width], "float32")
    for i in range(blocks):
        inner, outer = (2 * width + i, width + i + 1) if is_distinct else (2 * width, width)
        up, bias = data(f"up{i}", [x.shape[-1], inner], "float32"), data(f"bias{i}", [inner], "float32")
        y = ops.gelu(x @ up + bias, False) @ data(f"down{i}", [inner, outer], "float32")
        x = y + ops.softmax(y, -1) * y


def ours(*options):
    with pir.program_guard(pir.Program()) as program:
        chain(pir.data, pir.ops, *options)
    return program


def paddles(*options):
    import paddle

    def data(name, shape, dtype):
        # Not paddle.static.data, which searches the block each time and would be far slower.
        return paddle._pir_ops.data(name, shape, paddle.float32, paddle.base.core.Place())

    paddle.enable_static()
    with paddle.static.program_guard(program := paddle.static.Program(), paddle.static.Program()):
        chain(data, paddle._C_ops, *options)
    return program


def measure(build, *options):
    gc.collect()
    start = time.process_time()
    program = build(*options)
    return time.process_time() - start, program.num_ops()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--distinct", action="store_true")
    args = parser.parse_args()
    rows, best = {"pirkit": ours} | ({"Paddle": paddles} if importlib.util.find_spec("paddle") else {}), []
    print(f"{'':8}{'ops':>8}{'seconds':>9}")
    for name, build in rows.items():
        build(1, 8, False)
        widths = [100_000 * (run + 1) for run in range(args.runs)]
        seconds, count = min(measure(build, args.ops // OPS_PER_BLOCK, width, args.distinct) for width in widths)
        best.append(seconds)
        print(f"{name:8}{count:8}{seconds:9.2f}", flush=True)
    if len(best) == 2:
        print(f"pirkit takes {best[0] / best[1]:.2f} of Paddle's time")


if __name__ == "__main__":
    main()
