"""The way in, which works without JAX far enough to say that it is missing."""

from collections.abc import Sequence

from xdsl.dialects import func

from ....formats.stablehlo.extra import expect_jax
from ..ranks import Ranks


def start_xla(function: func.FuncOp, load: Sequence[str] = ()) -> Ranks:
    expect_jax("the xla engine")
    from .engine import XlaRanks

    return XlaRanks(function)
