"""Watch a program between passes, for what the finished program no longer shows."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from ...dialects.define.call import Call
from ...dialects.define.definition import dist
from ...dialects.dist.program import is_local
from ...dialects.errors import PirkitError
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import filter_kinds, main_function, ops_in
from ...spmd.lowering.reasons import set_reasons
from .lineage import PLAN, PROGRAM, Lineage, constrained_variable, has_placements


def main_of(module: ModuleOp) -> func.FuncOp | None:
    try:
        return main_function(module)
    except PirkitError:
        return None


def _dist_ops(block: Block) -> list[DefinedOp]:
    return filter_kinds(lambda op: isinstance(op, DefinedOp) and op.name.startswith("dist."), ops_in(block))


class Recorder:
    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self.authors: dict[object, str] = {}
        self.makers: dict[Operation, str] = {}
        self.lineage: Lineage | None = None
        self._whole: Block | None = None
        self._seen: dict[DefinedOp, Call] = {}
        self.look(PROGRAM)

    def look_at_plan(self) -> None:
        self.look(PLAN)

    def look(self, author: str) -> None:
        """What is new since the last look is the work of `author`."""
        if (function := main_of(self.module)) is None:
            return
        block = function.body.block
        known, self._seen = self._seen, {op: op.call for op in _dist_ops(block)}
        for op, call in self._seen.items():
            if known.get(op) is call:
                continue
            if variable := constrained_variable(op):
                for axis in op["placement"].axes:
                    self.authors.setdefault((variable["name"], axis), author)
            elif op.DEFINITION is dist.shard_tensor or op.DEFINITION is dist.reshard:
                self.authors.setdefault(op, author)
            else:
                self.makers.setdefault(op, author)
        if not is_local(function):
            self._whole, self.lineage = block, Lineage(block, self.authors) if has_placements(block) else None
        elif self.lineage is None and self._whole is not None and has_placements(self._whole):
            self.lineage = Lineage(self._whole, self.authors)  # a scheduler propagated and lowered in one pass

    def forget(self) -> None:
        """Reasons would keep the program from before lowering alive."""
        for op in ops_in(self.module.body.block):
            set_reasons(op, ())
