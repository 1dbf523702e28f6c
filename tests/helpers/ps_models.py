"""Small click models, and their jobs, for the tests of parameter servers."""

import numpy as np
import pytest
from pirkit import pir
from pirkit.pir import ops, optimizer
from pirkit.runtime import run
from support import apply

ROWS, WIDTH = 41, 4


def slow(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.sweep) for case in cases]


def click_model(make_optimizer=lambda: optimizer.SGD(0.1), batch=-1, rows=ROWS, hidden=None):
    """One table that is looked up twice, with padding. `hidden` is a step between the two layers."""
    with pir.program_guard(pir.Program()) as program:
        ids, more = pir.data("ids", [batch, 3], "int64"), pir.data("more", [batch, 2], "int64")
        label, table = pir.data("label", [batch, 1]), pir.parameter("table", [rows, WIDTH])
        x = ops.embedding(ids, table).sum(1) + ops.embedding(more, table, padding_idx=0).sum(1)
        x = ops.tanh(x @ pir.parameter("up.weight", [WIDTH, 5]) + pir.parameter("up.bias", [5], initializer=0.1))
        x = hidden(x) if hidden else x
        error = x @ pir.parameter("head.weight", [5, 1]) + pir.parameter("head.bias", [1], initializer=0) - label
        loss = (error * error).mean()
        if make_optimizer:
            make_optimizer().minimize(loss)
        pir.fetch(loss, "loss")
    return program


def clicks(size, seed=0, rows=ROWS):
    rng = np.random.default_rng(seed)
    ids, more = rng.integers(rows, size=(size, 3)), rng.integers(min(rows, 4), size=(size, 2))
    return {"ids": ids, "more": more, "label": (ids[:, :1] % 2).astype("float32")}


def job(program, passes=None, **settings):
    """It has been through its text form."""
    plan = {"ps": {"trainers": 2, "servers": 2, **settings}, "passes": passes or {}}
    return apply(getattr(program, "module", program), plan=plan)


def in_one_process(program, batches, state=None):
    """The losses, and what was written."""
    losses, written = [], {}
    for batch in batches:
        result = run(program, batch, (state or {}) | written)
        losses.append(result.outputs["loss"])
        written = result.state
    return np.stack(losses), written


def write_slots(path, batch):
    rows = zip(*(x.tolist() for x in batch.values()))
    path.write_text("".join(" ".join(f"{len(x)} {' '.join(map(str, x))}" for x in row) + "\n" for row in rows))
    return path
