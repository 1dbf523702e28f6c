"""The state of reading one Paddle program, which the readers of all kinds of op share."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

from xdsl.ir import Attribute, Block, Operation, SSAValue

from ....dialects.autodiff import IN_PYLAYER
from ....dialects.define.kinds import BOOLS, TEXT
from ....dialects.dist.meshes import Grid, View
from ....dialects.dist.placement import Mesh
from ....dialects.errors import PirkitWarning
from ....dialects.ir.builder import LAYER_PATH
from ....dialects.ir.xdsl_internals import location
from ....dialects.types import DYNAMIC, meta_of_type
from ..codec import Json, read_extra, read_value
from .values import Id, Values

# Attributes that Paddle may put on any op, and that change no result.
_NOTES = {LAYER_PATH, "op_role", "chunk_id", "persistable", "stop_gradient", "trainable", "comp_op_name", "origin_id"}
_NOTES |= {"op_callstack", "op_namescope", "op_device", "fwd_recompute_id", "bwd_recompute_id"}
_NOTES |= {"use_cudnn", "use_mkldnn", "use_onednn", "exhaustive_search", "sym_shape_str", IN_PYLAYER}


def attributes_of(raw: Json) -> dict[str, Json]:
    return {entry["N"]: entry["AT"] for key in ("A", "OA") for entry in raw.get(key, ())}


def ids_of(raw: Json, key: str) -> list[Id]:
    return [entry["%"] for entry in raw[key]]


def blocks_of(raw: Json) -> Iterator[Json]:
    return (block for region in raw.get("regions", ()) for block in region["blocks"])


def _operand_ids(ops: Sequence[Json]) -> Iterator[Id]:
    for raw in ops:
        yield from ids_of(raw, "I") if "I" in raw else ()
        for block in blocks_of(raw):
            yield from _operand_ids(block["ops"])


def overstates(declared: Attribute, actual: Attribute) -> bool:
    """Whether the declared type says something that the actual one does not bear out."""
    if declared is actual:
        return False
    given, found = meta_of_type(declared), meta_of_type(actual)
    if given is None or found is None:
        return False
    if not given.admits(found.shape, found.dtype):
        return True
    return any(size == DYNAMIC != stated for stated, size in zip(given.shape, found.shape))


class Scope:
    def __init__(self, file: str, ops: Sequence[Json], read_ops: Callable[["Scope", Sequence[Json]], None]) -> None:
        self.file, self.ops, self.read_ops = file, ops, read_ops
        self.values = Values()
        self.top = self.block = Block()
        self.depth = self.count = self.keys = self.rereads = 0
        self.location = location(file, 0, 0)
        self.variables: dict[str, tuple[Id, SSAValue]] = {}
        self.state: set[str] = set()
        self.stores: dict[str, tuple[SSAValue, bool]] = {}
        self.mesh: Mesh | None = None
        self.views: dict[Grid, View] = {}
        self.warned: set[str] = set()
        self.templates: dict[Hashable, Any] = {}
        self.corrected: set[SSAValue] = set()
        """Values whose type Paddle declares wrongly, and so also the types that it derives from them."""

    def note_corrections(self, values: Sequence[SSAValue], declared: Sequence[Attribute]) -> None:
        self.corrected.update(value for value, type in zip(values, declared) if overstates(type, value.type))

    def checkpoint(self) -> tuple[Values, int]:
        """What `roll_back` needs for a region to be read once more."""
        return self.values.copy(), self.count

    def roll_back(self, checkpoint: tuple[Values, int]) -> None:
        self.values, self.count = checkpoint

    @cached_property
    def _read_ids(self) -> set[Id]:
        return set(_operand_ids(self.ops))

    def is_read(self, id: Id) -> bool:
        return id in self._read_ids

    def warn(self, key: str, message: str) -> None:
        if key not in self.warned:
            self.warned.add(key)
            warnings.warn(f"{self.file}: {message}", PirkitWarning, stacklevel=2)

    def add(self, op: Operation) -> None:
        op.location = self.location
        self.block.add_op(op)

    def extras(self, name: str, attributes: dict[str, Json], known: bool = True) -> dict[str, Attribute]:
        found: dict[str, Attribute] = {}
        for key, attribute in attributes.items():
            if key in ("stop_gradient", "persistable"):
                if any(flags := BOOLS.coerce(read_value(attribute))):
                    found[key] = BOOLS.encode(flags)
                continue
            if TEXT.coerce(key) == "op_dist_attr":
                continue
            if known and key not in _NOTES:
                self.warn(f"{name}.{key}", f"attribute {key} of {name} is unknown; it is kept, but has no effect here")
            found[key] = read_extra(attribute)
        return found

    def define(self, id: Id, entry: SSAValue | list[SSAValue]) -> None:
        if isinstance(entry, list):
            self.values.lists[id] = [(id, i) for i in range(len(entry))]
            self.values.current.update(zip(self.values.lists[id], entry))
        else:
            self.values.current[id] = entry
