"""Each pass on a Llama AdamW step of 80 layers against one of 8, and the memory of a whole job on large programs.

With --calls, a pass's work is counted in millions of function calls, which the processor's caches do not affect.
"""

import cProfile
import gc
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from llama import MEGATRON, llama_step
from pirkit.formats import Plan, save
from pirkit.passes import apply_plan
from pirkit.passes.registry import canonical, pass_names
from timing import in_child, process_cost

MESH = {"mesh": {"dp": 2, "mp": 2}, "shard": MEGATRON}
PIPELINE = {"mesh": {"dp": 2, "mp": 2, "pp": 4}, "shard": MEGATRON, "pipeline": {"axis": "pp"}}
GROUPS = [
    "cse dce canonicalize fuse fuse_all_reduce build_cinn unfuse",
    "auto_parallel_amp auto_parallel_master_grad_pass auto_parallel_recompute auto_parallel_sharding "
    "auto_parallel_data_parallel_optimization auto_parallel_supplement_explicit_dependencies",
    "auto_parallel_fp16 auto_parallel_gradient_merge_pass auto_parallel_grad_clip allreduce_matmul_grad_overlapping",
    "auto_parallel_quantization auto_parallel_c_embedding_pass replace_with_parallel_cross_entropy "
    "auto_parallel_sequence_parallel_optimization auto_parallel_fused_linear_promotion",
]
OPTIONS = {"auto_parallel_sharding": {"stage": 2, "axis": "dp"}, "auto_parallel_gradient_merge_pass": {"k_steps": 2}}
ALONG = {"1F1B": {"auto_parallel_sync_shared_params": {}}, "FThenB": {"auto_parallel_recompute_pir": {}}}
PLANS = [MESH | {"passes": {name: OPTIONS.get(name, {}) for name in group.split()}} for group in GROUPS]
PLANS += [
    PIPELINE | {"passes": {f"pipeline_scheduler_{name}": {"num_micro_batches": 8}, **ALONG.get(name, {})}}
    for name in ("1F1B", "FThenB", "Eager1F1B", "VPP", "ZBH1")
]
PLANS += [
    {"ps": {"trainers": 2, "servers": 2, **more}}
    for more in ({"devices": {"layers.1.*": "gpu:1"}}, {"mode": "geo"}, {"use_ps_gpu": True})
]
PLANS += [{"ps": {"mode": "fl", "devices": {"layers.1.*": "gpu:1"}}}]
NOTICEABLE = 0.02
"""A pass that takes less on the large program is not worth a ratio."""


def by_pass(layers, plan, counts_calls):
    program, seconds, profile = llama_step(layers), Counter(), cProfile.Profile()
    gc.disable()  # as the commands do
    time.perf_counter = time.process_time  # the manager's clock
    if counts_calls:
        time.perf_counter = lambda: sum(entry.callcount for entry in profile.getstats()) / 1e6
        profile.enable()
    for report in apply_plan(program, Plan.of(plan)):
        seconds[canonical(report.name)] += report.seconds
    return seconds


def side_by_side(plan, runs, counts_calls):
    """The small program runs again and again while the large one does, since a machine's speed drifts."""
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(lambda: [in_child(by_pass, 80, plan, counts_calls) for _ in range(runs)])
        small = [in_child(by_pass, 8, plan, counts_calls)]
        while not counts_calls and not large.done():
            small.append(in_child(by_pass, 8, plan, counts_calls))
    return {name: [mean(run[name] for run in side) for side in (small, large.result())] for name in small[0]}


def passes(runs, counts_calls):
    rows = {}
    for plan in PLANS:
        rows |= {name: row for name, row in side_by_side(plan, runs, counts_calls).items() if name not in rows}
    print(f"{'pass':50}{'8 layers':>10}{'80 layers':>10}{'ratio':>7}")
    for name, (small, large) in rows.items():
        ratio = f"{large / small:7.1f}{'  MISSED' * (large > 10 * small)}" if large > NOTICEABLE else ""
        print(f"{name:50}{small:10.3f}{large:10.3f}{ratio}")
    print("not run here:", ", ".join(name for name in pass_names() if name not in (*rows, "fuse")) or "none")


def write(layers, path):
    program = llama_step(layers)
    save(program, path)
    return sum(1 for _ in program.walk())


def memory(folder):
    shard = "\n".join(f'"{glob}" = {entries}' for glob, entries in MEGATRON.items())
    (plan := folder / "plan.toml").write_text(f"[mesh]\ndp = 2\nmp = 2\n[shard]\n{shard}\n[passes]\nfuse = {{}}\n")
    for layers, target in ((82, 500), (410, 2000)):
        ops = in_child(write, layers, folder / "model.json")
        seconds, peak = process_cost("pirkit-opt", folder / "model.json", "--plan", plan)
        print(f"read, fuse, shard and print {ops} ops: {seconds:.1f} s, {peak:.0f} MB, target {target} MB")


if __name__ == "__main__":
    if "--calls" in sys.argv:
        passes(runs=1, counts_calls=True)
        sys.exit()
    passes(runs=3, counts_calls=False)
    with tempfile.TemporaryDirectory() as scratch:
        memory(Path(scratch))
