"""Flash attention with dropout stays one kernel on a share of the samples and heads. Its body would hold all scores."""

from typing import Any

from ...dialects.define.call import Call
from ...dialects.define.definition import pd
from ...dialects.dist.placement import OpPlacement
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.random.draws import packed_seed, step_seed
from ..attention import HEADS
from ..partitioners import Shard, Split


def has_whole_heads(call: Call, placement: OpPlacement) -> bool:
    """Whether it is flash attention or its gradient, with no sequence and no head's width split."""
    if (call.op.forward or call.op).name != "pd_op.flash_attn":
        return False
    return all(at is not None and not at.dims[1] and not at.dims[3] for at in placement.operands[:3])


def attend_with_dropout(split: Split) -> Any:
    """The seed gets two more numbers: where the rank's samples and heads start."""
    q: Shard = split["q"]
    seed_name = "seed_offset" if split.call.op.forward else "fixed_seed_offset"
    operands = split.call.named([shard.local for shard in split.operands])
    seed = operands[seed_name]
    if seed is None:
        seed = packed_seed(step_seed(split["key"]))
    starts = [_as_vector(q.start(dim)) for dim in (0, HEADS)]
    operands[seed_name] = pd.concat([pd.cast(seed, dtype="int64"), *starts])
    return split.builder.apply(split.call.op, list(operands.values()), split.call.attributes, split.types)


def _as_vector(start: Symbol | int) -> Symbol:
    if isinstance(start, Symbol):
        return pd.reshape(start, shape=[1])
    return pd.full(shape=[1], value=start, dtype="int64")
