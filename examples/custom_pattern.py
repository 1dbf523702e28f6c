"""A fusion of your own. Run this file to check it, or give it to `pirkit-opt --load`."""

from pirkit.drr import pattern, tensor
from pirkit.runtime import prove


@pattern
def gated_silu(src, dst, gate=tensor("... n"), up=tensor("... n")):
    """silu(gate) * up becomes swiglu."""
    active = src.either(src.silu(gate), gate * src.sigmoid(gate))
    src.require("one dtype", lambda gate, up: gate.dtype == up.dtype, gate, up)
    return {active * up: dst.swiglu(gate, up)}


if __name__ == "__main__":
    print(prove(gated_silu))
