"""Verifying a Llama 405B step against compiling it, as commands, on 8,192 ranks; and with all sizes and the mesh small.

python benchmarks/verification.py [LAYERS]
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from pirkit.formats import save
from timing import best_in_turn, process_cost

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import plan_llama_70b as llama

FULL = {"HIDDEN": 16384, "INNER": 53248, "HEADS": 128, "VOCABULARY": 128256, "BATCH": 2048, "SEQUENCE": 8192}
SMALL = {"HIDDEN": 256, "INNER": 512, "HEADS": 16, "VOCABULARY": 512, "BATCH": 128, "SEQUENCE": 32}


def plan(dp, mp, pp):
    shard = "".join(f"{json.dumps(name)} = {json.dumps(at)}\n" for name, at in llama.PLAN["shard"].items())
    passes = 'auto_parallel_sharding = {stage = 1, axis = "dp"}\npipeline_scheduler_1F1B = {num_micro_batches = 32}\n'
    return f'[mesh]\npp = {pp}\ndp = {dp}\nmp = {mp}\n[shard]\n{shard}[pipeline]\naxis = "pp"\n[passes]\n{passes}'


def main(layers=126):
    for name, sizes, mesh in (("405B", FULL, (64, 8, 16)), ("small", SMALL, (2, 2, 2))):
        vars(llama).update(sizes, LAYERS=int(layers))
        with tempfile.TemporaryDirectory() as folder:
            before, after, plan_file = (Path(folder, file) for file in ("before.mlir", "after.mlir", "plan.toml"))
            save(llama.training_step(), before)
            plan_file.write_text(plan(*mesh))
            (compiling, _), (verifying, peak) = best_in_turn(
                partial(process_cost, "pirkit-opt", before, "--plan", plan_file, "-o", after),
                partial(process_cost, "pirkit-verify", before, after),
            )
        print(f"{name} on {mesh}: compiling {compiling:.1f} s, verifying {verifying:.1f} s in {peak:.0f} MiB", end="")
        print(f": {verifying / compiling:.2f} times as long")


if __name__ == "__main__":
    main(*sys.argv[1:])
