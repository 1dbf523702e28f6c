"""`pirkit-opt`: read a program, run passes on it, and write it."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.errors import PirkitError, suggest
from ..dialects.ps.job import interface_of
from ..formats.files import STDIN, write_files
from ..formats.locating import find_program
from ..formats.mlir.text import new_context, print_mlir
from ..formats.plan import Plan, load_plan
from ..formats.programs import parse, read_text, weights_beside
from ..formats.weights.tensors import Tensors, read_tensors, read_weights
from ..passes.base import Pass, Report
from ..passes.registry import canonical, find_pass, new_pass, parse_passes
from ..runtime.shards import conformed
from .command import load_definitions, run_command
from .compiling import Compilation, report_on
from .listing import describe_program, list_ops, list_passes
from .progress import showing_progress

if TYPE_CHECKING:
    from ..verify.checker import Checker

_SEPARATOR = "// -----"


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pirkit-opt", description="Fuse, shard, check and convert Paddle programs.")
    add = parser.add_argument
    add("input", nargs="?", metavar="INPUT", help=".mlir, Paddle's JSON or text, or a model's folder (default: stdin)")
    add("-p", "--passes", metavar="PIPELINE", help="passes to run in this order, as a,b{option=1}")
    add("--plan", metavar="PLAN.toml", help="a mesh, placements and passes; with -p it only annotates")
    add("-o", "--output-file", metavar="OUT", help="x.json gets Paddle's JSON, any other name .mlir (default: stdout)")
    add("--rank", type=int, metavar="N", help="with -o x.json: write this rank's program, weights and process groups")
    add("--target", choices=["cpu", "gpu"], help="with --rank: whose collectives Paddle will run (default: cpu)")
    add("--check", action="store_true", help="run the program after each pass, and fail if a result changes")
    add("--inputs", metavar="IN.npz", help="inputs for --check (default: seeded), and dynamic sizes for --report")
    add("--params", metavar="FILE", help="weights for --check and -o x.json (default: the .pdiparams beside INPUT)")
    add("--explain", metavar="PATTERN_OR_PASS", help="say what stopped each near match")
    add("--report", metavar="FILE", help="write what the plan costs and what each pass did, as x.html or x.json")
    add("--load", metavar="FILE.py", action="append", default=[], help="import passes, patterns, ops and rules")
    add("--describe", action="store_true", help="list the inputs, parameters and fetches that a plan can name")
    add("--list-passes", action="store_true", help="list the passes")
    add("--list-ops", action="store_true", help="list the ops")
    add("--split-input-file", action="store_true", help=f"take each part between '{_SEPARATOR}' lines by itself")
    add("--verify-diagnostics", "--parsing-diagnostics", action="store_true", help="print errors, and exit with 0")
    add("--print-between-passes", action="store_true", help="print the IR after each pass but the last")
    add("--print-op-generic", action="store_true", help="print MLIR's generic form")
    add("--allow-unregistered-dialect", action="store_true", help="accept ops of unknown dialects in .mlir")
    return parser.parse_args(argv)


def _chunks(text: str, split: bool) -> Iterator[tuple[str, int]]:
    line = 1
    for chunk in re.split(rf"(?m)^{_SEPARATOR}.*$", text) if split else [text]:
        yield chunk, line
        line += chunk.count("\n")


def _pattern_names(step: ModulePass) -> list[str]:
    parts = step.parts() if isinstance(step, Pass) else []
    return [pattern.name for part in parts for pattern in getattr(part, "patterns", ())]


class _Job:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.path = args, None if args.input in (None, "-") else find_program(args.input)
        self.plan = load_plan(args.plan) if args.plan else Plan()
        self.pipeline = None if args.passes is None else parse_passes(args.passes)
        self.jobs: list[Compilation] = []
        self.weights: Tensors | None = None
        self.to_paddle = args.output_file is not None and args.output_file.lower().endswith(".json")
        if self.to_paddle and (args.split_input_file or args.describe):
            raise PirkitError(f"{args.output_file}: Paddle's JSON holds one program, and no description")
        if (args.rank is not None and not self.to_paddle) or (args.target and args.rank is None):
            raise PirkitError("one rank's program is written with --rank N -o x.json; .mlir serves all ranks")
        if args.report:
            from .report.document import is_page

            is_page(args.report)
        self.inputs = read_tensors(Path(args.inputs)) if args.inputs and (args.check or args.report) else None

    def checker(self, module: ModuleOp) -> "Checker":
        from ..verify.checker import Checker

        ports, args = interface_of(module), self.args
        inputs = conformed(ports.inputs, self.inputs, "input", args.inputs) if self.inputs is not None else None
        with showing_progress("running the original"):
            return Checker(module, inputs, self.weights)

    def compilation(self, module: ModuleOp) -> Compilation:
        pipeline = self.pipeline if self.args.plan else self.pipeline or []
        job = Compilation(module, self.plan, pipeline, is_reported=bool(self.args.report))
        passes = job.passes
        if (name := self.args.explain) is not None:
            if not passes and find_pass(name):
                passes.append(new_pass(name))
            parts = [part for step in passes for part in (step, *(step.parts() if isinstance(step, Pass) else ()))]
            known = {canonical(known) for step in parts for known in (step.name, *_pattern_names(step))}
            if canonical(name) not in known and not (name == "fuse" and name in self.plan.passes):
                raise PirkitError(f"--explain {name}: no such pass or pattern runs{suggest(canonical(name), known)}")
        return job

    def transform(self, module: ModuleOp) -> None:
        args = self.args
        if (args.check or self.to_paddle) and (source := args.params or weights_beside(self.path)):
            state = interface_of(module).state
            self.weights = conformed(state, read_weights(Path(source), module), "parameter", str(source))
        job = self.compilation(module)
        passes, checker = job.passes, self.checker(module) if args.check else None

        def after_each(step: ModulePass, module: ModuleOp) -> None:
            if args.print_between_passes and step is not passes[-1]:
                print(f"IR after {step.name}:\n{print_mlir(module, args.print_op_generic)}")
            if checker:
                with showing_progress(f"checking {step.name}"):
                    checker.check_pass(step, module)

        job.run(after_each, explain=bool(args.explain))
        self.jobs += [job] * bool(args.report)
        if args.explain:
            self.explain(job.reports)
        if checker:
            print(
                f"check passed: {len(checker.expected)} results are equal after each of {len(passes)} passes",
                file=sys.stderr,
            )

    def explain(self, reports: Sequence[Report]) -> None:
        name = canonical(self.args.explain)
        is_pass = find_pass(name) is not None
        parts = {canonical(part.name) for part in getattr(new_pass(name), "parts", list)()} if is_pass else set()
        chosen = [report for report in reports if not is_pass or canonical(report.name) in {name, *parts}]
        misses = [
            miss for report in chosen for miss in report.near_misses if is_pass or f": {name}: " in canonical(miss)
        ]
        fired = sum(
            n
            for r in chosen
            for what, n in r.applied.items()
            if (is_pass and "(" not in what) or canonical(what) == name
        )
        print(*misses, f"{self.args.explain}: {fired} rewrites, {len(misses)} near misses", sep="\n", file=sys.stderr)

    def run(self) -> None:
        args, texts, files = self.args, list[str](), dict[Path, bytes]()
        notes = []
        for chunk, line in _chunks(read_text(self.path), args.split_input_file):
            try:
                module = parse(chunk, self.path or STDIN, new_context(args.allow_unregistered_dialect), line)
                if args.describe:
                    texts.append(describe_program(module))
                    continue
                self.transform(module)
                if self.to_paddle:
                    from ..formats.paddle.files import paddle_files

                    path = Path(args.output_file)
                    files, notes = paddle_files(module, path, self.weights, args.rank, args.target or "cpu")
                else:
                    texts.append(print_mlir(module, args.print_op_generic))
            except PirkitError as error:
                if not args.verify_diagnostics:
                    raise
                texts.append(f"error: {error}\n")
        text = f"{_SEPARATOR}\n".join(texts)
        if args.output_file not in (None, "-") and not self.to_paddle:
            files[Path(args.output_file)], text = text.encode(), ""
        if args.report:
            shapes = None if self.inputs is None else {name: x.shape for name, x in self.inputs.items()}
            files[Path(args.report)] = report_on(self.jobs, shapes, args.inputs, notes).contents(args.report)
        write_files(files)
        sys.stdout.write(text)


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)

    def body() -> None:
        load_definitions(args.load)
        if args.list_passes or args.list_ops:
            sys.stdout.write(list_passes() if args.list_passes else list_ops())
        else:
            _Job(args).run()

    return run_command("pirkit-opt", body)
