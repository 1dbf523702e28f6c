"""Run passes and rules on a program, with the calls of `paddle.pir.PassManager`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TextIO

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.errors import PirkitError
from ..drr.errors import PatternError
from ..drr.rewriter import Outcome
from ..formats.mlir.text import print_mlir
from ..formats.programs import AnyProgram, module_of, open_program
from ..passes import manager
from ..passes.base import PatternPass, Report
from ..passes.context import Reports
from ..passes.registry import new_pass
from .drr.context import DrrPatternContext
from .drr.rule import Rule
from .objects.handles import users_line

_PIR_NAMES = {
    "build_cinn_pass": "build_cinn",
    "common_subexpression_elimination_pass": "cse",
    "dead_code_elimination_pass": "dce",
    "fuse_bn_add_act_pass": "fuse_bn_add_act",
    "fused_dot_product_attention_pass": "fuse_dot_product_attention",
    "fused_gemm_epilogue_pass": "fuse_gemm_epilogue",
}
"""Paddle's PIR passes whose work one of pirkit's does."""


@dataclass(frozen=True)
class _RulePass(PatternPass):
    rule: Rule

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.rule.name

    def _rewrite(self, function: func.FuncOp, explain: bool) -> Outcome:
        return self.rule.apply(function, explain)


class PassManager:
    """Runs passes and rules in the order in which they were added, and all of them, whatever the `opt_level`."""

    def __init__(self, opt_level: int = 2) -> None:
        self._queue: list[tuple[str, ModulePass]] = []
        self._rules: dict[str, _RulePass] = {}
        self._prints_ir = self._prints_statistics = False

    def register_pass(self, name: str, context: DrrPatternContext) -> None:
        """Check a rule and queue it. `add_pass(name)` queues it again."""
        if not isinstance(context, DrrPatternContext):
            raise PatternError(f"{users_line()}: expected a DrrPatternContext, got {type(context).__name__}")
        self._rules[name] = _RulePass(context._rule(name))
        self.add_pass(name)

    def add_pass(self, name: str, attrs: Mapping[str, Any] = {}) -> None:
        """Queue a pass that `pirkit-opt --list-passes` names, with its options."""
        try:
            if name in self._rules and attrs:
                raise PirkitError(f"rule {name} has no options")
            self._queue.append((name, self._rules.get(name) or new_pass(_PIR_NAMES.get(name, name), attrs)))
        except PirkitError as error:
            raise PirkitError(f"{users_line()}: {error}") from None

    def passes(self) -> list[str]:
        return [name for name, _ in self._queue]

    def empty(self) -> bool:
        return not self._queue

    def clear(self) -> None:
        self._queue.clear()

    def enable_ir_printing(self) -> None:
        """Write the program to standard error before the first pass and after each."""
        self._prints_ir = True

    def enable_print_statistics(self) -> None:
        """Write to standard error what each pass did, and why a rule that nearly matched did not."""
        self._prints_statistics = True

    def run(self, program: AnyProgram) -> Reports:
        """Change the program in place. Gives each pass's report."""
        program = open_program(program)
        module, names = module_of(program), iter(self.passes())
        passes = manager.PassManager([step for _, step in self._queue], auto_solve_conflict=False)

        def show(step: ModulePass, module: ModuleOp) -> None:
            name = next(names)
            if self._prints_statistics:
                _write_statistics(name, passes.context.reports[-1], sys.stderr)
            if self._prints_ir:
                sys.stderr.write(f"// After {name}\n{print_mlir(module)}\n")

        if self._prints_ir:
            sys.stderr.write(f"// Before any pass\n{print_mlir(module)}\n")
        return Reports(passes.apply(program, after_each=show, explain=self._prints_statistics))


def _write_statistics(name: str, report: Report, stream: TextIO) -> None:
    counts = ", ".join(f"{what}: {times}" for what, times in report.applied.items())
    lines = [f"{name} ({report.seconds:.3f} s) {counts}".rstrip(), *report.notes, *report.near_misses]
    stream.write("\n  ".join(lines) + "\n")
