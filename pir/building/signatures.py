"""The signatures of the functions in `pir.ops`."""

import inspect
import keyword
import math
from inspect import Parameter
from typing import Any

from ...dialects.define import kinds
from ...dialects.define.definition import Op
from ...dialects.define.signature import REQUIRED, AttrSpec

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
