"""What a pass declares about itself, and what it reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, IntEnum
from typing import Any, ClassVar, Self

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
from ..runtime.comparison import ROUNDING


class Phase(IntEnum):
    """When a pass runs, if the manager chooses. Within a phase, `Pass.priority` and then the given order decide."""

    GRAPH = 10
    SHARDING = 20
    LOCAL = 30
    JOBS = 40
    STAGE = 50


class Form(Enum):
    """Which programs a pass can take."""

    ANY = "any program"
    WHOLE = "a whole program, before spmd-lower"
    LOCAL = "one rank's program, after spmd-lower"


class PassType(IntEnum):
    """Paddle's kinds of pass."""

    UNKNOWN = 0
    COMM_OPT = 1
    CALC_OPT = 2
    PARALLEL_OPT = 3
    FUSION_OPT = 4
    CINN_OPT = 5


@dataclass
class Report:
    """What one pass did."""

    name: str
    explain: bool = False
    seconds: float = 0.0
    applied: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)

    def count(self, what: str, times: int = 1) -> None:
        if times:
            self.applied[what] = self.applied.get(what, 0) + times


@dataclass(frozen=True)
class Pass(ModulePass):
    """An xDSL pass over each function. Its fields are its options."""

    phase: ClassVar[Phase] = Phase.GRAPH
    priority: ClassVar[int] = 0
    needs: ClassVar[Form] = Form.ANY
    conflicts: ClassVar[tuple[str, ...]] = ()
    """Names of passes that cannot share a pipeline with this one."""
    type: ClassVar[PassType] = PassType.UNKNOWN
    tolerance: ClassVar[float] = ROUNDING
    """How far results may move, in units of rounding. 0 promises the same bits."""

    cuts_jobs: ClassVar[bool] = False
    """Whether it is a pipeline scheduler, of which a plan has at most one."""
    is_repeat: ClassVar[bool] = False
    """A second run after lowering, which a plan without a mesh leaves out."""

    @property
    def steps_per_update(self) -> int | None:
        """How many steps on one batch now do what one did; None if no number of them does."""
        return 1

    @property
    def prunes_results(self) -> bool:
        """Whether the options ask for fetches to be removed."""
        return False

    def run(self, function: func.FuncOp, report: Report) -> None:
        raise NotImplementedError

    def parts(self) -> Sequence["Pass"]:
        """The passes that a plan runs for this one, each in its own phase."""
        return [self]

    def run_on(self, module: ModuleOp, report: Report) -> None:
        for function in functions(module):
            if self.needs is not Form.ANY and is_local(function) != (self.needs is Form.LOCAL):
                raise PirkitError(f"{place(function)}: {self.name} needs {self.needs.value}")
            if len(function.body.blocks) > 1:
                raise PirkitError(f"{place(function)}: {self.name} needs a function of one block")
            self.run(function, report)

    def published(self, module: ModuleOp) -> Mapping[str, Any]:
        """The attributes that the pass leaves in the `PassContext`, having run on the module."""
        return {}

    def apply(self, ctx: Any, op: Any = None, context: Any = None) -> Any:
        """As xDSL calls it, `apply(context, module)`; or as in Paddle, `apply(mains, startups, context=None)`."""
        if ctx is None or isinstance(ctx, Context):
            return self.run_on(op, Report(self.name))
        from .manager import PassManager

        return PassManager([self], context).apply(ctx, op)

    def get_attr(self, key: str, default: Any = None) -> Any:
        return self._options().get(key, default)

    def set_attr(self, key: str, value: Any) -> Self:
        """Change an option in place, as Paddle's passes allow. The value is checked as `new_pass` checks it."""
        from .registry import configured

        vars(self).update(vars(configured(type(self), self.name, self._options() | {key: value})))
        return self

    def _options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.init}


@dataclass(frozen=True)
class PatternPass(Pass):
    """Applies its `patterns` until none matches."""

    patterns: ClassVar[Sequence[Pattern]] = ()
    type = PassType.FUSION_OPT

    def _rewrite(self, function: func.FuncOp, explain: bool) -> Outcome:
        return apply_patterns(function, self.patterns, explain=explain)

    def run(self, function: func.FuncOp, report: Report) -> None:
        outcome = self._rewrite(function, report.explain)
        for name, times in outcome.applied.items():
            report.count(name, times)
            report.count(f"{name} (backward)", outcome.with_backward[name])
        report.near_misses += map(str, outcome.near_misses)
