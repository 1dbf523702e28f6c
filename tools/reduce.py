"""`pirkit-reduce`: cut a failing program down to a few ops."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.collector import collector_running
from ..dialects.errors import PirkitError
from ..dialects.interface import interface
from ..dialects.ir.program import functions, main_function
from ..formats.claims import claim_output, note_inputs
from ..formats.files import write_files
from ..formats.mlir.text import print_mlir
from ..formats.plan import Plan, load_plan
from ..formats.programs import load
from ..formats.weights.stored import read_all
from ..formats.weights.tensors import read_tensors
from ..passes.planning import prepare_plan
from ..passes.registry import parse_passes
from ..runtime.shards import conformed
from ..verify.checker import Checker
from .command import load_definitions, run_command
from .params import read_params
from .progress import showing_progress
from .reducing.cases import Case, with_only
from .reducing.failures import Command, Failure, Passes
from .reducing.files import data_paths, files_of, is_json
from .reducing.search import Search, fewest


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pirkit-reduce", description="Cut a failing program down to a few ops.")
    add = parser.add_argument
    add("input", metavar="INPUT", help="a program in any format, or a model's folder")
    add("-o", "--output-file", metavar="OUT", help="x.json gets Paddle's JSON, any other name .mlir (default: stdout)")
    add("-p", "--passes", metavar="PIPELINE", help="passes that fail, as for pirkit-opt")
    add("--plan", metavar="PLAN.toml", help="a plan that fails; with -p it only annotates")
    add("--check", action="store_true", help="they fail the check")
    add("--verify", action="store_true", help="they fail exact verification")
    add("--test", metavar="COMMAND", help="a command that fails; {} is the program, {inputs} and {params} its data")
    add("--test-arg", metavar="ARG", action="append", default=[], help="one more argument of the command")
    add("--match", metavar="REGEX", help="a failure is the same if its message has this (default: if it begins alike)")
    add("--inputs", metavar="IN.npz", help="inputs (default: seeded)")
    add("--params", metavar="FILE", action="append", default=[], help="weights (default: beside INPUT, or seeded)")
    add("--load", metavar="FILE.py", action="append", default=[], help="import passes, patterns, ops and rules")
    return parser.parse_args(argv)


def _tester(args: argparse.Namespace, module: ModuleOp, output: Path | None) -> Passes | Command:
    """A plan annotates the module here, once: the names in it would not be found in a smaller program."""
    if bool(args.test) == bool(args.passes or args.plan) or (args.test and (args.check or args.verify)):
        raise PirkitError("say what fails: either passes (-p or --plan, with --check or --verify), or --test COMMAND")
    if args.test:
        try:
            words = shlex.split(args.test) + args.test_arg
        except ValueError as error:
            raise PirkitError(f"--test: {error}") from None
        return Command(words, "case.json" if output and is_json(output) else "case.mlir")
    plan = load_plan(args.plan) if args.plan else Plan()
    passes = prepare_plan(module, plan, parse_passes(args.passes) if args.passes else None).passes
    if not passes:
        raise PirkitError(f"{args.plan or '-p'}: there is no pass to run")
    return Passes(passes, args.check, args.verify)


def _first_case(args: argparse.Namespace, module: ModuleOp, needs_data: bool) -> Case:
    checkpoint = read_params(args.params, module, args.input)
    params = read_all(checkpoint.given, checkpoint.source) if checkpoint.files else None
    if not needs_data:
        return Case(module, params=params)
    inputs = None
    if args.inputs:
        wanted = interface(main_function(module)).inputs
        inputs = conformed(wanted, read_tensors(Path(args.inputs)), "input", args.inputs)
    checker = Checker(module, inputs, params)
    return Case(module, checker.inputs, checker.params)


class _Reduction:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        try:
            self.pattern = re.compile(args.match) if args.match else None
        except re.error as error:
            raise PirkitError(f"--match: this is no regular expression: {error}") from None
        module = load(args.input)
        if len(functions(module)) != 1:
            raise PirkitError(f"{args.input}: only a program of one function can be reduced")
        self.output = None if args.output_file in (None, "-") else Path(args.output_file)
        self.tester = _tester(args, module, self.output)
        note_inputs(args.inputs, *args.params)
        for path in (self.output, *data_paths(self.output)) if self.output else ():
            claim_output("-o", path)
        needs_data = self.tester.needs_data if isinstance(self.tester, Command) else self.tester.check
        self.first = _first_case(args, module, needs_data)
        self.failure = self._first_failure()

    def _first_failure(self) -> Failure:
        args, failure = self.args, self.tester.failure(self.first)
        if failure is None:
            hint = "; add --check to compare results" * (not args.test and not args.check and not args.verify)
            raise PirkitError(f"{args.input}: nothing fails on this program, so there is nothing to reduce{hint}")
        if self.pattern and not self.pattern.search(failure.message):
            raise PirkitError(f"--match is not found in the failure: {failure.message[-1000:]}")
        self.failure = failure
        if self.fails(with_only(self.first, (), {}).trimmed()):
            raise PirkitError(
                f"an empty program fails in the same way, so no op is the cause: {failure.message[-1000:]}"
            )
        return failure

    def fails(self, case: Case, tester: Passes | None = None) -> bool:
        failure = (tester or self.tester).failure(case)
        if failure is None:
            return False
        is_same = bool(self.pattern.search(failure.message)) if self.pattern else failure.kind == self.failure.kind
        if is_same:
            self.failure = failure
        return is_same

    def run(self) -> None:
        search = Search(self.first, self.fails)
        with showing_progress("reducing"):
            case = search.reduce()
            while self._drop_passes(case):
                case = search.reduce()
        self._write(case)
        print(f"reduced {self.first.size} ops to {case.size}, in {search.tries} tries", file=sys.stderr)
        print(self.failure.message[-1000:] or "the command fails without a message", file=sys.stderr)
        if self.output:
            print(f"to see it again: {shlex.join(self._command_line(case, self.output))}", file=sys.stderr)
        elif case.inputs is not None:
            print("it fails only on its own data, which -o would write beside it", file=sys.stderr)

    def _drop_passes(self, case: Case) -> bool:
        """Whether any could go."""
        tester = self.tester
        if isinstance(tester, Command):
            return False

        def is_enough(passes: list[ModulePass]) -> bool:
            return self.fails(case, replace(tester, passes=passes))

        passes = fewest(tester.passes, is_enough)
        self.tester = replace(tester, passes=passes)
        return len(passes) < len(tester.passes)

    def _write(self, case: Case) -> None:
        if self.output:
            write_files(files_of(case, self.output))
        else:
            sys.stdout.write(print_mlir(case.module))

    def _command_line(self, case: Case, path: Path) -> list[str]:
        tester = self.tester
        if isinstance(tester, Command):
            return tester.line_for(path)
        line = ["pirkit-opt", str(path), "-p", ",".join(str(step.spec()) for step in tester.passes)]
        line += ["--check"] * tester.check + ["--verify"] * tester.verify
        for file in self.args.load:
            line += ["--load", file]
        if case.inputs is not None:
            inputs, params = data_paths(path)
            line += ["--inputs", str(inputs), "--params", str(params)]
        return line


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)

    def body() -> None:
        load_definitions(args.load)
        with collector_running():
            _Reduction(args).run()

    return run_command("pirkit-reduce", body)
