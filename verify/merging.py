"""Gradient merge as the check sees it: several steps on one batch do what one did."""

from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.training_step import Role, analyse
from ..dialects.define.definition import pd
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.program import main_function
from ..dialects.ps.job import interface_of
from .outcomes import STATE, Outcome


def written_on_every_step(module: ModuleOp) -> set[str]:
    """Of a program that does not merge yet: the state that its forward pass writes, such as batch norm's statistics.

    Merging leaves that as it is, so it moves several times for each update.
    """
    step, writes = analyse(main_function(module)), interface_of(module).writes
    return {STATE + name for name, write in writes.items() if step.role_of(write.op) is Role.FORWARD and step.updates}


def has_dropout(module: ModuleOp) -> bool:
    """Each of the merged steps then draws another mask."""
    return any(isinstance(op, DefinedOp) and is_op(op, pd.dropout) and not op["is_test"] for op in module.walk())


def repeated(outcome: Outcome, times: int) -> Outcome:
    """With each step's fetches that many times."""
    if times == 1:
        return outcome
    fetches = {name: np.repeat(x, times, 0) for name, x in outcome.outputs.items() if not name.startswith(STATE)}
    return replace(outcome, outputs=outcome.outputs | fetches)
