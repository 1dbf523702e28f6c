"""Check that a program is well formed."""

from collections.abc import Container
from functools import lru_cache

from xdsl.dialects import builtin, func
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from .caching import CACHE_SIZE
from .define.call import Call
from .define.kinds import python_value
from .dist.attributes import ShardedAttr
from .dist.jobs import MICRO_BATCHES, is_pipelined
from .dist.pipeline import Pipeline
from .dist.placement import MICRO, Mesh, Placement, Sharded
from .dist.program import MESH, SHARDED, has_sub_meshes, is_local, mesh_of
from .dist.submeshes import SubMeshAttr, check_reads, is_transfer, sub_mesh_of
from .errors import PirkitError, ShapeError, require
from .interface import Variable, interface, named_ops, variable_of
from .ir.builder import ON
from .ir.operation import DefinedOp
from .ir.places import describe
from .ir.program import functions, ops_in, ops_of_block
from .ir.xdsl_internals import operands_of
from .types import Meta, meta_of


def verify(module: builtin.ModuleOp) -> None:
    """Check every op, and that each value is defined before it is used. Errors name one op, not the module."""
    _verify_block(module.body.block, set(), Mesh())
    for function in functions(module):
        if len(function.body.blocks) == 1:
            _verify_interface(function)
            _verify_sub_meshes(function)
        if is_pipelined(function):
            try:
                Pipeline.of(function).check(function, mesh_of(function))
            except ShapeError as error:
                raise PirkitError(f"{describe(function)}: {error}") from None


def _verify_interface(function: func.FuncOp) -> None:
    named = named_ops(function)
    for op in named.state.values():
        if op.call.attributes.get("derivation"):
            _verify_derivation(variable_of(op), op, named.writes)
    for name, op in named.writes.items():
        if name in named.state and not _are_spelled_alike(named.state[name], op):
            read, write = variable_of(named.state[name]), variable_of(op)
            if not read.meta.admits(write.meta.shape, write.meta.dtype) or read.placement != write.placement:
                raise PirkitError(f"{describe(op)}: {name!r} is {read.meta}, but {write.meta} is written to it")


def _are_spelled_alike(read: Operation, write: Operation) -> bool:
    (old,), (new,) = read.results, operands_of(write)
    return old.type is new.type and read.attributes.get(SHARDED) is write.attributes.get(SHARDED)


def _verify_derivation(variable: Variable, holder: Operation, written: Container[str]) -> None:
    try:
        derivation = variable.derivation
        if derivation is None:
            return
        made = meta_of(derivation.result)
        require(made == variable.meta, f"{variable.name!r} is {variable.meta}, but its derivation gives {made}")
        for source in variable.sources:
            require(source.name not in written, f"it is folded from {source.name!r}, which the program changes")
            _verify_derivation(source, holder, written)
    except ShapeError as error:
        raise PirkitError(f"{describe(holder)}: {error}") from None


def _verify_sub_meshes(function: func.FuncOp) -> None:
    if not has_sub_meshes(function):
        return
    variables = interface(function)
    state_written_by: dict[Operation, Operation] = {}
    for name, write in variables.writes.items():
        if name in variables.state:
            state_written_by[write.op] = variables.state[name].op
    for op in ops_in(function.body.block):
        try:
            require(not is_pipelined(function), "a pipeline assigns its own stages, so it cannot have sub-meshes")
            is_valid = ON not in op.attributes or isinstance(op.attributes[ON], SubMeshAttr)
            require(is_valid, "its attribute on must be a sub-mesh, such as #dist.on<pp = 1>")
            sub_mesh_of(op).check(mesh_of(function))
            if is_local(function):
                check_reads(op)
                sub_mesh = sub_mesh_of(state_written_by.get(op, op))
                require(sub_mesh == sub_mesh_of(op), f"the state is on {sub_mesh}, so it must be written there")
                if type(sharded := op.attributes.get(SHARDED)) is ShardedAttr:
                    is_within = set(sharded.data.placement.axes).isdisjoint(sub_mesh.axes)
                    require(is_within, f"it is only on {sub_mesh}, so it cannot be split or partial along that axis")
            else:
                require(not is_transfer(op), "transfers belong in a function that is marked local")
        except ShapeError as error:
            raise PirkitError(f"{describe(op)}: {error}") from None


def _verify_block(block: Block, defined: set[SSAValue], mesh: Mesh) -> None:
    own = list[SSAValue](block.args)
    defined.update(own)
    is_nested = not isinstance(block.parent_op(), func.FuncOp | builtin.ModuleOp)
    for op in ops_of_block(block):
        try:
            if not defined.issuperset(operands_of(op)):
                index = next(i for i, operand in enumerate(op.operands) if operand not in defined)
                raise ShapeError(f"operand {index} is used before it is defined, or outside its region")
            if not isinstance(op, DefinedOp):
                _verify_other_op(op, defined, mesh)
            else:
                _verify_defined_op(op, mesh)
                if is_nested and op.DEFINITION.is_named:
                    raise ShapeError("inputs, state and fetches belong in the function's own block")
        except (ShapeError, DiagnosticException) as error:
            raise PirkitError(f"{describe(op)}: {str(error).splitlines()[0]}") from None
        defined.update(op.results)
        own += op.results
    defined.difference_update(own)


def _verify_defined_op(op: DefinedOp, mesh: Mesh) -> None:
    op.check()
    if op.name.startswith("dist."):
        _verify_axes(op.call, mesh)
    if SHARDED in op.attributes and type(sharded := op.attributes[SHARDED]) is ShardedAttr:
        local, *_ = op.results or operands_of(op)
        _verify_shard(meta_of(local), sharded.data, mesh)


def _verify_other_op(op: Operation, defined: set[SSAValue], mesh: Mesh) -> None:
    if not isinstance(op, func.FuncOp) or len(op.body.blocks) != 1:
        _verify_regions(op, defined, mesh)
        op.verify_()
        return
    # A function sees no value from outside. xDSL would walk the body again for that, so it is shown none.
    _verify_regions(op, set(), mesh)
    outline = op.clone_without_regions()
    outline.body.add_block(Block(arg_types=op.body.block.arg_types))
    outline.verify_()


def _verify_regions(op: Operation, defined: set[SSAValue], mesh: Mesh) -> None:
    if MESH in op.attributes:
        mesh = _axes_within(op)
    for region in op.regions:
        if len(region.blocks) == 1:
            _verify_block(region.block, defined, mesh)
        else:
            region.verify()


def _axes_within(function: Operation) -> Mesh:
    mesh = mesh_of(function)
    count = python_value(function.attributes.get(MICRO_BATCHES))
    return Mesh((*mesh.names, MICRO), (*mesh.sizes, count)) if isinstance(count, int) else mesh


@lru_cache(maxsize=CACHE_SIZE)
def _verify_axes(call: Call, mesh: Mesh) -> None:
    for value in call.attributes.values():
        if isinstance(value, Placement):
            value.check(mesh, len(value.dims))
        elif isinstance(value, Mesh):
            _verify_group(value, mesh)


@lru_cache(maxsize=CACHE_SIZE)
def _verify_group(group: Mesh, mesh: Mesh) -> None:
    Placement((group.names,)).check(mesh, 1)
    if mesh.along(group.names) != group:
        raise ShapeError(f"the group {group} does not fit the mesh {mesh}")


@lru_cache(maxsize=CACHE_SIZE)
def _verify_shard(local: Meta, whole: Sharded, mesh: Mesh) -> None:
    shape, placement = whole
    placement.check(mesh, len(shape))
    if not local.admits(placement.local_shape(shape, mesh), local.dtype):
        raise ShapeError(f"{local} is not a shard of {whole}")
