"""Gradient merge as the check sees it: several steps on one batch do what one did."""

from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.define.definition import pd
from ..dialects.ir.control_flow import IfOp
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ps.job import interface_of
from .outcomes import STATE, Outcome


def written_on_every_step(module: ModuleOp) -> set[str]:
    """Such as batch norm's statistics, which then have no equal in the program before."""
    writes = interface_of(module).writes
    return {STATE + name for name, write in writes.items() if not isinstance(write.value.owner, IfOp)}


def has_dropout(module: ModuleOp) -> bool:
    """Each of the merged steps then draws another mask."""
    return any(isinstance(op, DefinedOp) and is_op(op, pd.dropout) and not op["is_test"] for op in module.walk())


def repeated(outcome: Outcome, times: int) -> Outcome:
    """With each step's fetches that many times."""
    if times == 1:
        return outcome
    fetches = {name: np.repeat(x, times, 0) for name, x in outcome.outputs.items() if not name.startswith(STATE)}
    return replace(outcome, outputs=outcome.outputs | fetches)
