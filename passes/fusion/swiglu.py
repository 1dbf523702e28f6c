"""A gated SiLU becomes one op."""

from dataclasses import dataclass
from typing import Any

from ...drr import Destination, Source, Value, pattern, tensor
from .base import TransformerFusion
from .spellings import one_dtype


@pattern
def swiglu(
    src: Source, dst: Destination, gate: Value = tensor("... n"), up: Value = tensor("... n")
) -> dict[Value, Any]:
    active = src.either(src.silu(gate), src.swish(gate), gate * src.sigmoid(gate))
    one_dtype(src, gate, up)
    return {active * up: dst.swiglu(gate, up)}


@dataclass(frozen=True)
class FuseSwigluPass(TransformerFusion):
    """Fuse silu(gate) * up."""

    name = "fuse-swiglu"
    priority = 46
    patterns = (swiglu,)
