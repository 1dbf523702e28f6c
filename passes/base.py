"""The classes from which passes derive."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, overload

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.dist.program import is_local
from ..dialects.errors import PirkitError
from ..dialects.ir.places import place
from ..dialects.ir.program import functions
from ..drr.language import Pattern
from ..drr.rewriter import Outcome, apply_patterns
from .context import PassContext, Report
from .declaration import Declaration, Form, PassType, Phase
from .manager import PassManager, Programs
from .options import configured

__all__ = ["Form", "Pass", "PassType", "PatternPass", "Phase", "Report"]


@dataclass(frozen=True)
class Pass(Declaration, ModulePass):
    """An xDSL pass over each function. Its fields are its options."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        raise NotImplementedError

    def parts(self) -> Sequence["Pass"]:
        """The passes that a plan runs for this one, each in its own phase."""
        return [self]

    def run_as_part(self, function: func.FuncOp, whole: Report) -> None:
        """Run within another pass, perhaps not for the first time. The last run's near misses are those that count."""
        own = Report(self.name, whole.explain)
        start = time.perf_counter()
        self.run(function, own)
        part = whole.parts.setdefault(self.name, Report(self.name))
        part.seconds += time.perf_counter() - start
        for what, times in own.applied.items():
            whole.count(what, times)
            part.count(what, times)
        whole.notes += own.notes
        part.near_misses = own.near_misses
        whole.near_misses = [miss for part in whole.parts.values() for miss in part.near_misses]

    def run_on(self, module: ModuleOp, report: Report) -> None:
        for function in functions(module):
            if self.needs is not Form.ANY and is_local(function) != (self.needs is Form.LOCAL):
                raise PirkitError(f"{place(function)}: {self.name} needs {self.needs.value}")
            if len(function.body.blocks) > 1:
                raise PirkitError(f"{place(function)}: {self.name} needs a function of one block")
            self.run(function, report)

    @overload
    def apply(self, ctx: Context | None, op: ModuleOp) -> None: ...
    @overload
    def apply(
        self, ctx: Programs, op: Any = None, context: PassContext | None = None, *, startup_programs: Any = None
    ) -> PassContext: ...
    @overload
    def apply(
        self, *, main_programs: Programs, startup_programs: Any = None, context: PassContext | None = None
    ) -> PassContext: ...
    def apply(
        self,
        ctx: Any = None,
        op: Any = None,
        context: PassContext | None = None,
        *,
        main_programs: Any = None,
        startup_programs: Any = None,
    ) -> PassContext | None:
        """As in xDSL, `apply(ctx, op)`; or as in Paddle, `apply(main_programs, startup_programs, context=None)`."""
        first = self._either("main_programs", main_programs, ctx)
        second = self._either("startup_programs", startup_programs, op)
        if first is not None and not isinstance(first, Context):
            return PassManager([self], context).apply(first, second)
        if op is None:
            raise PirkitError(f"{self.name}: apply needs main_programs, or xDSL's context and a module")
        return self.run_on(op, Report(self.name))

    def _either(self, name: str, by_name: Any, by_position: Any) -> Any:
        if by_name is not None and by_position is not None:
            raise PirkitError(f"{self.name}: apply got {name} twice")
        return by_position if by_name is None else by_name

    def get_attr(self, key: str, default: Any = None) -> Any:
        return self._options().get(key, default)

    def set_attr(self, key: str, value: Any) -> Self:
        """Change an option in place, as Paddle's passes allow. The value is checked as `new_pass` checks it."""
        changed = configured(type(self), self.name, self._options() | {key: value})
        vars(self).update(vars(changed))
        return self

    def _options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.init}


@dataclass(frozen=True)
class PatternPass(Pass):
    """Applies its `patterns` until none matches."""

    patterns: ClassVar[Sequence[Pattern]] = ()
    folds: ClassVar[bool] = True
    """Whether new ops that read only weights become derived state."""
    type = PassType.FUSION_OPT

    @property
    def explained_patterns(self) -> Sequence[str]:
        return [pattern.name for pattern in self.patterns]

    def _rewrite(self, function: func.FuncOp, explain: bool) -> Outcome:
        return apply_patterns(function, self.patterns, explain=explain, fold=self.folds)

    def run(self, function: func.FuncOp, report: Report) -> None:
        outcome = self._rewrite(function, report.explain)
        for name, times in outcome.applied.items():
            report.count(name, times)
            report.count(f"{name} (backward)", outcome.with_backward[name])
        report.near_misses += map(str, outcome.near_misses)
