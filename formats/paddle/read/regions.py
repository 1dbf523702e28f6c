"""Read the ops that may hold regions: `if`, a PyLayer, and those that pirkit does not know."""

import json
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import takewhile

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from ....dialects.autodiff import IN_PYLAYER
from ....dialects.define.definition import OPS, pd
from ....dialects.define.kinds import BOOL
from ....dialects.errors import ShapeError, suggest
from ....dialects.ir.builder import Builder
from ....dialects.ir.control_flow import IfOp, YieldOp, yielded
from ....dialects.ir.opaque import OpaqueOp
from ....dialects.pd_op.host import HOST_KERNELS, works_in_place
from ....dialects.types import DYNAMIC, meta, meta_of_type
from ...limits import MAX_NESTING
from ..codec import DISTRIBUTED, Json, full_name, read_type, read_value
from .scope import Scope, attributes_of, blocks_of, ids_of
from .values import Id

_NO: Json = {"#": "", "D": 0}


def reshaped_like(scope: Scope, value: SSAValue, before: SSAValue) -> SSAValue:
    """Paddle lets a scalar and a vector of one element stand for each other, as a loop's condition often does."""
    now, old = meta_of_type(value.type), meta_of_type(before.type)
    if now is None or old is None or {now.shape, old.shape} != {(), (1,)}:
        return value
    with Builder(scope.block) as builder:
        builder.location = scope.location
        return pd.reshape(value, shape=old.shape).value


def read_region(
    scope: Scope,
    raw: Json,
    types: Sequence[Attribute] = (),
    carried: Sequence[Id] = (),
    declared: Sequence[Attribute] = (),
) -> Block:
    """`carried` are outer buffers that the region overwrites: it yields them too, and a loop receives them.

    `declared` are the arguments' types in the file, where those may be wrong.
    """
    if scope.depth >= MAX_NESTING:
        raise ShapeError(f"regions are nested more than {MAX_NESTING} deep")
    outer, where = scope.block, scope.location
    before = {id: scope.values.required(id) for id in carried}
    scope.block, scope.depth = Block(arg_types=types), scope.depth + 1
    scope.note_corrections(scope.block.args, declared)
    scope.values.current.update(zip([*(arg["#"] for arg in raw["args"]), *carried], scope.block.args))
    ops = raw["ops"]
    ends = bool(ops) and ops[-1]["#"] == "2.yield"
    scope.read_ops(scope, ops[:-1] if ends else ops)
    scope.count += ends
    own = [scope.values.required(id) for id in (ids_of(ops[-1], "I") if ends else ())]
    kept = [reshaped_like(scope, scope.values.required(id), before[id]) for id in carried]
    scope.add(YieldOp.create(operands=own + kept))
    block, scope.block, scope.location, scope.depth = scope.block, outer, where, scope.depth - 1
    scope.values.current.update(before)
    return block


def _overwritten_within(scope: Scope, raw: Json, lists: dict[Id, list[Id]]) -> Iterator[Id]:
    """Buffers that an op's regions may overwrite. Too many do no harm."""
    for inner in (op for block in blocks_of(raw) for op in block["ops"] if op["#"] != "p"):
        if inner["#"] == "0.combine":
            lists[inner["O"][0]["%"]] = ids_of(inner, "I")
        elif inner["#"] in ("0.set_parameter", "0.shadow_output"):
            names = (read_value(attribute) for attribute in attributes_of(inner).values())
            yield from (scope.variables[name][0] for name in names if isinstance(name, str) and name in scope.state)
        elif works_in_place(full_name(inner["#"])) and read_value(attributes_of(inner).get("is_test", _NO)) != 1:
            yield from (member for id in ids_of(inner, "I") for member in lists.get(id) or scope.values.members(id))
        yield from _overwritten_within(scope, inner, lists)


def carried_buffers(scope: Scope, raw: Json) -> list[Id]:
    buffers = dict.fromkeys(map(scope.values.buffer, _overwritten_within(scope, raw, {})))
    return [id for id in buffers if id in scope.values.current]


def with_unknown_sizes(type: Attribute) -> Attribute:
    tensor = meta_of_type(type)
    return type if tensor is None else meta([DYNAMIC] * tensor.ndim, tensor.dtype).type


def common_type(first: Attribute, second: Attribute, trusts_first: bool = False) -> Attribute:
    """The first, with the sizes unknown in which the second differs. Any other difference is left to the verifier.

    With `trusts_first`, a size that the second does not know is no difference.
    """
    one, other = meta_of_type(first), meta_of_type(second)
    if one is None or other is None or one.ndim != other.ndim:
        return first
    sizes: list[int] = []
    for size, given in zip(one.shape, other.shape):
        sizes.append(size if given == size or (trusts_first and given == DYNAMIC) else DYNAMIC)
    return meta(sizes, one.dtype).type


def hand_on_corrections(scope: Scope, results: Sequence[SSAValue], sources: Sequence[SSAValue]) -> None:
    """A list's type is not corrected itself, but what is taken from it must be."""
    for result, source in zip(results, sources):
        if source in scope.corrected and meta_of_type(result.type) is None:
            scope.corrected.add(result)


def read_branches(scope: Scope, name: str, raw: Json) -> None:
    carried = carried_buffers(scope, raw)
    declared = [read_type(result["TT"]) for result in raw["O"]] + [scope.values.required(id).type for id in carried]
    operands = [scope.values.required(id) for id in ids_of(raw, "I")]
    blocks = [read_region(scope, block, (), carried) for block in blocks_of(raw)]
    if len(blocks) == 1:
        blocks.append(read_region(scope, {"args": [], "ops": []}, (), carried))
    types = list(declared)
    for index, values in enumerate(zip(*(block.last_op.operands for block in blocks if block.last_op))):
        if not scope.corrected.isdisjoint(values):
            types[index] = reduce(common_type, (value.type for value in values))
    extras = scope.extras(name, attributes_of(raw))
    op = IfOp.create(operands=operands, result_types=types, regions=list(map(Region, blocks)), attributes=extras)
    scope.add(op)
    scope.note_corrections(op.results, declared)
    for region in op.regions:
        hand_on_corrections(scope, op.results, yielded(region))
    scope.values.current.update(zip([*ids_of(raw, "O"), *carried], op.results))


def read_pylayer(scope: Scope, name: str, raw: Json) -> None:
    """Its ops take its place. Its own gradient is Python code that no file holds, so they are marked as having none."""
    (body,) = blocks_of(raw)
    *ops, end = body["ops"]
    last = scope.block.last_op
    scope.read_ops(scope, ops)
    scope.count += 1
    with Builder(scope.block) as builder:
        builder.location = scope.location
        for id, source in zip(ids_of(raw, "O"), ids_of(end, "I"), strict=True):
            if (value := scope.values.tensor(source)) is not None:
                scope.define(id, pd.assign(value).value)
    for op in takewhile(lambda op: op is not last, reversed(scope.block.ops)):
        if op.operands:
            op.attributes[IN_PYLAYER] = BOOL.encode(True)


def is_partitioned(raw: Json) -> bool:
    """Whether the op is one of the collectives that Paddle puts between distributed tensors of whole shapes."""
    return any(result["TT"]["#"] == DISTRIBUTED for result in raw["O"]) and "ring_id" in attributes_of(raw)


def read_unknown(scope: Scope, name: str, raw: Json) -> None:
    if is_partitioned(raw):
        scope.warn("partitioned", "Paddle has partitioned this program, so it cannot be run; use the annotated one")
    elif name not in HOST_KERNELS:
        scope.warn(name, f"op {name} is unknown; it is kept, but cannot be run, fused or split{suggest(name, OPS)}")
    ids, layouts, types = ids_of(raw, "I"), ([], []), []
    members = [member for id in ids for member in scope.values.members(id) if scope.values.tensor(member)]
    operands = [scope.values.required(member) for member in members]
    for id in ids:
        is_list = scope.values.is_list(id)
        layouts[0].append(str(len(scope.values.members(id))) if is_list else "t" if scope.values.tensor(id) else "-")
    for type in (result["TT"] for result in raw["O"]):
        layouts[1].append(str(len(type["D"])) if type["#"] == "0.t_vec" else "t")
        types += map(read_type, type["D"] if type["#"] == "0.t_vec" else [type])
    if name == "pd_op.array_pop":
        # Paddle declares a scalar; the list's type knows the rank.
        element, shape = json.loads(operands[0].type.data)["D"][:2]  # pyright: ignore[reportAttributeAccessIssue]
        if not raw["O"][1]["TT"]["D"][1]:
            types[1] = read_type({"#": "0.t_dtensor", "D": [element, [DYNAMIC] * len(shape)]})
    declared, is_derived = types, name in HOST_KERNELS and not scope.corrected.isdisjoint(operands)
    if is_derived and name != "pd_op.array_length":
        types = list(map(with_unknown_sizes, types))
    blocks = [read_region(scope, b, [read_type(arg["TT"]) for arg in b["args"]]) for b in blocks_of(raw)]
    op = OpaqueOp.create(
        operands=operands,
        result_types=types + [value.type for value in operands if works_in_place(name)],
        properties={
            key: StringAttr(text)
            for key, text in zip(("op_name", "operand_layout", "result_layout"), (name, *map(" ".join, layouts)))
        },
        attributes=scope.extras(name, attributes_of(raw), known=False),
        regions=list(map(Region, blocks)),
    )
    scope.add(op)
    if is_derived:
        scope.note_corrections(op.results, declared)
        scope.corrected.update(result for result in op.results if meta_of_type(result.type) is None)
    results = iter(op.results)
    for id, shape in zip(ids_of(raw, "O"), layouts[1]):
        scope.define(id, next(results) if shape == "t" else [next(results) for _ in range(int(shape))])
    for member, value in zip(members, results):
        scope.values.overwrite(member, value)
