"""`pirkit-plan`: find the fastest plan that fits a cluster."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..formats.claims import claim_output
from ..formats.cluster import load_cluster
from ..formats.files import write_files
from ..formats.plan import load_plan
from ..formats.programs import load
from ..formats.weights.tensors import read_tensors
from ..planner import find_plan
from .command import load_definitions, run_command
from .library import compile_program
from .report.document import is_page


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pirkit-plan", description="Find the fastest plan that fits a cluster.")
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a program in any format, or a model's folder")
    add("--cluster", metavar="FILE.toml", required=True, help="the devices and their network")
    add("-o", dest="output", metavar="PLAN.toml", help="write the plan here (default: standard output)")
    add("--fixed", metavar="PLAN.toml", help="the choices that are already made")
    add("--top", metavar="N", type=int, default=3, help="how many plans to compile and compare (default: 3)")
    add("--report", metavar="FILE", help="write what the plan found costs, as x.html or x.json")
    add("--inputs", metavar="IN.npz", help="inputs, for their dynamic sizes")
    add("--load", metavar="FILE.py", action="append", default=[], help="import ops and passes")
    return parser.parse_args(argv)


def _show(line: str) -> None:
    print(f"pirkit-plan: {line}", file=sys.stderr, flush=True)


def _plan(args: argparse.Namespace) -> None:
    load_definitions(args.load)
    cluster = load_cluster(args.cluster)
    fixed = load_plan(args.fixed) if args.fixed else None
    inputs = read_tensors(Path(args.inputs)) if args.inputs else None
    if args.report:
        is_page(args.report)
    module = load(args.program)
    claim_output("-o", args.output)
    claim_output("--report", args.report)

    found = find_plan(module, cluster, fixed=fixed, inputs=inputs, top=args.top, progress=_show)
    files = {Path(args.output): found.text.encode()} if args.output else {}
    if args.report:
        _show("writing the report")
        report = compile_program(module, found.plan, inputs=found.inputs, cluster=cluster).report
        files[Path(args.report)] = report.contents(args.report)
    write_files(files)
    print(found, file=sys.stdout if args.output else sys.stderr)
    if not args.output:
        print(found.text, end="")


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    return run_command("pirkit-plan", lambda: _plan(args))
