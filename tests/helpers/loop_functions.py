"""Loops as people write them. `python tests/helpers/loop_functions.py NAME...` saves them in tests/formats/loops.

The files are kept, because Paddle's tracer now and then crashes on a loop.
"""

import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "formats/loops"


def named_inside(x, turns):
    for _ in range(turns):
        step = x.sin()
        x = x - step
    return x * step


def scalar_becomes_matrix(x, turns):
    total = x.sum()
    for _ in range(turns):
        total = total.mean() * x + total
    return total * 2


def count_becomes_float(x, turns):
    total = 0
    for _ in range(turns):
        total = total + x.sum()
    return total * 2


def index_widens(x, turns):
    best = x[0].astype("int32")
    for _ in range(turns):
        x = (x * 5).sin()
        best = x.argmin(0)
    return best + 1


def flag_becomes_vector(x, turns):
    go = turns > 0
    while go:
        x = x / 2
        go = (x * x).sum().unsqueeze(0) > 0.1
    return x * 2


def nested(x, turns):
    total = 0
    for _ in range(turns):
        inner = x.max()
        for _ in range(turns):
            inner = inner + x[0]
        total = total + inner.sum() if x.sum() < 100 else total + x.min()
    return total * 2


def grows(x, turns):
    rows = x * 1
    for _ in range(turns):
        rows = rows.tile([2, 1]) + 1
    return rows * 2


def slices_by_a_tensor(x, turns):
    for turn in range(turns):
        part = x[turn % 2, 1:] * x[turn % 2, :2]
        x = x + part.sum()
    return part * 2


if __name__ == "__main__":
    import paddle

    specs = [paddle.static.InputSpec([-1, 3], "float32", "x"), paddle.static.InputSpec([], "int64", "turns")]
    for name in sys.argv[1:]:
        paddle.jit.save(paddle.jit.to_static(globals()[name], specs, full_graph=True), str(FOLDER / name))
        (FOLDER / f"{name}.pdiparams.info").unlink(missing_ok=True)
