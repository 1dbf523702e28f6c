"""The plans found against the experts' published ones, and a search's time against one compile and report.

Both plans of a model sum their gradients in the same precision. `python benchmarks/planner.py 76B` runs one model.
"""

import sys

from gpt import plan, training_step
from pirkit.planner import find_plan
from pirkit.tools import compile_program
from published import RUNS
from timing import cpu_seconds, in_child

CASES = {"175B": ("Korthikanti", "selective"), "76B": ("Narayanan", "full")}


def published(name):
    return next(run for run in RUNS if run.model.name == name and (run.source, run.recompute) == CASES[name])


def by_hand(name):
    run, totals = published(name), {}
    program = training_step(run)
    seconds = cpu_seconds(lambda: totals.update(compile_program(program, plan(run), cluster=run.cluster)[1]["totals"]))
    return totals["step_seconds"], seconds


def by_search(name):
    run, found = published(name), []
    program = training_step(run)
    fixed = {"passes": {"auto_parallel_master_grad_pass": {}}} if run.has("float32-grads") else None
    seconds = cpu_seconds(lambda: found.append(find_plan(program, run.cluster, fixed=fixed)))
    return found[0].step_seconds, seconds, str(found[0])


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        experts, compiling = in_child(by_hand, name)
        step, searching, summary = in_child(by_search, name)
        print(f"{name} on {published(name).devices:,} devices\n{summary}")
        print(f"  predicted step: {step:.2f} s, against the experts' {experts:.2f} s")
        print(f"  search: {searching:.0f} s, {searching / compiling:.1f} times one compile and report; target 6\n")
