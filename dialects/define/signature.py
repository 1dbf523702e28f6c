"""Read an op's operands and attributes from a function's annotations."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Union, get_args, get_origin

from ..caching import CACHE_SIZE
from ..errors import PirkitError
from .kinds import PLAIN_KINDS, Kind, OperandKind, Tensor, checked

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class OperandSpec:
    name: str
    kind: OperandKind
    optional: bool = False
    is_list: bool = False


@dataclass(frozen=True)
class AttrSpec:
    name: str
    kind: Kind
    default: Any = REQUIRED
    fed: bool = False
    own: bool = False

    @property
    def is_random_key(self) -> bool:
        """Whether it only names a stream of random numbers, so that Paddle's op loses nothing without it."""
        return self.own and self.name.endswith("key")


@dataclass(frozen=True)
class ResultSpec:
    name: str
    is_list: bool = False


def result_specs(names: str) -> tuple[ResultSpec, ...]:
    """`"out rest[]"` is a tensor and a list of tensors."""
    return tuple(ResultSpec(name.removesuffix("[]"), name.endswith("[]")) for name in names.split())


def _operand(name: str, annotation: Any) -> OperandSpec | None:
    optional = get_origin(annotation) in (Union, types.UnionType)
    if optional:
        annotation = get_args(annotation)[0]
    is_list = get_origin(annotation) is list
    if is_list:
        annotation = get_args(annotation)[0]
    if annotation is REQUIRED:
        annotation = Tensor
    kind = getattr(annotation, "__metadata__", [None])[0]
    if not isinstance(kind, OperandKind):
        return None
    return OperandSpec(name, kind, optional, is_list)


def _attribute(name: str, annotation: Any, default: Any) -> AttrSpec | None:
    if annotation is REQUIRED:
        annotation = type(default)
    notes: list[Any] = []
    if get_origin(annotation) is Annotated:
        annotation, *notes = get_args(annotation)
    declared = [note for note in notes if isinstance(note, Kind)]
    kind = declared[0] if declared else PLAIN_KINDS.get(annotation)
    if kind is None:
        return None
    if default is not REQUIRED:
        default = checked(kind, name, default)
    return AttrSpec(name, kind, default, fed="fed" in notes, own="own" in notes)


def read_signature(function: Callable[..., Any]) -> tuple[tuple[OperandSpec, ...], tuple[AttrSpec, ...]]:
    """Positional parameters are operands, and keyword-only ones are attributes."""
    operands: list[OperandSpec] = []
    attributes: list[AttrSpec] = []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            if attribute := _attribute(name, parameter.annotation, parameter.default):
                attributes.append(attribute)
                continue
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (operand := _operand(name, parameter.annotation)):
            operands.append(operand)
            continue
        code = function.__code__
        raise PirkitError(
            f"{code.co_filename}:{code.co_firstlineno}: parameter {name} is neither an operand (positional: "
            "Tensor, Float, Index, Mask, Like) nor an attribute (after `*`: bool, int, float, str, Ints, ...)"
        )
    return tuple(operands), tuple(attributes)


def call_by_name(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Pass a function the values that its parameters name."""
    return function(**{name: values[name] for name in parameter_names(function)})


@lru_cache(maxsize=CACHE_SIZE)
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
