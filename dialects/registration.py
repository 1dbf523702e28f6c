"""Tie definitions to the IR, and present both as the dialects that xDSL loads."""

from collections.abc import Callable, Sequence

from xdsl.context import Context
from xdsl.ir import Attribute, Dialect, Operation

from .define.call import infer_results
from .define.definition import OPS, IrServices, connect
from .dist.attributes import ATTRIBUTES
from .dist.jobs import JobOp
from .dist.submeshes import SubMeshAttr
from .ir.bodies import trace_body
from .ir.classes import make_class
from .ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from .ir.opaque import OpaqueAttr, OpaqueOp, OpaqueType

connect(IrServices(make_class, trace_body, infer_results))

PLAIN_OPS: dict[str, type[Operation]] = {cls.name: cls for cls in (GroupOp, IfOp, JobOp, WhileOp, YieldOp, OpaqueOp)}
DIALECT_ATTRIBUTES: dict[str, list[type[Attribute]]] = {
    "pd_op": [OpaqueType, OpaqueAttr],
    "dist": [*ATTRIBUTES, SubMeshAttr],
    "cinn_op": [],
    "ps": [],
}


def _load_ps() -> None:
    """Few programs are jobs, so the others do not wait for these ops."""
    from .ps import ops, stage  # noqa: F401

    PLAIN_OPS[stage.HeterStageOp.name] = stage.HeterStageOp


def op_names() -> list[str]:
    _load_ps()
    return sorted([*OPS, *PLAIN_OPS])


def op_class(name: str) -> type[Operation] | None:
    if name.startswith("ps."):
        _load_ps()
    if name in PLAIN_OPS:
        return PLAIN_OPS[name]
    definition = OPS.get(name)
    return None if definition is None else definition.cls


class LazyContext(Context):
    """Makes an op's class when the op is first seen, so that ops defined at any time are found."""

    def get_optional_op(self, name: str, *, dialect_stack: Sequence[str] = ()) -> type[Operation] | None:
        return op_class(name) or super().get_optional_op(name, dialect_stack=dialect_stack)


def dialect(name: str) -> Dialect:
    """One of pirkit's dialects, with every op defined so far, for `Context.load_dialect`."""
    classes = [op_class(op) for op in op_names() if op.startswith(f"{name}.")]
    return Dialect(name, [cls for cls in classes if cls], DIALECT_ATTRIBUTES.get(name, []))


def dialect_factories() -> dict[str, Callable[[], Dialect]]:
    return {name: lambda name=name: dialect(name) for name in DIALECT_ATTRIBUTES}
