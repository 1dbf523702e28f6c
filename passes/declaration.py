"""What a pass declares about itself: all that the manager, a plan and the checker may ask of it."""

from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum
from typing import Any, ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..formats.programs import AnyProgram
from ..runtime.comparison import ROUNDING
from .context import PassContext, Report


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


class Declaration:
    """`Pass` inherits this. The defaults also stand for a plain xDSL pass."""

    phase: ClassVar[Phase] = Phase.GRAPH
    priority: ClassVar[int] = 0
    needs: ClassVar[Form] = Form.ANY
    conflicts: ClassVar[tuple[str, ...]] = ()
    """Names of passes that cannot share a pipeline with this one."""
    type: ClassVar[PassType] = PassType.UNKNOWN
    tolerance: ClassVar[float] = ROUNDING
    """How far results may move, in units of rounding. 0 promises the same bits."""
    only_rounds: ClassVar[bool] = False
    """Whether a higher tolerance is only for lower precision, so that results in float64 stay the same."""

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

    @property
    def explained_patterns(self) -> Sequence[str]:
        """Those that `--explain` takes."""
        return ()

    def take_from_caller(self, module: ModuleOp, startup: AnyProgram | None, context: PassContext) -> None:
        """Take what the pass needs from the startup program and the context, before `run_on`."""

    def run_on(self, module: ModuleOp, report: Report) -> None:
        raise NotImplementedError

    def published(self, module: ModuleOp) -> Mapping[str, Any]:
        """The attributes that the pass leaves in the `PassContext`, having run on the module."""
        return {}

    def why_unequal(self, module: ModuleOp) -> str | None:
        """For the checker: why the results may rightly differ from the original's."""
        return None


def declaration_of(step: ModulePass) -> Declaration:
    return step if isinstance(step, Declaration) else Declaration()
