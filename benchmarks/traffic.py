"""Bytes that a rank sends in one step, beside JAX's partitioner on the same model and plan.

Both sides get the same weights, and their results must agree. Collectives count as rings. Ours are recorded while
the step runs; JAX's are read from its program for CPU devices, once partitioned and once compiled, with separate
and with packed projections, and the least counts. Exits 1 if we send more.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from llama import MEGATRON, llama_step
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import Plan, load
from pirkit.passes import new_pass
from pirkit.runtime import bytes_sent, run
from pirkit.spmd import annotate
from pirkit.spmd.annotation.plan import matching

HERE = Path(__file__).resolve().parent
MODELS = {"llama": lambda: llama_step(2), "moe": lambda: load(HERE.parent / "tests/models/moe/model.json")}
GRID, BATCH = {"dp": 2, "mp": 2}, {"input_ids": ["dp", "_"], "label": ["dp", "_"]}
TENSOR = MEGATRON | BATCH
VOCABULARY = TENSOR | {"embed.weight": ["mp", "_"], "head.weight": ["_", "mp"]}
AFTER_ROWS = {f"layers.*.{name}.weight": ["dp", "mp", "_"] for name in ("o", "down")}
AFTER_NORMS = {"layers.*.norm?.weight": ["dp", "mp", "_"]}
EXPERTS = {f"layers.*.{name}.*": ["ep", "_", "_"] for name in ("up", "down")}
CASES = {
    "data": ("llama", {"mesh": {"dp": 4}, "shard": BATCH}),
    "tensor": ("llama", {"mesh": GRID, "shard": TENSOR}),
    "sequence": ("llama", {"mesh": GRID, "shard": TENSOR, "activations": AFTER_ROWS}),
    "sequence, by norms": ("llama", {"mesh": GRID, "shard": TENSOR, "activations": AFTER_NORMS}),
    "vocabulary": ("llama", {"mesh": GRID, "shard": VOCABULARY}),
    "vocabulary, sequence": ("llama", {"mesh": GRID, "shard": VOCABULARY, "activations": AFTER_ROWS}),
    "expert": ("moe", {"mesh": {"ep": 4}, "shard": EXPERTS}),
    "expert, tokens split": ("moe", {"mesh": {"ep": 4}, "shard": EXPERTS | {"x": ["ep", "_", "_"]}}),
    "expert, data": ("moe", {"mesh": {"dp": 2, "ep": 2}, "shard": EXPERTS | {"x": ["dp", "_", "_"]}}),
}


def lower(program, plan):
    annotate(main_function(program), Plan.of(plan))
    for name in ("spmd-propagate", "spmd-lower"):
        new_pass(name).apply(None, program)


def tensors_for(ports):
    random = np.random.default_rng(0)

    def draw(name, meta):
        if meta.dtype.kind == "i":
            return random.integers(0, 64, meta.shape)
        is_optimizer_state = name in ports.state and not name.endswith((".weight", ".bias"))
        return (np.full(meta.shape, 0.5) if is_optimizer_state else random.normal(0, 0.3, meta.shape)).astype("f")

    return [{name: draw(name, port.meta) for name, port in group.items()} for group in (ports.inputs, ports.state)]


def ours(model, plan, file):
    """Runs a step. Returns its collectives, its first result, and the same job for JAX, with tensors in `file`."""
    program = MODELS[model]()
    ports = interface(main_function(program))
    inputs, state = tensors_for(ports)
    np.savez(file, **inputs, **state)
    job = {"model": model, "mesh": plan["mesh"], "tensors": str(file)}
    for section in ("shard", "activations"):
        job[section] = {
            name: at for glob, at in plan.get(section, {}).items() for name in matching(glob, inputs | state)
        }
    first = next(iter(ports.fetches))
    lower(program, plan)
    result = run(program, inputs, state)
    return max((rank["collectives"] for rank in result.ranks), key=total), result.outputs[first], job


def total(collectives):
    return round(sum(map(bytes_sent, collectives)))


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = [ours(*case, Path(folder) / f"{index}.npz") for index, case in enumerate(CASES.values())]
        jobs = json.dumps([job for _, _, job in runs])
        done = subprocess.run([sys.executable, HERE / "traffic_jax.py"], input=jobs, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit("the JAX side failed")
    print(f"{'bytes sent per rank':22}{'pirkit':>10}{'JAX':>10}{'ratio':>8}")
    sends_more = False
    for name, (collectives, result, _), ways in zip(CASES, runs, json.loads(done.stdout), strict=True):
        theirs = min(ways, key=lambda way: total(way["collectives"]))
        np.testing.assert_allclose(result, theirs["result"], rtol=1e-3, atol=1e-3, err_msg=f"{name}: models differ")
        we, they = total(collectives), total(theirs["collectives"])
        sends_more |= we > they
        print(f"{name:22}{we:10}{they:10}{we / they:8.3f}")
    sys.exit(sends_more)


if __name__ == "__main__":
    main()
