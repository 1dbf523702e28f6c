"""Turn the stacks of a printed program into lists of tensors.

The gradient of an `if` or a `while` pops what the forward region pushed. Paddle cannot save such a program as JSON,
but it can save lists. Here each popped value that is used gets a list of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from ....dialects.define import kinds
from ....dialects.define.kinds import Kind
from ....dialects.errors import ShapeError
from ....dialects.pd_op.host import works_in_place
from ....dialects.types import meta
from ..codec import ELEMENTS, NULL, Json, full_name, tensor_type, write_value
from .scope import blocks_of

LIST = "1.t_dense_tensor_array"
_CONSTANTS = ("1.full", "1.full_int_array")
_LENGTH = tensor_type(meta([1], "int64"))
_ZERO = {
    "shape": (kinds.ListKind(kinds.INT64, "1.a_intarray"), [1]),
    "value": (kinds.FLOAT64, 0.0),
    "dtype": (kinds.DTYPE, "int64"),
    "place": (kinds.PLACE, "cpu"),
}


class StackError(ShapeError):
    def __init__(self, raw: Json, cause: str) -> None:
        super().__init__(f"{raw['line'][0]}: {full_name(raw['#'])}: {cause}")


def _walk(block: Json) -> Iterator[Json]:
    for raw in (raw for raw in block["ops"] if raw["#"] != "p"):
        yield raw
        for inner in blocks_of(raw):
            yield from _walk(inner)


@dataclass
class _Replacement:
    """The ops that take one op's place."""

    raw: Json
    ids: Iterator[int]
    ops: list[Json] = field(default_factory=list)

    def add(self, name: str, operands: list[int], *results: Json, **attributes: tuple[Kind, object]) -> list[int]:
        """A result is a type, or an entry whose id is kept."""
        made = [result if "%" in result else {"%": next(self.ids), "TT": result} for result in results]
        entries = [{"N": key, "AT": write_value(*value)} for key, value in attributes.items()]
        self.ops.append(
            {"#": name, "line": self.raw["line"], "I": [{"%": id} for id in operands], "O": made, "A": entries}
        )
        return [result["%"] for result in made]


class _Rewriter:
    def __init__(self, block: Json, first_id: int) -> None:
        self.ids, self.all = count(first_id), list(_walk(block))
        self.readers: dict[int, list[Json]] = {}
        for raw in self.all:
            for operand in raw["I"]:
                self.readers.setdefault(operand["%"], []).append(raw)
        self.constants = {raw["O"][0]["%"]: raw for raw in self.all if raw["#"] in _CONSTANTS and len(raw["O"]) == 1}
        self.outermost = {id(raw) for outer in block["ops"] for body in blocks_of(outer) for raw in body["ops"]}
        """The ops of the regions that lie in no other."""
        self.replacements: dict[int, _Replacement] = {}

    def replacing(self, raw: Json) -> _Replacement:
        return self.replacements.setdefault(id(raw), _Replacement(raw, self.ids))

    def users(self, handle: Json, name: str) -> list[Json]:
        found = self.readers.get(handle["%"], [])
        for raw in found:
            if raw["#"] != name or raw["I"][0]["%"] != handle["%"]:
                raise StackError(raw, "a stack is used as a value")
        return found

    def rewrite(self, create: Json) -> None:
        if len(create["O"]) != 3:
            raise StackError(create, "it must give a stack, an inlet and an outlet")
        asks, pushes, pops = map(self.users, create["O"], ("2.has_elements", "2.tuple_push", "2.tuple_pop"))
        for raw in (create, *pushes, *pops):
            self.replacing(raw)
        if not (asks or pops):
            return
        if len(pushes) != 1 or len(pops) != 1 or len(pushes[0]["I"]) != len(pops[0]["O"]) + 1:
            raise StackError(create, "a stack needs one push and one pop, of as many values")
        if asks and id(pushes[0]) not in self.outermost:
            # Paddle's graph would pop the steps of all runs of the inner loop at once.
            raise StackError(asks[0], "this is the gradient of a loop within a region, which Paddle cannot run either")
        places = start, push, pop = [self.replacing(raw) for raw in (create, *pushes, *pops)]
        for pushed, popped in zip(push.raw["I"][1:], pop.raw["O"]):
            if popped["%"] in self.readers:
                self.carry(pushed["%"], popped, *places)
        if asks:
            # Every push counts, even one of which nothing is used.
            (mark,) = push.add("1.full", [], _LENGTH, **_ZERO)
            marks = self.store(mark, _LENGTH, start, push, pop)
            for ask in map(self.replacing, asks):
                operands = ask.add("1.array_length", [marks], _LENGTH) + ask.add("1.full", [], _LENGTH, **_ZERO)
                ask.add("1.greater_than", operands, *ask.raw["O"])

    def carry(self, value: int, popped: Json, start: _Replacement, push: _Replacement, pop: _Replacement) -> None:
        type, is_changed = popped["TT"], any(works_in_place(full_name(raw["#"])) for raw in self.readers[value])
        if type == NULL:
            for operand in (operand for raw in self.readers[popped["%"]] for operand in raw["I"]):
                operand["%"] = 0 if operand["%"] == popped["%"] else operand["%"]
        elif value in self.constants and not is_changed:
            # Made again, it can still become an attribute.
            pop.ops.append({**self.constants[value], "O": [popped]})
        elif type["#"] == "0.t_vec":
            items = [{"%": next(self.ids), "TT": item} for item in type["D"]]
            for member, item in zip(push.add("0.split", [value], *type["D"]), items):
                self.store(member, item, start, push, pop)
            pop.add("0.combine", [item["%"] for item in items], popped)
        else:
            self.store(value, popped, start, push, pop)

    def store(self, value: int, popped: Json, start: _Replacement, push: _Replacement, pop: _Replacement) -> int:
        type = popped.get("TT", popped)
        if type["#"] != "0.t_dtensor":
            raise StackError(pop.raw, "only tensors can be taken from a stack")
        holder = {"#": LIST, "D": type["D"][:3]}
        dtype = ELEMENTS[type["D"][0]["#"].removeprefix("0.t_")]
        (tensors,) = start.add("1.create_array", [], holder, dtype=(kinds.DTYPE, dtype))
        # The list gets a copy, so that the value itself can stay split.
        operands = [tensors, *push.add("1.assign", [value], type), *push.add("1.array_length", [tensors], _LENGTH)]
        push.add("1.array_write_", operands, holder)
        pop.add("1.array_pop", [tensors], holder, popped, index=(kinds.INT32, -1))
        return tensors

    def apply(self, block: Json) -> None:
        for raw in block["ops"]:
            for inner in blocks_of(raw):
                self.apply(inner)
        replaced = (self.replacements[id(raw)].ops if id(raw) in self.replacements else [raw] for raw in block["ops"])
        block["ops"] = [raw for ops in replaced for raw in ops]


def replace_stacks(block: Json, first_id: int) -> None:
    """New values are numbered from `first_id`. An error starts with the line of its op."""
    rewriter = _Rewriter(block, first_id)
    for raw in rewriter.all:
        if raw["#"] == "2.stack_create":
            rewriter.rewrite(raw)
    rewriter.apply(block)
