"""Order passes, and run them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.passes import ModulePass

from ..dialects.collector import collector_paused
from ..dialects.errors import PirkitError
from ..dialects.interface import SAVED_STATE, interface, saved_state
from ..dialects.ir.program import functions
from ..dialects.verification import verify
from ..formats.mlir.text import new_context
from ..formats.programs import AnyProgram, module_to_edit, open_program
from .context import PassContext, Report
from .declaration import Declaration, declaration_of
from .options import canonical

Programs = AnyProgram | Sequence[AnyProgram]
AfterEach = Callable[[ModulePass, ModuleOp], None]


def in_order(passes: Iterable[ModulePass]) -> list[ModulePass]:
    """By phase, then by priority, then as given."""
    return sorted(passes, key=lambda step: (declaration_of(step).phase, declaration_of(step).priority))


def _expect_no_conflict(passes: Sequence[ModulePass]) -> None:
    for step in passes:
        barred = {canonical(name) for name in declaration_of(step).conflicts}
        for other in passes:
            if other is not step and canonical(other.name) in barred:
                raise PirkitError(f"passes {step.name} and {other.name} cannot be used together")


def _listed(programs: Any) -> Sequence[Any]:
    return programs if isinstance(programs, Sequence) and not isinstance(programs, str) else [programs]


@contextmanager
def _remembering_state(module: ModuleOp) -> Iterator[None]:
    """A weights file holds no names, so a change of state must be recorded. A `Pass` does that itself."""
    before = {function: (set(interface(function).state), saved_state(function)) for function in functions(module)}
    yield
    for function, (held, names) in before.items():
        if function.parent is not None and set(interface(function).state) != held:
            function.attributes.setdefault(SAVED_STATE, ArrayAttr(map(StringAttr, names)))


@contextmanager
def _timed(report: Report) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report.seconds = time.perf_counter() - start


def _verify_unless_built_in(step: ModulePass, module: ModuleOp) -> None:
    if type(step).__module__.startswith(f"{__package__}."):
        return
    try:
        verify(module)
    except PirkitError as error:
        raise PirkitError(f"pass {step.name} left an invalid program: {error}") from None


def _run_plain(step: ModulePass, module: ModuleOp, report: Report, xdsl_context: Context) -> None:
    with _remembering_state(module):
        with _timed(report):
            step.apply(xdsl_context, module)
        _verify_unless_built_in(step, module)


class PassManager:
    """With `auto_solve_conflict`, passes run by phase and priority; without it, as given. None is ever dropped."""

    def __init__(
        self, passes: Sequence[ModulePass], context: PassContext | None = None, auto_solve_conflict: bool = True
    ) -> None:
        self.context = context or PassContext()
        self.passes = in_order(passes) if auto_solve_conflict else list(passes)
        _expect_no_conflict([*self.context.passes, *self.passes])

    @property
    def names(self) -> list[str]:
        """In the order of running, and in Paddle's spelling."""
        return [step.name.replace("-", "_") for step in self.passes]

    @collector_paused()
    def apply(
        self,
        main_programs: Programs,
        startup_programs: Any = None,
        *,
        after_each: AfterEach | None = None,
        explain: bool = False,
    ) -> PassContext:
        """Rewrite the main programs in place.

        Startup programs are left alone: state that a pass adds carries its own value, and a parameter-server job
        takes a copy.
        """
        self.context.programs = [open_program(program) for program in _listed(main_programs)]
        modules = [module_to_edit(program) for program in self.context.programs]
        startups = chain(_listed(startup_programs), repeat(None))
        pairs = list(zip(modules, startups))
        xdsl_context = new_context()
        for step in self.passes:
            for module, startup in pairs:
                self._run(step, module, startup, Report(step.name, explain), xdsl_context)
                if after_each is not None:
                    after_each(step, module)
            self.context.passes.append(step)
        if self.passes:
            for module in modules:
                verify(module)
        return self.context

    def _run(self, step: ModulePass, module: ModuleOp, startup: Any, report: Report, xdsl_context: Context) -> None:
        declared = declaration_of(step)
        declared.take_from_caller(module, startup, self.context)
        if isinstance(step, Declaration):
            with _timed(report):
                step.run_on(module, report)
            _verify_unless_built_in(step, module)
            if not report.applied:
                report.notes.append("nothing to do")
        else:
            _run_plain(step, module, report, xdsl_context)
        self.context.reports.append(report)
        for key, value in declared.published(module).items():
            self.context.set_attr(key, value)
