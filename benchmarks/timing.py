"""What the benchmarks of compile time share. All times are CPU seconds."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ENV = {**os.environ, "OMP_NUM_THREADS": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def cpu_seconds(work, *args):
    gc.collect()
    gc.disable()  # as the commands do
    start = time.process_time()
    work(*args)
    seconds = time.process_time() - start
    gc.enable()
    return seconds


def process_cost(*command):
    """The seconds of a whole process, and its peak memory in MB."""
    child = subprocess.Popen(list(map(str, command)), env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def in_child(function, *args):
    """Call a benchmark's function in a fresh process, where no cache is warm. Arguments and result go as JSON."""
    file = Path(function.__code__.co_filename)
    call = f"print(json.dumps({file.stem}.{function.__name__}(*json.loads(sys.argv[1]))))"
    command = [sys.executable, "-c", f"import json, sys, {file.stem}; {call}", json.dumps(args, default=str)]
    done = subprocess.run(command, cwd=file.parent, env=ENV, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def best_in_turn(*measures, runs=3):
    """The least of each. They take turns, so that a slow spell of the machine falls on all of them."""
    return [min(series) for series in zip(*([measure() for measure in measures] for _ in range(runs)))]


def show(work, ours, theirs, target=None):
    verdict = "" if target is None else f", target {target}" + "  MISSED" * (ours > target * theirs)
    print(f"{work:58}{ours:7.2f}{theirs:8.2f}   ratio {ours / theirs:.3f}{verdict}", flush=True)
