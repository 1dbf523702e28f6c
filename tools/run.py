"""`pirkit-run`: run a program, on as many ranks as its mesh has."""

import argparse
import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.collector import collector_running
from ..dialects.errors import PirkitError
from ..dialects.interface import Interface
from ..dialects.ir.program import main_function
from ..dialects.ps.job import interface_of, is_job
from ..dialects.types import show_shape
from ..formats.claims import allow_replacing, claim_output, is_same_file
from ..formats.files import write_files
from ..formats.programs import load
from ..formats.weights.checkpoint import (
    NOTES,
    SEED,
    STEP,
    Checkpoint,
    is_results,
    notes_as_state,
)
from ..formats.weights.names import STATE
from ..formats.weights.stored import read_all
from ..formats.weights.tensors import Tensors, read_tensors, write_npz
from ..runtime.launcher import launched_rank
from ..runtime.live import ENGINES, LiveProgram, expect_runnable, position, whole_number
from ..runtime.runner import run, stacked, step_count
from ..runtime.shards import conformed
from .command import load_definitions, run_command
from .listing import table
from .params import read_params
from .progress import showing_progress


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pirkit-run", description="Run a Paddle program, on as many ranks as it has.")
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a file of .mlir or in a form of Paddle's, or a model's folder or prefix")
    add("--inputs", metavar="IN.npz", help="whole input tensors, by name")
    params = "weights, a checkpoint or an earlier -o; later files win (default: the weights beside PROGRAM)"
    add("--params", metavar="FILE", action="append", default=[], help=params)
    add("-o", "--output-file", metavar="OUT.npz", help="each fetch, and state/<name> for each written persistable")
    add("--steps", type=int, metavar="N", help="feed the inputs N times; each fetch gains a leading axis")
    add("--seed", type=int, help="for random ops (default: that of the run that is resumed, or 0)")
    add("--stats", metavar="FILE.json", help="what each rank held and sent in the last step")
    add(
        "--engine",
        choices=list(ENGINES),
        default="sim",
        help="simulated ranks, MPI processes, Paddle's kernels over gloo, or XLA",
    )
    add("--load", metavar="FILE.py", action="append", default=[], help="import ops")
    return parser.parse_args(argv)


def _preview(tensor: np.ndarray) -> str:
    shown = ", ".join(f"{value:.6g}" for value in tensor.reshape(-1)[:4].tolist())
    return shown + ", ..." * (tensor.size > 4)


def _claim_outputs(args: argparse.Namespace, checkpoint: Checkpoint, variables: Interface) -> None:
    """A run may go on in the file that it resumes, if it writes again all that the file holds."""
    written = {*variables.fetches, *(STATE + name for name in (*variables.writes, STEP, SEED, NOTES))}
    for file, contents in checkpoint.files.items():
        is_rewritten = all("/".join(key) in written for key in contents.tensors)
        if is_same_file(file, args.output_file) and is_results(contents) and is_rewritten:
            allow_replacing(file)
    if args.engine == "sim" or not launched_rank():
        claim_output("-o", args.output_file)
        claim_output("--stats", args.stats)


def _stats_file(args: argparse.Namespace, ranks: list[dict[str, Any]]) -> dict[Path, bytes]:
    return {Path(args.stats): json.dumps({"ranks": ranks}).encode()} if args.stats else {}


def _run_step(args: argparse.Namespace, live: LiveProgram, inputs: Tensors, notes: dict[str, Any]) -> Tensors:
    """Gives the results to print."""
    count = step_count(args.steps)
    with live:
        fetches = stacked(live.run(inputs, count), args.steps)
        state = live.read(live.variables.writes)
        if args.output_file:
            state = chain(state, live.position().items() if live.counts_steps else (), notes_as_state(notes).items())
            tensors = chain(fetches.items(), ((STATE + name, x) for name, x in state))
            live.write(Path(args.output_file), tensors, _stats_file(args, live.stats))
            return {}
        shown = fetches or {STATE + name: x for name, x in state}
        if not live.ranks.is_first:
            return {}
    write_files(_stats_file(args, live.stats))
    return shown


def _run_servers(args: argparse.Namespace, program: ModuleOp, inputs: Tensors, params: Tensors) -> Tensors:
    seed = whole_number(params, SEED, 0, "params") if args.seed is None else args.seed
    params.pop(SEED, None)
    result = run(program, inputs, params, steps=args.steps, seed=seed, engine=args.engine, load=args.load)
    if args.engine == "mpi" and launched_rank():
        return {}  # under a launcher, rank 0 writes for all
    state = result.state | (position(int(result.state[STEP]), seed) if STEP in result.state else {})
    state = {STATE + name: x for name, x in state.items()}
    files = {Path(args.output_file): write_npz(result.outputs | state)} if args.output_file else {}
    write_files(files | _stats_file(args, result.ranks))
    fetches = {name: result.outputs[name] for name in interface_of(program).fetches}
    return {} if args.output_file else fetches or result.outputs


def _run(args: argparse.Namespace) -> None:
    load_definitions(args.load)
    program = load(args.program)
    expect_runnable(main_function(program))
    variables = interface_of(program)
    if not variables.fetches and not variables.writes:
        needs = f"; it needs the weights {', '.join(list(variables.state)[:20])}" * bool(variables.state)
        raise PirkitError(f"{args.program}: the program has no outputs: it fetches nothing and writes no state{needs}")
    given = read_tensors(Path(args.inputs)) if args.inputs else {}
    inputs = conformed(variables.inputs, given, "input", args.inputs or f"{args.program}: there is no --inputs")
    checkpoint = read_params(args.params, program, args.program)
    _claim_outputs(args, checkpoint, variables)
    no_params = f"{args.program}: there is no --params, and no .pdiparams beside it"
    source = checkpoint.source if checkpoint.files else no_params
    with collector_running(), showing_progress("running"):
        if is_job(program):
            from ..runtime.ps.running import Run

            given = read_all(checkpoint.given, source)
            params = Run(program).conformed_state(given, source) | {x: given[x] for x in given.keys() & {STEP, SEED}}
            shown = _run_servers(args, program, inputs, params)
        else:
            live = LiveProgram(program, checkpoint.given, source, args.seed, args.engine, args.load)
            notes = checkpoint.notes if any(map(is_results, checkpoint.files.values())) else {}
            del checkpoint  # the ranks will hold the only copy
            shown = _run_step(args, live, inputs, notes)
    if shown:
        print(table([[name, show_shape(x.shape), x.dtype.name, _preview(x)] for name, x in shown.items()]), end="")


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    return run_command("pirkit-run", lambda: _run(args))
