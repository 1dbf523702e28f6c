"""What Paddle's value ids stand for while a program is read: values, constants, lists and overwritten buffers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ....dialects.errors import ShapeError
from ....dialects.types import is_absent

Id = Hashable


@dataclass(eq=False)
class Constant:
    """A small constant. Most become attributes, so its op is built only when something needs a tensor."""

    numbers: list[float]
    build: Callable[[], SSAValue]
    value: SSAValue | None = None


class Values:
    def __init__(self) -> None:
        self.current: dict[Id, SSAValue | Constant] = {}
        """By buffer: an in-place op's result and its operand are two ids of one buffer."""
        self.lists: dict[Id, list[Id]] = {}
        self._aliases: dict[Id, Id] = {}

    def copy(self) -> "Values":
        other = Values()
        other.current, other.lists, other._aliases = dict(self.current), dict(self.lists), dict(self._aliases)
        return other

    def buffer(self, id: Id) -> Id:
        return self._aliases.get(id, id)

    def alias(self, id: Id, other: Id) -> None:
        self._aliases[id] = self.buffer(other)

    def overwrite(self, id: Id, value: SSAValue) -> None:
        self.current[self.buffer(id)] = value

    def members(self, id: Id) -> list[Id]:
        """A list's items; a tensor is its own only member."""
        return self.lists.get(self.buffer(id), [id] if id else [])

    def is_list(self, id: Id) -> bool:
        return self.buffer(id) in self.lists

    def lookup(self, id: Id) -> SSAValue | Constant:
        found = self.current.get(self._aliases.get(id, id))
        if found is None:
            what = "is a list, where a tensor is needed" if self.is_list(id) else "is used before it is defined"
            raise ShapeError(f"value %{id} {what}")
        return found

    def tensor(self, id: Id) -> SSAValue | None:
        if not id:
            return None
        found = self.lookup(id)
        if isinstance(found, Constant):
            found.value = found.value or found.build()
            return found.value
        return None if is_absent(found) else found

    def required(self, id: Id) -> SSAValue:
        if (found := self.tensor(id)) is None:
            raise ShapeError("an operand that the op needs is absent")
        return found

    def tensors(self, id: Id) -> list[SSAValue]:
        return [self.required(member) for member in self.members(id)]

    def numbers(self, id: Id) -> list[float] | None:
        """The contents of a constant, or of a list of constants."""
        found = [self.lookup(member) for member in self.members(id)]
        constants = [item for item in found if isinstance(item, Constant)]
        return [n for item in constants for n in item.numbers] if len(constants) == len(found) else None
