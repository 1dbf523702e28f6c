"""The signatures of `pir.ops`. To bring them up to date: python -m pirkit.pir.stubs"""

import inspect
import keyword
import math
from inspect import Parameter
from pathlib import Path
from typing import Any

from ..dialects import kinds
from ..dialects.definition import OPS, Op
from ..dialects.signature import REQUIRED, AttrSpec

_HEADER = """\
# Generated from the ops' definitions by: python -m pirkit.pir.stubs
# ruff: noqa: E501, E741
# fmt: off
from collections.abc import Sequence

from numpy.typing import DTypeLike

from .value import Value

"""
_NAMES = {kinds.BoolKind: "bool", kinds.IntKind: "int", kinds.DTypeKind: "DTypeLike", kinds.TextKind: "str"}


class _Source(str):
    """Text that a signature prints as it is."""

    def __repr__(self) -> str:
        return str(self)


def _annotation(kind: kinds.Kind, is_fed: bool) -> str:
    if not isinstance(kind, kinds.ListKind):
        return next((name for cls, name in _NAMES.items() if isinstance(kind, cls)), "float") + " | Value" * is_fed
    item = _annotation(kind.item, is_fed)
    return f"Sequence[{item}]" if item == "str" else f"Sequence[{item}] | {item}"


def _default(spec: AttrSpec) -> Any:
    if not isinstance(spec.default, float):
        return spec.default
    if not math.isfinite(spec.default):
        return _Source("...")
    return _Source(spec.kind.show(spec.default).removesuffix(" : f64"))


def signature(op: Op) -> inspect.Signature:
    entries: list[tuple[str, str, Any]] = []
    for operand in op.operands:
        annotation = ("Sequence[Value]" if operand.is_list else "Value") + " | None" * operand.optional
        entries.append((operand.name, annotation, None if operand.optional else REQUIRED))
    entries += [(spec.name, _annotation(spec.kind, spec.fed), _default(spec)) for spec in op.attributes]
    # Python has no positional parameter without a default after one with a default.
    last_required = max((i for i, entry in enumerate(entries[: len(op.operands)]) if entry[2] is REQUIRED), default=0)
    parameters: list[Parameter] = []
    kind, has_default = Parameter.POSITIONAL_OR_KEYWORD, False
    for index, (name, annotation, default) in enumerate(entries):
        default = REQUIRED if index < last_required else default
        if has_default and default is REQUIRED:
            kind = Parameter.KEYWORD_ONLY
        has_default |= default is not REQUIRED
        name += "_" * keyword.iskeyword(name)
        parameters.append(Parameter(name, kind, default=default, annotation=_Source(annotation)))
    results = ["list[Value]" if result.is_list else "Value" for result in op.results]
    returned = f"tuple[{', '.join(results)}]" if len(results) > 1 else results[0] if results else "None"
    return inspect.Signature(parameters, return_annotation=_Source(returned))


def stub() -> str:
    ops = (op for name, op in sorted(OPS.items()) if name.startswith("pd_op."))
    ours = [op for op in ops if op.kernel.__module__.startswith("pirkit.")]
    functions = "".join(f"def {op.short_name}{signature(op)}: ...\n" for op in ours)
    aliases = "".join(f"{op.short_name}_ = {op.short_name}\n" for op in ours if op.in_place)
    return f"{_HEADER}{functions}\n{aliases}"


if __name__ == "__main__":
    Path(__file__).with_name("ops.pyi").write_text(stub())
