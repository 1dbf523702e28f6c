"""Train a click-through model on generated logs, with two trainers and two servers.

python examples/click_through.py [sim|mpi] [sync|async|half_async|geo]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from pirkit import pir
from pirkit.distributed import CountFilterEntry, InMemoryDataset, Slot, load_checkpoint, train_from_dataset
from pirkit.formats import Plan
from pirkit.passes import apply_plan
from pirkit.pir import ops, optimizer

FIELDS, WIDTH, FILES, LINES = 4, 8, 4, 2000


def write_logs(folder):
    """Each id is a hash with a hidden taste for clicking. A few ids are common, and most are rare."""
    rng = np.random.default_rng(0)
    hashes, tastes = rng.integers(2**62, size=(FIELDS, 2000)), 1.5 * rng.standard_normal((FIELDS, 2000))
    for index in range(FILES):
        chosen = (np.arange(FIELDS), (rng.zipf(1.3, (LINES, FIELDS)) - 1) % 2000)
        clicked = rng.random(LINES) < 1 / (1 + np.exp(-tastes[chosen].sum(1)))
        lines = (f"{FIELDS} {' '.join(map(str, ids))} 1 {int(click)}\n" for ids, click in zip(hashes[chosen], clicked))
        (path := folder / f"part-{index}.txt").write_text("".join(lines))
        yield path


def linear(x, name, width):
    weight = pir.parameter(f"{name}.weight", [x.shape[-1], width])
    return x @ weight + pir.parameter(f"{name}.bias", [width], initializer=0)


def build():
    with pir.program_guard(pir.Program()) as program:
        ids, label = pir.data("ids", [-1, FIELDS], "int64"), pir.data("label", [-1, 1])
        table = pir.parameter("table", [2, WIDTH], initializer=0)  # it grows, so its height does not matter
        hidden = ops.relu(linear(ops.embedding(ids, table).flatten(1), "hidden", 16))
        loss = ops.bce_loss(ops.sigmoid(linear(hidden, "head", 1)), label).mean()
        optimizer.Adam(0.01, lazy_mode=True).minimize(loss)
        pir.fetch(loss, "loss")
    return program


def main(engine="sim", mode="sync"):
    program = build()
    tables = {"table": {"entry": CountFilterEntry(5)}}
    apply_plan(program, Plan.of({"ps": {"trainers": 2, "servers": 2, "mode": mode, "tables": tables}}))
    with tempfile.TemporaryDirectory() as name:
        folder, dataset = Path(name), InMemoryDataset()
        dataset.init(batch_size=64, use_var=[Slot("ids", [-1, FIELDS]), Slot("label", [-1, 1], "float32")])
        dataset.set_filelist(write_logs(folder))
        dataset.load_into_memory()
        dataset.local_shuffle(seed=0)
        saving = {"checkpoint": folder / "checkpoint", "save_every": 50}
        result = train_from_dataset(program, dataset, epochs=2, engine=engine, progress=True, **saving)
        rows = len(load_checkpoint(folder / "checkpoint")["table@IDS"])
    loss = result.history["loss"]
    print(f"the loss fell from {loss[:5].mean():.3f} to {loss[-20:].mean():.3f} in {result.steps} steps")
    print(f"the checkpoint held {rows} rows: one for each id that was seen five times")


if __name__ == "__main__":
    main(*sys.argv[1:])
