"""The names and options of passes, as a pipeline, a plan or a caller spells them."""

import dataclasses
import types
from collections.abc import Mapping, Set
from typing import Any, Union, get_args, get_origin, get_type_hints

from xdsl.passes import ModulePass

from ..dialects.errors import PirkitError, suggest


def canonical(name: str) -> str:
    return name.replace("_", "-")


def _coerced(value: Any, wanted: Any) -> Any:
    """A value as a pipeline or a plan gives it, in the type of an option. Raises ValueError if it has none."""
    origin, arguments = get_origin(wanted) or wanted, get_args(wanted)
    if origin in (Union, types.UnionType):
        if types.NoneType in arguments and value in (None, ()):
            return None
        for option in arguments:
            try:
                return _coerced(value, option)
            except ValueError:
                continue
        raise ValueError
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else sorted(value) if isinstance(value, Set) else [value]
        return origin(_coerced(item, arguments[0]) if arguments else item for item in items)
    if isinstance(value, tuple) and len(value) < 2:
        value = value[0] if value else wanted is bool or None
    if wanted is float and isinstance(value, int | str) and not isinstance(value, bool):
        return float(value)
    if wanted is int and isinstance(value, float | str) and float(value).is_integer():
        return int(float(value))
    if isinstance(origin, type) and (not isinstance(value, origin) or isinstance(value, bool) and origin is int):
        raise ValueError
    return value


def configured(cls: type[ModulePass], name: str, pass_attrs: Mapping[str, Any]) -> ModulePass:
    """A pass of the class, with options that have been checked. `name` is for errors."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init and field.name != "name"}
    hints = get_type_hints(cls) if fields else {}
    options = {}
    for key, value in pass_attrs.items():
        option = key.replace("-", "_")
        if option not in fields:
            known = suggest(option, fields) or f"; it has {', '.join(fields) or 'none'}"
            raise PirkitError(f"pass {name} has no option {key!r}{known}")
        try:
            options[option] = _coerced(value, hints[option])
        except (ValueError, OverflowError):
            shown = value[0] if isinstance(value, tuple) and len(value) == 1 else value
            wanted = hints[option].__name__ if isinstance(hints[option], type) else hints[option]
            raise PirkitError(f"option {key} of pass {name} must be {wanted}, not {shown!r}") from None
    if missing := sorted(cls.required_fields() - set(options)):
        raise PirkitError(f"pass {name} needs option {missing[0]}")
    return cls(**options)
