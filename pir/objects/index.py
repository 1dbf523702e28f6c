"""What building must know of a whole program, kept so that adding an op takes constant time."""

from xdsl import ir
from xdsl.dialects.builtin import ModuleOp

from ...dialects.define.definition import Op, pd
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import main_function, ops_in

READ, FETCH, WRITE = "an input or state", "a fetch", "a write-back"
ROLES = {pd.data: READ, pd.parameter: READ, pd.fetch: FETCH, pd.write_back: WRITE}
"""The ops that have names. A name is unique within its role."""


def key_names(op: Op) -> tuple[str, ...]:
    """The attributes that choose a random op's stream. A grad op takes those of its forward op."""
    return () if op.forward else op.random_keys


class Index:
    """The names and random keys that a global block uses. `verify` finds a clash with what xDSL added since."""

    def __init__(self, block: ir.Block) -> None:
        self.block = block
        self.last_key = self.next_column = 0
        self.last_read: ir.Operation | None = None
        """The inputs and state that were built end here, at the start of the block."""
        self._named: dict[tuple[str, str], DefinedOp] = {}
        self._counts: dict[str, int] = {}
        for op in ops_in(block):
            self.add(op)

    def add(self, op: ir.Operation) -> None:
        if isinstance(op, DefinedOp):
            if role := ROLES.get(op.DEFINITION):
                self._named[role, op["name"]] = op
            if role is FETCH:
                self.next_column = max(self.next_column, op["col"] + 1)
            for name in key_names(op.DEFINITION):
                self.last_key = max(self.last_key, op[name])

    def find(self, role: str, name: str) -> DefinedOp | None:
        op = self._named.get((role, name))
        return op if op is not None and op.parent is self.block else None

    def new_name(self, role: str, stem: str) -> str:
        while self.find(role, name := f"{stem}{self._counts.get(stem, 0)}"):
            self._counts[stem] = self._counts.get(stem, 0) + 1
        return name

    def new_key(self) -> int:
        self.last_key += 1
        return self.last_key


class Lookups:
    """The searches of one module that are worth keeping. It lives on the module, as the objects do on their nodes."""

    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._function: ir.Operation | None = None
        self._index: Index | None = None

    @staticmethod
    def of(module: ModuleOp) -> "Lookups":
        if "_pir_lookups" not in vars(module):
            vars(module)["_pir_lookups"] = Lookups(module)
        return vars(module)["_pir_lookups"]

    def body(self) -> ir.Block:
        """The function's block as it is now. Only the search for the function is saved, while it stays in place."""
        if self._function is None or self._function.parent is not self._module.regions[0].first_block:
            self._function = main_function(self._module)
        return self._function.regions[0].block

    def index(self) -> Index:
        body = self.body()
        if self._index is None or self._index.block is not body:
            self._index = Index(body)
        return self._index

    def forget_index(self) -> None:
        self._index = None
