"""Fuse and shard a Llama AdamW step that Paddle saved, and check that its results stay the same."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from pirkit.formats import load, load_plan, save
from pirkit.passes import apply_plan
from pirkit.runtime import Checker, bytes_sent, run

FOLDER = Path(__file__).resolve().parent / "llama_adamw"


def main(output=Path("build/demo")):
    program, plan = load(FOLDER / "model.json"), load_plan(FOLDER / "plan.toml")
    inputs, state = dict(np.load(FOLDER / "inputs.npz")), dict(np.load(FOLDER / "state.npz"))
    before = run(program, inputs, state).ranks[0]
    print(f"A Llama AdamW step of {sum(1 for _ in program.walk()):,} ops, on the mesh {plan.mesh}")

    checker = Checker(program, inputs, state)
    reports = apply_plan(program, plan, after_each=checker.check_pass)
    result = run(program, inputs, state, steps=3)

    print("\nFused")
    fused = sum((Counter(report.applied) for report in reports if report.name.startswith("fuse")), Counter())
    for pattern, times in fused.items():
        print(f"  {times:3} x {pattern}")

    print("\nSent by each rank in a step")
    traffic = defaultdict(list)
    for collective in result.ranks[0]["collectives"]:
        traffic["+".join(collective["axes"]), collective["kind"]].append(bytes_sent(collective))
    for (axes, kind), sizes in sorted(traffic.items()):
        print(f"  {len(sizes):3} x {kind} over {axes}: {sum(sizes):9,.0f} bytes")

    print(f"\n{'Bytes on each rank':20}{'before':>10}{'after':>10}")
    for label, key in (("state", "state_bytes"), ("peak", "peak_bytes")):
        print(f"  {label:18}{before[key]:10,}{result.ranks[0][key]:10,}")

    paddles = np.load(FOLDER / "expected.npz")["loss"]
    np.testing.assert_allclose(result.outputs["loss"], paddles, rtol=1e-4)
    print(f"\nCheck passed: the loss and {len(checker.expected) - 1} tensors of state are equal after each pass.")
    print(f"  loss on {plan.mesh.size} ranks:", *(f"{loss:.5f}" for loss in result.outputs["loss"]))
    print("  loss in Paddle: ", *(f"{loss:.5f}" for loss in paddles))

    output.mkdir(parents=True, exist_ok=True)
    save(program, output / "llama.mlir")
    save(program, output / "rank0.json", state, rank=0)
    print(f"\nWrote {output / 'llama.mlir'}, and rank 0's program for Paddle, {output / 'rank0.json'}")


if __name__ == "__main__":
    main()
