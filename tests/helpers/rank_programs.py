"""Hand-written programs for four ranks, and a way to run exported programs rank by rank."""

import numpy as np
from pirkit.dialects import Builder, Mesh, Placement, Symbol, pd
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.attributes import MeshAttr, ShardedAttr
from pirkit.dialects.dist.placement import Sharded
from pirkit.dialects.dist.program import LOCAL, MESH, SHARDED, mesh_of
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from pirkit.dialects.ir.program import main_function, new_program
from pirkit.dialects.verification import verify
from pirkit.formats import parse
from pirkit.formats.paddle.job.roles import write_job
from pirkit.runtime.engines.written import WrittenRanks
from pirkit.runtime.live import ENGINES
from pirkit.runtime.shards import shards_for
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Region

GRID = Mesh(("a", "b"), (2, 2))
A, B, AB, BA = (GRID.along(axes) for axes in ("a", "b", "ab", "ba"))
SHAPES = [(shape, dynamic) for shape in [(4, 8), (5, 3), (1, 2), (0, 3)] for dynamic in (False, True)]
DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64"]


class Local:
    """Builds a local program. Fetches may differ between ranks, so they are compared rank by rank."""

    def __init__(self):
        self.block, self.inputs = Block(), {}
        self.builder = Builder(self.block)

    def input(self, shape, split, dtype="float32", dynamic=False):
        name, placement = f"x{len(self.inputs)}", Placement(tuple(map(tuple, split)))
        self.inputs[name] = np.random.default_rng(len(self.inputs)).integers(0, 4, shape).astype(dtype)
        whole = (-1,) * len(shape) if dynamic else shape
        x = pd.data(name=name, shape=placement.local_shape(whole, GRID), dtype=dtype)
        x.value.owner.attributes[SHARDED] = ShardedAttr(Sharded(whole, placement))
        return x

    def fetch(self, x, label=""):
        column = len(self.builder.ops)
        pd.fetch(x, name=f"{x.value.owner.name} {x.dtype} {label} {column}", col=column)

    def region(self, body, types=()):
        block, outer = Block(arg_types=types), self.builder.at
        self.builder.at = block
        block.add_op(YieldOp.create(operands=[x.value for x in body(*map(Symbol, block.args))]))
        self.builder.at = outer
        return Region(block)

    def branch(self, condition, then, otherwise):
        regions = [self.region(then), self.region(otherwise)]
        types = [value.type for value in regions[0].block.last_op.operands]
        self.builder.insert(op := IfOp.create(operands=[condition.value], result_types=types, regions=regions))
        return Symbol(op.results[0])

    def repeat(self, count, body, x):
        def step(i, x):
            return pd.less_than(i + 1, limit), i + 1, body(x)

        start, limit = (pd.full(shape=[1], value=n, dtype="int64") for n in (0, count))
        operands, types = [pd.less_than(start, limit).value, start.value, x.value], [start.value.type, x.value.type]
        self.builder.insert(
            op := WhileOp.create(operands=operands, result_types=types, regions=[self.region(step, types)])
        )
        return Symbol(op.results[1])

    def program(self):
        program = new_program(self.block)
        main_function(program).attributes.update({MESH: MeshAttr(GRID), LOCAL: UnitAttr()})
        verify(program)
        return program


def every_collective(shapes=SHAPES, dtypes=DTYPES, more=lambda local: None):
    """Each collective on even, uneven, empty and dynamic pieces, in each dtype, and within control flow."""
    local = Local()
    with local.builder:
        more(local)
        for shape, dynamic in shapes:
            label = f"{shape} dynamic={dynamic}"
            rows, grid = (local.input(shape, split, dynamic=dynamic) for split in (["ba", ""], ["a", "b"]))
            partial = local.input(shape, ["a", ""], dynamic=dynamic) + pd.cast(dist.axis_index(over=B), dtype="float32")
            for result in [
                dist.all_gather(rows, over=BA, dim=0),
                dist.all_gather(grid, over=B, dim=-1),
                dist.all_to_all(rows, over=BA, split_dim=1, concat_dim=0),
                dist.all_to_all(grid, over=A, split_dim=1, concat_dim=0),
                dist.all_to_all(grid, over=B, split_dim=1, concat_dim=1),
                dist.permute(grid, over=AB, to=["b", "a"]),
                dist.broadcast(grid, over=AB, root=2),
                dist.all_reduce(partial, over=B),
                dist.reduce_scatter(partial, over=B, dim=1),
                dist.reduce_scatter(partial, over=B, dim=0, kind="max"),
                dist.slice(grid, over=BA, dim=0),
                dist.all_reduce(dist.to_partial(partial, over=B, kind="min"), over=B, kind="min"),
            ]:
                local.fetch(result, label)
        for dtype in dtypes:
            x, uneven = local.input((4, 4), ["a", "b"], dtype), local.input((3, 2), ["a", ""], dtype)
            kinds = (
                ["any", "all"] if dtype == "bool" else ["sum"] if "complex" in dtype else ["sum", "max", "min", "prod"]
            )
            for kind in kinds:
                local.fetch(dist.all_reduce(x, over=AB, kind=kind), kind)
            local.fetch(dist.all_gather(uneven, over=A, dim=0))
            local.fetch(dist.permute(x, over=AB, to=["b", "a"]))
            local.fetch(dist.reduce_scatter(x, over=A, dim=0, kind=kinds[0]))
        x, uneven = local.input((4, 4), ["a", "b"]), local.input((3, 2), ["a", ""])
        local.fetch(dist.all_reduce(pd.sum(x), over=AB), "scalar")
        local.fetch(dist.broadcast(pd.sum(x), over=A, root=1), "scalar")
        is_large = pd.less_than(pd.full(shape=(), value=1), dist.all_reduce(pd.sum(x), over=AB))
        local.fetch(local.branch(is_large, lambda: [dist.all_reduce(x, over=B)], lambda: [dist.broadcast(x, over=B)]))
        local.fetch(local.repeat(3, lambda x: dist.all_reduce(x, over=A) * 0.25, x))
        local.fetch(local.repeat(2, lambda x: dist.all_gather(x, over=A, dim=0), uneven), "growing")
        local.fetch(dist.all_reduce(x * 3.0, over=A), "after")
    return local.program(), local.inputs


def handed_out(program, inputs, state={}):  # noqa: B006
    function = main_function(program)
    mesh, ports = mesh_of(function), interface(function)
    sides = [(ports.inputs, inputs), (ports.state, state)]
    return [[shards_for(rank, mesh, *side) for rank in range(mesh.size)] for side in sides]


def on_each_rank(engine, program, inputs, state={}, steps=1):  # noqa: B006
    own_inputs, own_state = handed_out(program, inputs, state)
    with ENGINES[engine](main_function(program), ()) as ranks:
        ranks.load(own_state)
        results = ranks.run(own_inputs, 0, range(steps))
        for result, written in zip(results, ranks.read(list(interface(main_function(program)).writes))):
            result.written = written
        return results


def run_exported(program, folder, inputs, state={}, target="cpu", is_shared=False):  # noqa: B006
    """Reads each rank's written program back, and runs it on NumPy. Gives each rank's fetches and writes."""
    job, texts, _ = write_job(main_function(program), target, is_shared)
    for rank in range(job.mesh.size):
        (folder / f"{rank}.json").write_text(texts[job.role(rank).tasks["step"].program])
    fed, held = handed_out(program, inputs, state)
    with np.errstate(all="ignore"), WrittenRanks(job, {file: parse(text) for file, text in texts.items()}) as ranks:
        ranks.load(held)
        results = ranks.run(fed, 0, range(1))
        written = ranks.read(list(interface(main_function(program)).writes))
    return [result.fetches[0] | own for result, own in zip(results, written)]
