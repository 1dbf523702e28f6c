"""`-p inference` beside Paddle's optimiser: `python benchmarks/inference.py [FOLDER ...]`.

A folder holds `model.json`, `model.pdiparams` and `inputs.npz`. Both programs go through Paddle Inference, on one CPU
thread. Its optimiser's ops are read from its log, without oneDNN; the times are taken without it and with it.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from pirkit.tools import opt
from timing import ENV, best_in_turn, cpu_seconds

MODELS = Path(__file__).parent.parent / "tests/models"
PLUMBING = {"data", "feed", "fetch", "full", "full_int_array", "assign_value"}
CALLS = 5


def predictor_of(program, onednn=False, logs=False):
    from paddle import inference

    config = inference.Config(str(program), str(Path(program).with_suffix(".pdiparams")))
    config.disable_gpu()
    config.set_cpu_math_library_num_threads(1)
    config.enable_mkldnn() if onednn else config.disable_mkldnn()
    config.switch_ir_debug(True) if logs else config.disable_glog_info()
    return inference.create_predictor(config)


def print_passes(program):
    predictor_of(program, logs=True)


def run_once(program):
    milliseconds(predictor_of(program, onednn=True), dict(np.load(Path(program).with_name("inputs.npz"))))


def in_own_process(function, program):
    command = [sys.executable, "-c", f"import sys, inference; inference.{function}(sys.argv[1])", program]
    return subprocess.run(command, cwd=Path(__file__).parent, env=ENV, capture_output=True, text=True)


def left_by_paddle(program):
    """The ops that compute, after Paddle's own passes."""
    log = in_own_process("print_passes", program).stdout
    listing = log.rpartition("after dead_code_elimination_pass")[2].partition("IRPrinting")[0]
    names = [name.removesuffix("_") for name in re.findall(r'= "?pd_op\.(\w+)', listing)]
    return [name for name in names if name not in PLUMBING]


def milliseconds(predictor, inputs):
    def work():
        for _ in range(CALLS):
            for name, value in inputs.items():
                predictor.get_input_handle(name).copy_from_cpu(value)
            predictor.run()

    return cpu_seconds(work) / CALLS * 1000


def outputs_of(predictor):
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def timed(original, ours, inputs, onednn):
    predictors = [predictor_of(program, onednn) for program in (original, ours)]
    before, after = best_in_turn(*(partial(milliseconds, predictor, inputs) for predictor in predictors), runs=5)
    for want, got in zip(*map(outputs_of, predictors)):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-3 * np.abs(want).max(initial=0))
    return f"{before:.1f} to {after:.1f} ({after / before:.2f})"


def compare(folder, scratch):
    original, ours = folder / "model.json", scratch / f"{folder.name}.json"
    if opt.main([str(original), "-p", "inference", "-o", str(ours)]):
        return
    theirs, left = left_by_paddle(original), left_by_paddle(ours)
    cells = [folder.name, len(theirs), len(left), theirs.count("batch_norm"), left.count("batch_norm")]
    inputs = dict(np.load(folder / "inputs.npz"))
    cells.append(timed(original, ours, inputs, onednn=False))
    has_onednn = in_own_process("run_once", original).returncode == 0  # Paddle may crash
    if has_onednn:
        for_onednn = scratch / f"{folder.name}_onednn.json"
        opt.main([str(original), "-p", "inference{onednn=true}", "-o", str(for_onednn)])
        cells += [timed(original, program, inputs, onednn=True) for program in (ours, for_onednn)]
    else:
        cells += ["Paddle cannot run the original"] * 2
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    folders = [Path(name).resolve() for name in sys.argv[1:]] or [MODELS / name for name in ("resnet", "bert")]
    print("| Model | Ops: Paddle | Ours | Batch norms: Paddle | Ours | ms | ms with oneDNN | and onednn=true |")
    with tempfile.TemporaryDirectory() as name:
        for folder in folders:
            compare(folder, Path(name))
