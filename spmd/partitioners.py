"""Ops whose local form differs from their global form.

A partitioner builds one rank's ops. It is called only if something is split. An op that has a body needs none:
the body is sharded in its place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..dialects.define.call import Call
from ..dialects.define.definition import Op, dist, pd
from ..dialects.dist.placement import Axes, Mesh, Placement
from ..dialects.ir.builder import Builder, Symbol
from ..dialects.pd_op.common.bodies import as_dtype
from ..dialects.pd_op.tensor.reshaping import squeezed_axes
from ..dialects.pd_op.vision.convolution import CONVOLUTIONS
from ..dialects.pd_op.vision.windows import parts
from ..dialects.types import DYNAMIC, Meta


@dataclass(frozen=True)
class Shard:
    """An operand or a result: the whole tensor, how it is split, and for an operand this rank's part."""

    whole: Meta
    placement: Placement
    mesh: Mesh
    local: Symbol | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.placement.local_shape(self.whole.shape, self.mesh)

    def group(self, dim: int) -> Mesh:
        return self.mesh.along(self.placement.dims[dim])

    def size(self, dim: int) -> Any:
        """This rank's size along a dimension: a number if all ranks agree on it, or else a scalar."""
        if self.shape[dim] != DYNAMIC:
            return self.shape[dim]
        if self.whole.shape[dim] != DYNAMIC:
            return dist.span(over=self.group(dim), size=self.whole.shape[dim])[1]
        assert self.local is not None
        return size_of(self.local, dim % self.whole.ndim)

    def whole_size(self, dim: int) -> Any:
        if self.whole.shape[dim] != DYNAMIC:
            return self.whole.shape[dim]
        if not self.placement.dims[dim]:
            return self.size(dim)
        return dist.all_reduce(self.size(dim), over=self.group(dim))

    def start(self, dim: int) -> Any:
        """Where this rank's part of a dimension begins."""
        group = self.group(dim)
        if not group.names:
            return 0
        if self.whole.shape[dim] != DYNAMIC:
            return dist.span(over=group, size=self.whole.shape[dim])[0]
        sizes = dist.all_gather(pd.unsqueeze(self.size(dim), axis=[0]), over=group, dim=0)
        ranks = pd.arange(start=0, end=group.size, step=1, dtype="int64")
        is_before = pd.less_than(ranks, dist.axis_index(over=group))
        return pd.sum(sizes * pd.cast(is_before, dtype="int64"))


def size_of(x: Symbol, dim: int) -> Any:
    """A number if it is static, or else a scalar."""
    if x.shape[dim] != DYNAMIC:
        return x.shape[dim]
    return pd.slice(pd.shape64(x), axes=[0], starts=[dim], ends=[dim + 1], decrease_axis=[0])


@dataclass(frozen=True)
class Split:
    """A split op. `split["x"]` is the `Shard` of an operand, or an attribute."""

    call: Call
    operands: Sequence[Shard]
    results: Sequence[Shard | None]
    builder: Builder
    types: Sequence[Any]

    def __getitem__(self, name: str) -> Any:
        if name in self.call.attributes:
            return self.call.attributes[name]
        return self.call.named(self.operands)[name]

    @property
    def out(self) -> Shard:
        return next(result for result in self.results if result)

    def same_op(self, **changed: Any) -> list[Any]:
        """The op itself on the local operands, with some attributes changed."""
        local = [shard.local for shard in self.operands]
        attributes = {**self.call.attributes, **self.call.fed(local), **changed}
        return self.builder.apply(self.call.op, self.call.nest(local), attributes, self.types)


Partitioner = Callable[[Split], Any]
_P = TypeVar("_P", bound=Partitioner)
PARTITIONERS: dict[Op, Partitioner] = {}


def partitioner(*ops: Op) -> Callable[[_P], _P]:
    """Register a function from a `Split` to the local results."""

    def register(function: _P) -> _P:
        PARTITIONERS.update(dict.fromkeys(ops, function))
        return function

    return register


@partitioner(pd.full, pd.full_with_tensor)
def _(split: Split) -> Any:
    sizes = [split.out.size(dim) for dim in range(split.out.whole.ndim)]
    if split.call.op is pd.full_with_tensor or DYNAMIC not in split.out.shape:
        return split.same_op(shape=sizes)
    value = pd.full(shape=[1], value=split["value"], dtype=split["dtype"])
    return split.builder.apply(pd.full_with_tensor, [value], {"shape": sizes, "dtype": split["dtype"]}, split.types)


@partitioner(pd.reshape)
def _(split: Split) -> Any:
    out = split.out
    relation = split.call.relation
    if out.shape.count(DYNAMIC) < 2 and 0 not in out.shape:
        return split.same_op(shape=out.shape)
    assert relation is not None and relation.results[0] is not None
    sizes: list[Any] = []
    for dim, factor in enumerate(relation.results[0]):
        if out.whole.shape[dim] != DYNAMIC:
            sizes.append(out.size(dim))
        elif factor in relation.operands[0]:
            sizes.append(split["x"].size(relation.operands[0].index(factor)))
        elif split["shape"][dim] == 0:  # Paddle's "as in x"
            sizes.append(split["x"].size(dim))
        else:
            sizes.append(-1)
    return split.same_op(shape=sizes, allow_zero=True)


@partitioner(pd.squeeze)
def _(split: Split) -> Any:
    axes = squeezed_axes(split["x"].whole.shape, split["axis"])
    return split.same_op(axis=axes) if axes else split["x"].local


def _expanded_sizes(wide: Shard, shape: Sequence[int]) -> list[Any]:
    """The local form of an expansion's shape, in which -1 keeps a size."""
    return [-1 if size == -1 else wide.size(dim) for dim, size in enumerate(shape)]


@partitioner(pd.expand, pd.expand_grad)
def _(split: Split) -> Any:
    wide: Shard = split.out if split.call.op is pd.expand else split["out_grad"]
    return split.same_op(shape=_expanded_sizes(wide, split["shape"]))


@partitioner(pd.expand_as, pd.expand_as_grad)
def _(split: Split) -> Any:
    if split.call.op is pd.expand_as_grad:
        return split.same_op(target_shape=split["out_grad"].shape)
    if split["y"] is not None:
        return split.same_op(target_shape=split.out.shape)
    sizes = _expanded_sizes(split.out, split["target_shape"])
    return split.builder.apply(pd.expand, [split["x"].local], {"shape": sizes}, split.types)


@partitioner(pd.shape, pd.shape64)
def _(split: Split) -> Any:
    tensor: Shard = split["input"]
    sizes = [tensor.whole_size(dim) for dim in range(tensor.whole.ndim)]
    scalars = [n if isinstance(n, Symbol) else pd.full(shape=(), value=n, dtype="int64") for n in sizes]
    return as_dtype(pd.stack(scalars), split.out.whole.dtype)


@partitioner(pd.dropout, pd.bernoulli, pd.poisson)
def _(split: Split) -> Any:
    """Each rank draws the numbers of its own positions in the whole tensor."""
    x: Shard = split["x"]
    if split.call.attributes.get("is_test"):
        return split.same_op()
    if split["offset"] != ():
        raise ValueError("it already has an offset")
    return split.same_op(offset=[x.start(dim) for dim in range(x.whole.ndim)])


@partitioner(pd.embedding, pd.embedding_grad)
def _(split: Split) -> Any:
    """Vocabulary parallel: each rank looks up the ids that it owns, and gives zeros for the rest."""
    weight: Shard = split["weight"]
    if not weight.placement.dims[0]:
        return split.same_op()
    ids = as_dtype(split["x"].local, "int64")
    own = ids - weight.start(0)
    if split["padding_idx"] != -1:
        padding = pd.full(shape=(), value=split["padding_idx"], dtype="int64")
        own = pd.where(pd.equal(ids, padding), pd.full_like(own, value=-1), own)
    if split.call.op is pd.embedding:
        return pd.c_embedding(weight.local, own)
    return pd.c_embedding_grad(weight.local, own, split["out_grad"].local)


@partitioner(pd.c_embedding, pd.c_embedding_grad)
def _(split: Split) -> Any:
    weight: Shard = split["weight"]
    if not weight.placement.dims[0]:
        return split.same_op()
    own = as_dtype(split["x"].local, "int64") - weight.start(0)
    rest = [shard.local for shard in split.operands[2:]]
    return split.call.op(weight.local, own, *rest, start_index=split["start_index"])


_CONVOLUTIONS = (*CONVOLUTIONS, pd.conv2d_transpose)


@partitioner(*_CONVOLUTIONS, *(op.backward for op in _CONVOLUTIONS if op.backward))
def _(split: Split) -> Any:
    """With the channels split, each rank has its share of the groups."""
    images = split.operands[0]
    channels: Axes = parts(images.placement.dims, split["data_format"])[1]
    return split.same_op(groups=max(split["groups"] // images.mesh.ways(channels), 1))
