"""`pirkit-opt`: read a program, run passes on it, and write it."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.define.targets import TARGETS
from ..dialects.errors import PirkitError
from ..dialects.ps.job import interface_of
from ..formats.claims import allow_replacing, claim_output, is_same_file, note_inputs
from ..formats.cluster import load_cluster
from ..formats.files import STDIN, Content, write_files
from ..formats.locating import find_program
from ..formats.mlir.text import new_context, print_mlir
from ..formats.paddle.notes import ExportNote
from ..formats.plan import Plan, load_plan
from ..formats.programs import parse, read_text, weights_beside
from ..formats.weights.tensors import Tensors, read_tensors
from ..passes.base import Pass
from ..passes.registry import find_pass, new_pass, parse_passes
from ..runtime.shards import conformed
from .command import load_definitions, run_command
from .compiling import Compilation, report_on
from .debugging.options import add_debugging_options, wants_dumps
from .debugging.timing import Timing
from .emitting import MLIR, WRITERS, Request, writer_for
from .explaining import expect_to_run, explanation
from .listing import describe_program, list_ops, list_passes
from .params import read_params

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
    add("--emit", choices=[MLIR, *WRITERS], help="the form of OUT; paddle is a folder with the whole job")
    add("--rank", type=int, metavar="N", help="with -o x.json: write this rank's program, weights and process groups")
    add("--target", choices=TARGETS, help="where Paddle will run it: fused ops that it lacks there are unfused")
    add("--check", action="store_true", help="run the program after each pass, and fail if a result changes")
    add("--verify", action="store_true", help="show after each pass, at any size, that the results are the same")
    add("--inputs", metavar="IN.npz", help="inputs for --check (default: seeded), and the sizes of dynamic ones")
    add("--params", metavar="FILE", action="append", default=[], help="weights for --check and Paddle's files")
    add("--explain", metavar="PATTERN_OR_PASS", help="say what stopped each near match")
    add("--report", metavar="FILE", help="write what the plan costs and what each pass did, as x.html or x.json")
    add("--cluster", metavar="FILE.toml", help="predict the step's time and memory there, also in --report")
    add("--load", metavar="FILE.py", action="append", default=[], help="import passes, patterns, ops and rules")
    add("--describe", action="store_true", help="list the inputs, parameters and fetches that a plan can name")
    add("--list-passes", action="store_true", help="list the passes")
    add("--list-ops", action="store_true", help="list the ops")
    add("--split-input-file", action="store_true", help=f"take each part between '{_SEPARATOR}' lines by itself")
    add("--verify-diagnostics", "--parsing-diagnostics", action="store_true", help="check expected-error comments")
    add("--print-between-passes", action="store_true", help="print the IR after each pass but the last")
    add("--print-op-generic", action="store_true", help="print MLIR's generic form")
    add("--allow-unregistered-dialect", action="store_true", help="accept ops of unknown dialects in .mlir")
    add_debugging_options(parser)
    return parser.parse_args(argv)


def _chunks(text: str, split: bool) -> Iterator[tuple[str, range]]:
    """Each part, with the numbers of its lines."""
    line = 1
    for chunk in re.split(rf"(?m)^{_SEPARATOR}.*$", text) if split else [text]:
        last = line + chunk.count("\n")
        yield chunk, range(line, last + 1)
        line = last


class _Invocation:
    """One call of the command: its options, checked and read, and what it will write if all goes well."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.timing = Timing()
        self.path = None if args.input in (None, "-") else find_program(args.input)
        self.plan = load_plan(args.plan) if args.plan else Plan()
        self.cluster = None if args.cluster is None else load_cluster(args.cluster)
        if self.cluster:
            self.cluster.expect_room_for(self.plan.mesh)
        self.is_reported = bool(args.report or self.cluster)
        self.pipeline = parse_passes(args.passes) if args.passes is not None else None
        if self.pipeline is None and not args.plan:
            self.pipeline = []
        self.writer = writer_for(args.emit, args.output_file, args.rank)
        self._expect_fitting_outputs()
        self._claim_outputs()
        is_needed = args.check or self.is_reported or args.emit == "stablehlo"
        self.inputs = read_tensors(Path(args.inputs)) if args.inputs and is_needed else None

        self.texts: list[str] = []
        self.files: dict[Path, Content] = {}
        self.reported: list[Compilation] = []
        self.export_notes: list[ExportNote] = []

    def _expect_fitting_outputs(self) -> None:
        args = self.args
        if self.writer and (args.split_input_file or args.describe or args.view_op_graph):
            raise PirkitError(f"{args.output_file}: this form holds one program, and no description or graph")
        if not args.view_op_graph and (args.graph_layer or args.graph_depth is not None):
            raise PirkitError("--graph-layer and --graph-depth need --view-op-graph")
        if args.report:
            from .report.document import is_page

            is_page(args.report)

    def _claim_outputs(self) -> None:
        args, weights = self.args, weights_beside(self.path)
        output = None if args.output_file == "-" else args.output_file
        if is_same_file(output, self.path) and args.rank is None and not (args.describe or args.view_op_graph):
            allow_replacing(self.path, weights if self.writer else None)
        note_inputs(self.path, weights, args.inputs, *args.params)
        if output and self.writer:
            self.writer.claim(Path(output))
        else:
            claim_output("-o", output)
        if output and args.rank is not None:
            claim_output("--rank", Path(output).with_suffix(".groups.json"))
        claim_output("--report", args.report)

    def run(self) -> None:
        args = self.args
        with self.timing.stage("reading"):
            text = read_text(self.path)
        chunks = _chunks(text, args.split_input_file)
        if args.verify_diagnostics:
            self._process_expecting_errors(text, chunks)
        else:
            for chunk, lines in chunks:
                self._process(chunk, lines)
        with self.timing.stage("writing"):
            self._write()
        if args.timing:
            print(self.timing, file=sys.stderr)

    def _process_expecting_errors(self, text: str, chunks: Iterator[tuple[str, range]]) -> None:
        """In a file that expects nothing, errors are output, as in `xdsl-opt`."""
        from .debugging.diagnostics import Expectations

        expectations = Expectations(text, str(self.path or STDIN))
        for chunk, lines in chunks:
            try:
                with expectations.checking(lines) if expectations else nullcontext():
                    self._process(chunk, lines)
            except PirkitError as error:
                self.texts.append(f"error: {error}\n")
        expectations.expect_all_met()

    def _process(self, text: str, lines: range) -> None:
        args = self.args
        with self.timing.stage("reading"):
            module = parse(text, self.path or STDIN, new_context(args.allow_unregistered_dialect), lines.start)
        if args.describe:
            self.texts.append(describe_program(module))
            return
        weights = self._weights(module) if args.check or self.writer else None
        checker = self._compile(module, weights)
        if self.writer:
            path = Path(args.output_file)
            request = Request(module, path, weights, args.rank, args.target, self._inputs(module))
            with self.timing.stage("writing"):
                export = self.writer.export(request)
            self.files, self.export_notes = export.files, export.notes
            if checker:
                with self.timing.slow_stage(f"checking {path}"):
                    verdict = self.writer.check(checker, export, path)
                print(verdict, file=sys.stderr)
        else:
            with self.timing.stage("writing"):
                self.texts.append(self._as_text(module))

    def _as_text(self, module: ModuleOp) -> str:
        args = self.args
        if args.view_op_graph:
            from .debugging.graph import draw

            return draw(module, args.graph_layer, args.graph_depth)
        return print_mlir(module, args.print_op_generic)

    def _weights(self, module: ModuleOp) -> Tensors | None:
        checkpoint = read_params(self.args.params, module, self.path)
        if not checkpoint.files:
            return None
        return conformed(interface_of(module).state, checkpoint.given, "parameter", checkpoint.source)

    def _inputs(self, module: ModuleOp) -> Tensors | None:
        if self.inputs is None:
            return None
        return conformed(interface_of(module).inputs, self.inputs, "input", self.args.inputs)

    def _compile(self, module: ModuleOp, weights: Tensors | None) -> "Checker | None":
        args = self.args
        compilation = Compilation(module, self.plan, self.pipeline, self.is_reported, self.timing.slow_stage)
        passes = compilation.manager.passes
        for step in passes:
            if args.target and isinstance(step, Pass) and step.get_attr("target") == "":
                step.set_attr("target", args.target)
        if args.explain is not None:
            if not passes and find_pass(args.explain):
                passes.append(new_pass(args.explain))
            expect_to_run(args.explain, passes, self.plan)
        if args.check:
            compilation.check_with(self._inputs(module), weights)
        if args.verify:
            compilation.verify_each()
        self._run_passes(compilation, module)
        if self.is_reported:
            self.reported.append(compilation)
        if args.explain:
            print(explanation(args.explain, passes, compilation.reports), file=sys.stderr)
        if args.verify:
            print(f"verified: the program is equal after each of {len(passes)} passes", file=sys.stderr)
        if compilation.checker:
            results = len(compilation.checker.expected)
            print(f"check passed: {results} results are equal after each of {len(passes)} passes", file=sys.stderr)
        return compilation.checker

    def _run_passes(self, compilation: Compilation, module: ModuleOp) -> None:
        args, passes = self.args, compilation.manager.passes

        def after_each(step: ModulePass, module: ModuleOp) -> None:
            self.timing.add_pass(compilation.reports[-1])
            if args.print_between_passes and step is not passes[-1]:
                print(f"IR after {step.name}:\n{print_mlir(module, args.print_op_generic)}")

        if wants_dumps(args):
            from .debugging.dumps import Dumps

            dumps = Dumps(args, passes, module)
            with dumps.watching():
                compilation.run(after_each, bool(args.explain), dumps.passed)
        else:
            compilation.run(after_each, bool(args.explain))

    def _write(self) -> None:
        args = self.args
        text = f"{_SEPARATOR}\n".join(self.texts)
        if args.output_file not in (None, "-") and not self.writer:
            self.files[Path(args.output_file)] = text.encode()
            text = ""
        if self.is_reported:
            shapes = None if self.inputs is None else {name: x.shape for name, x in self.inputs.items()}
            report = report_on(self.reported, shapes, args.inputs, self.export_notes, self.cluster)
            if args.report:
                self.files[Path(args.report)] = report.contents(args.report)
            if self.cluster:
                from .report.prediction import summary_line

                print(summary_line(report.data), file=sys.stderr)
        if self.writer and args.output_file:
            self.writer.write(Path(args.output_file), self.files)
        else:
            write_files(self.files)
        sys.stdout.write(text)


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)

    def body() -> None:
        load_definitions(args.load)
        if args.list_passes or args.list_ops:
            sys.stdout.write(list_passes() if args.list_passes else list_ops())
        else:
            _Invocation(args).run()

    return run_command("pirkit-opt", body)
