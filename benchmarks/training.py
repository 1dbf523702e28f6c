"""What the training passes deliver on a Llama AdamW step, measured by running it on simulated ranks."""

from llama import llama_step
from pirkit.formats import Plan
from pirkit.passes import apply_plan
from pirkit.runtime import Checker, bytes_sent, run

RANKS, STAGES, MICRO_BATCHES = 4, 4, 8


def measure(step, checker, sections):
    program = step.clone()
    reports = apply_plan(program, Plan.of(sections))
    return run(program, checker.inputs, checker.params).ranks[0], reports


def main():
    step = llama_step(4)
    checker = Checker(step)
    parameters = sum(x.nbytes for name, x in checker.params.items() if name.endswith(".weight"))
    print(f"dp={RANKS}: state on a rank, traffic against plain, messages")
    plans = {"plain": {}, "buckets": {"fuse_all_reduce": {}}}
    plans |= {f"sharding, stage {n}": {"auto_parallel_sharding": {"stage": n}} for n in (1, 2, 3)}
    plain = None
    for name, passes in plans.items():
        rank, _ = measure(step, checker, {"mesh": {"dp": RANKS}, "shard": {"input_ids": ["dp", "_"]}, "passes": passes})
        traffic = sum(map(bytes_sent, rank["collectives"]))
        plain = plain or traffic
        figures = f"state {rank['state_bytes'] / parameters:.2f} x parameters, peak {rank['peak_bytes']:,} bytes"
        print(f"  {name:18} {figures}, traffic {traffic / plain:.2f}, {len(rank['collectives'])} messages")
    print(f"pp={STAGES}, {MICRO_BATCHES} micro-batches: the timeline, and the first stage's working memory")
    for name in ("FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP"):
        passes = {f"pipeline_scheduler_{name}": {"num_micro_batches": MICRO_BATCHES}}
        rank, reports = measure(step, checker, {"mesh": {"pp": STAGES}, "passes": passes})
        ticks = reports[-1].notes[-1].partition(",")[0]
        print(f"  {name:10} {ticks:11} {rank['peak_bytes'] - rank['state_bytes']:,} bytes")


if __name__ == "__main__":
    main()
