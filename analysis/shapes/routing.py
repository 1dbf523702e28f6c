"""How many tokens each expert gets if the router is balanced. In truth that depends on the data."""

from xdsl.ir import Block, Operation

from ...dialects.define.definition import pd
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.types import DYNAMIC, meta_of


def balanced_shares(block: Block) -> dict[Operation, float]:
    """For each `nonzero` that finds one expert's tokens, the share of its operand's elements that it finds."""
    searches = (op for op in ops_in(block) if is_op(op, pd.nonzero))
    return {op: share for op in searches if (share := _share(op))}


def _share(search: Operation) -> float | None:
    """Go back from the mask to the router's choice. A token is as likely to choose one expert as another."""
    value = search.operands[0]
    names_expert = has_all_choices = False
    while isinstance(value.owner, DefinedOp) and value.owner.operands:
        op = value.owner
        if is_op(op, pd.topk, pd.argmax):
            return _share_chosen(op, has_all_choices) if names_expert and value is op.results[-1] else None
        names_expert |= is_op(op, pd.one_hot, pd.equal)
        has_all_choices |= is_op(op, pd.any, pd.sum, pd.max)
        value = op.operands[0]
    return None


def _share_chosen(choice: DefinedOp, has_all_choices: bool) -> float | None:
    """A mask has an element for each of a token's choices, or one that `has_all_choices`."""
    axis, count = choice["axis"], choice.call.attributes.get("k", 1)
    shape = meta_of(choice.operands[0]).shape
    if not (isinstance(axis, int) and isinstance(count, int) and shape) or shape[axis] in (0, DYNAMIC):
        return None
    return (count if has_all_choices else 1) / shape[axis]
