"""State that a pass adds to a program."""

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ..dialects.define.definition import pd
from ..dialects.ir.builder import Builder
from ..dialects.types import meta_of


def add_state(function: func.FuncOp, name: str, like: SSAValue | None = None, **attributes: object) -> SSAValue:
    """New state, which carries its first value: `initial=[number]`, or `initial_from=` the state that it copies."""
    given = {"shape": meta_of(like).shape, "dtype": meta_of(like).dtype} if like else {}
    with Builder(function.body.block.first_op) as builder:
        builder.attributes = {}
        return pd.data(name=name, persistable=True, **given | attributes).value
