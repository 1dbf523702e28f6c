"""The shapes of all ranks at once, against NumPy on each rank."""

import numpy as np
import pytest
from pirkit.analysis.shapes.collectives import Groups, received_shape
from pirkit.analysis.shapes.ranks import RankShapes
from pirkit.dialects import Builder, Mesh, ShapeError, pd
from pirkit.dialects.define.context import KernelContext, enter_context
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.ops import COLLECTIVES
from xdsl.ir import Block

MESH = Mesh.of({"a": 2, "b": 3, "c": 2})
RANKS = range(MESH.size)
ROWS = np.arange(1, MESH.size + 1).reshape(MESH.sizes)
"""Another size on each rank."""
FIVE = np.full((1, 1, 1), 5)


def call_of(op, **attributes):
    with Builder(Block()):
        return op(pd.data(name="x", shape=[-1, -1], dtype="float32"), **attributes).value.owner.call


@pytest.mark.parametrize("axes", ["ac", "ca"])
@pytest.mark.parametrize(
    ("op", "attributes", "shape"),
    [
        (dist.all_gather, {"dim": -2}, [ROWS, FIVE]),
        (dist.reduce_scatter, {"dim": 1}, [ROWS[:1, :, :1], FIVE]),
        (dist.all_to_all, {"split_dim": 1, "concat_dim": 0}, [ROWS, FIVE]),
        (dist.all_to_all, {"split_dim": 0, "concat_dim": -2}, [ROWS, FIVE]),
        (dist.broadcast, {"root": 1}, [ROWS, FIVE]),
        (dist.permute, {"to": ["c", "a"]}, [ROWS, FIVE]),
    ],
)
def test_a_collectives_result_on_every_rank(op, attributes, shape, axes):
    def on(rank, grids):
        return tuple(np.broadcast_to(grid, MESH.sizes).flat[rank] for grid in grids)

    over = MESH.along(axes)
    found = received_shape(call_of(op, over=over, **attributes), Groups(MESH, over), shape)
    for rank in RANKS:
        enter_context(KernelContext(MESH.coordinates(rank)))
        tensors = [np.zeros(on(member, shape)) for member in MESH.group(rank, over)]
        assert on(rank, found) == COLLECTIVES[op](tensors, over=over, **attributes).shape
    enter_context(None)


def test_offsets_are_known_only_on_request():
    block, over = Block(), MESH.along("cb")
    with Builder(block):
        start, length = dist.span(over=over, size=8)
        values = [dist.axis_index(over=over), start, start + length, dist.all_reduce(length, over=over)]
    shapes = RankShapes(block, MESH, with_offsets=True)
    for here in map(MESH.coordinates, RANKS):
        numbers = [shapes.of(symbol.value, here).numbers[0] for symbol in values]
        assert numbers == [over.rank(here), *over.span(8, here), 8]
    assert [RankShapes(block, MESH).of(symbol.value, {}).numbers for symbol in values] == [None, None, None, (8,)]


def test_ranks_that_reduce_unequal_shards_are_a_misfit():
    def refuse(op, error):
        raise error

    block, over = Block(), MESH.along("b")
    with Builder(block):
        shard = dist.slice(pd.data(name="x", shape=[-1], dtype="float32"), over=over, dim=0)
        total = dist.all_reduce(shard, over=over).value
    assert RankShapes(block, MESH, {"x": (6,)}, on_misfit=refuse).of(total, {}).shape == (2,)
    assert RankShapes(block, MESH, {"x": (7,)}).of(total, {}).shape == (-1,)
    with pytest.raises(ShapeError, match="the ranks hand in different shapes"):
        RankShapes(block, MESH, {"x": (7,)}, on_misfit=refuse)
