"""From a Llama AdamW step that Paddle saved, and a cluster, to a plan that is found, verified and run."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from pirkit.formats import load, save
from pirkit.planner import find_plan
from pirkit.runtime import bytes_sent, run
from pirkit.tools import compile_program
from pirkit.verify import verify_programs

FOLDER = Path(__file__).resolve().parent / "llama_adamw"
CLUSTER = FOLDER / "cluster.toml"


def show_traffic(rank):
    traffic = defaultdict(list)
    for collective in rank["collectives"]:
        traffic["+".join(collective["axes"]), collective["kind"]].append(bytes_sent(collective))
    for (axes, kind), sizes in sorted(traffic.items()):
        print(f"  {len(sizes):3} x {kind} over {axes}: {sum(sizes):,.0f} bytes")


def main(output=Path("build/demo")):
    model = load(FOLDER / "model.json")
    inputs, state = dict(np.load(FOLDER / "inputs.npz")), dict(np.load(FOLDER / "state.npz"))
    alone = run(model, inputs, state).ranks[0]["peak_bytes"]
    print(f"A Llama AdamW step of {sum(1 for _ in model.walk()):,} ops needs {alone / 1024:,.0f} KiB on one device.")
    print("The cluster has four devices of 400 KiB.")

    print("\n1. Find a plan, with the fusions as a fixed choice\n")
    found = find_plan(model, CLUSTER, fixed={"passes": {"fuse": {}}}, progress=lambda line: print(f"  {line}"))
    print(f"\n{found}\n\n{found.text}")

    print("2. Compile it, and show without running that it computes the same\n")
    program, report = compile_program(model, found.plan, cluster=CLUSTER)
    verdict = verify_programs(model, program)
    assert verdict, verdict
    print(f"  {verdict}")

    print("\n3. Run three steps on simulated ranks. In each, rank 0 sends\n")
    result = run(program, inputs, state, steps=3)
    show_traffic(result.ranks[0])
    peak = max(rank["peak_bytes"] for rank in result.ranks)
    paddles = np.load(FOLDER / "expected.npz")["loss"]
    np.testing.assert_allclose(result.outputs["loss"], paddles, rtol=1e-4)
    assert peak <= found.device_bytes
    print(f"\nCheck passed: the measured peak is {peak / 1024:.0f} KiB, and the losses are Paddle's.")
    print(f"  on {len(result.ranks)} ranks:", *(f"{loss:.5f}" for loss in result.outputs["loss"]))
    print("  in Paddle: ", *(f"{loss:.5f}" for loss in paddles))

    output.mkdir(parents=True, exist_ok=True)
    found.save(output / "plan.toml")
    report.save(output / "report.html")
    save(program, output / "llama.mlir")
    print(f"\nWrote plan.toml, report.html and llama.mlir to {output}")


if __name__ == "__main__":
    main()
