"""`pirkit-run`: run a program, on as many ranks as its mesh has."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..dialects.errors import PirkitError
from ..dialects.ir.program import main_function
from ..dialects.ps.job import interface_of, is_job
from ..dialects.types import show_shape
from ..formats.claims import claim_output, note_inputs
from ..formats.files import write_files
from ..formats.programs import load, weights_beside
from ..formats.weights.tensors import read_tensors, read_weights, write_npz
from ..runtime.launcher import launched_rank
from ..runtime.runner import ENGINES, expect_runnable, run
from ..runtime.shards import conformed
from .collector import collector_running
from .command import load_definitions, run_command
from .listing import table
from .progress import showing_progress


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pirkit-run", description="Run a Paddle program, on as many ranks as it has.")
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a file of .mlir or in a form of Paddle's, or a model's folder or prefix")
    add("--inputs", metavar="IN.npz", help="whole input tensors, by name")
    add("--params", metavar="FILE", help=".pdiparams, .pdparams, .safetensors or .npz (default: beside PROGRAM)")
    add("-o", "--output-file", metavar="OUT.npz", help="each fetch, and state/<name> for each written persistable")
    add("--steps", type=int, metavar="N", help="feed the inputs N times; each fetch gains a leading axis")
    add("--seed", type=int, default=0, help="for random ops")
    add("--stats", metavar="FILE.json", help="what each rank held and sent in the last step")
    add(
        "--engine",
        choices=list(ENGINES),
        default="sim",
        help="simulated ranks, MPI processes, or Paddle's kernels over gloo",
    )
    add("--load", metavar="FILE.py", action="append", default=[], help="import ops")
    return parser.parse_args(argv)


def _preview(tensor: np.ndarray) -> str:
    shown = ", ".join(f"{value:.6g}" for value in tensor.reshape(-1)[:4].tolist())
    return shown + ", ..." * (tensor.size > 4)


def _run(args: argparse.Namespace) -> None:
    load_definitions(args.load)
    program = load(args.program)
    expect_runnable(main_function(program))
    variables = interface_of(program)
    if not variables.fetches and not variables.writes:
        needs = f"; it needs the weights {', '.join(list(variables.state)[:20])}" * bool(variables.state)
        raise PirkitError(f"{args.program}: the program has no outputs: it fetches nothing and writes no state{needs}")
    weights = args.params or weights_beside(args.program)
    given = read_tensors(Path(args.inputs)) if args.inputs else {}
    inputs = conformed(variables.inputs, given, "input", args.inputs or f"{args.program}: there is no --inputs")
    given = read_weights(Path(weights), program) if weights else {}
    source = str(weights or f"{args.program}: there is no --params, and no .pdiparams beside it")
    if is_job(program):
        from ..runtime.ps.running import Run

        params = Run(program).conformed_state(given, source)
    else:
        params = conformed(variables.state, given, "parameter", source)
    note_inputs(weights_beside(args.program))
    claim_output("-o", args.output_file)
    claim_output("--stats", args.stats)
    with collector_running(), showing_progress("running"):
        result = run(program, inputs, params, steps=args.steps, seed=args.seed, engine=args.engine, load=args.load)
    if args.engine == "mpi" and launched_rank():
        return  # under a launcher, rank 0 writes for all
    files = {Path(args.output_file): write_npz(result.outputs)} if args.output_file else {}
    if args.stats:
        files[Path(args.stats)] = json.dumps({"ranks": result.ranks}).encode()
    write_files(files)
    if not args.output_file:
        shown = {name: x for name, x in result.outputs.items() if name in variables.fetches or not variables.fetches}
        print(table([[name, show_shape(x.shape), x.dtype.name, _preview(x)] for name, x in shown.items()]), end="")


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    return run_command("pirkit-run", lambda: _run(args))
