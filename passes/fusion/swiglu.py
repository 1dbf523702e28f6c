"""A gated SiLU becomes one op."""

from dataclasses import dataclass
from typing import Any

from ...drr import Destination, Source, Value, pattern, tensor
from .base import TransformerFusion
from .spellings import Casts, one_dtype


@pattern
def swiglu(
    src: Source, dst: Destination, gate: Value = tensor("... n"), up: Value = tensor("... n")
) -> dict[Value, Any]:
    casts = Casts(src)
    wide = casts.optional(gate)
    active = casts.optional(src.either(src.silu(wide), src.swish(wide), wide * src.sigmoid(wide)))
    one_dtype(src, gate, up, active)
    casts.require_no_narrower_than(gate)
    return {active * up: dst.swiglu(gate, up)}


@dataclass(frozen=True)
class FuseSwigluPass(TransformerFusion):
    """Fuse silu(gate) * up."""

    name = "fuse-swiglu"
    priority = 46
    patterns = (swiglu,)
