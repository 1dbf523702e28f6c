"""Reshapes and expansions of shards, whose attributes hold local sizes."""

import itertools
import math
from collections.abc import Sequence

from ..algebra.numbers import is_unknown
from ..algebra.terms import Shape, Term, reshape_groups
from ..meanings.sizes import Sizes
from .mesh import Ranks
from .values import Axes, Fault, Held


def reshaped(sizes: Sizes, ranks: Ranks, x: Held, local: Sequence[int], hints: dict[int, int]) -> tuple[Held, bool]:
    """The axes of a split stay where they are among the elements. Also says whether it had to guess.

    Beside a local size of 1 they could go to either dimension. `hints` may say which, or else the first program does.
    """
    if math.prod(x.local) != math.prod(local):
        raise Fault("the verifier cannot tell that the shards of {0} fit this shape")
    dims = [dim for dim, axes in enumerate(x.axes) if axes]
    choices = [_targets(x, dim, local, hints.get(dim)) for dim in dims]
    readings = [_reading(x, local, dict(zip(dims, targets))) for targets in itertools.product(*choices)]
    readings = [reading for reading in readings if reading]
    if not readings:
        raise Fault(f"{{0}} is {x}, and the verifier cannot follow its shards into this shape")

    own_shapes = sizes.seen.get(x.term.node, ())
    known = [r for r in readings if r[0] in own_shapes] or [r for r in readings if r[0] in sizes.all_seen]
    shape, axes = (known or readings)[0]
    term = sizes.terms.reshape(x.term, shape)
    is_guess = hides_split(x.term, shape) or (len(readings) > 1 and len(known) != 1)
    return ranks.settled(Held(term, tuple(local), axes, x.partial, x.kind)), is_guess


def hides_split(x: Term, shape: Shape) -> bool:
    """Whether a dimension that repeats, and so may be split unseen, becomes the major part of one that does not."""
    if x.stored == x.shape or x.is_uniform or math.prod(x.shape) != math.prod(shape):
        return False
    groups = reshape_groups(x.shape, shape)
    return any(x.stored[dims[0]] == 1 and any(x.stored[dim] != 1 for dim in dims) for dims, _ in groups)


def _targets(x: Held, dim: int, local: Sequence[int], hint: int | None) -> list[int]:
    before = math.prod(x.local[:dim])
    found = [target for target in range(len(local)) if math.prod(local[:target]) == before]
    return [hint] if hint in found and hint is not None else found


def _reading(x: Held, local: Sequence[int], targets: dict[int, int]) -> tuple[tuple[int, ...], tuple[Axes, ...]] | None:
    if list(targets.values()) != sorted(targets.values()):
        return None
    shape, axes = list(local), list[Axes]([()] * len(local))
    for dim, target in targets.items():
        common = math.gcd(x.local[dim], x.term.shape[dim])
        # An uneven part, like an even one of a single element, must lie within one dimension.
        part, whole = x.local[dim] // common, x.term.shape[dim] // common
        if local[target] % part or (axes[target] and is_unknown(shape[target] // math.gcd(shape[target], part))):
            return None
        shape[target] = shape[target] // part * whole
        axes[target] += x.axes[dim]
    return tuple(shape), tuple(axes)


def expanded(ranks: Ranks, x: Held, local: Sequence[int]) -> Held:
    extra = len(local) - len(x.local)
    shape = list(local)
    for dim, (own, stored) in enumerate(zip(x.local, x.term.stored), extra):
        if own != local[dim] and (own != 1 or stored != 1):
            raise Fault(f"{{0}} is {x}, and the verifier cannot follow its shards into this shape")
        if stored != 1:
            shape[dim] = stored
    return ranks.settled(Held(x.term.stretched(shape), tuple(local), ((),) * extra + x.axes, x.partial, x.kind))
