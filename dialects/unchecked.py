"""xDSL's attributes, made without its constructors, whose checks take ten times as long. A test holds each to them.

The callers have checked the values.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from xdsl.dialects.builtin import ArrayAttr, BytesAttr, DenseArrayBase, IntAttr, NoneAttr, TensorType, i32, i64
from xdsl.ir import Attribute

_AttributeT = TypeVar("_AttributeT", bound=Attribute)
_NO_ENCODING = NoneAttr()
_INTEGERS = {32: (i32, "i"), 64: (i64, "q")}


def unchecked(cls: type[_AttributeT], **fields: Any) -> _AttributeT:
    attribute = object.__new__(cls)
    vars(attribute).update(fields)
    return attribute


@lru_cache(maxsize=1 << 14)
def number(value: int) -> IntAttr:
    return unchecked(IntAttr, data=value)


def tensor_type(element: Attribute, shape: Iterable[int]) -> Attribute:
    sizes = unchecked(ArrayAttr, data=tuple(map(number, shape)))
    return unchecked(TensorType, shape=sizes, element_type=element, encoding=_NO_ENCODING)


def integer_array(bits: int, values: Sequence[int]) -> Attribute:
    element, code = _INTEGERS[bits]
    packed = unchecked(BytesAttr, data=struct.pack(f"<{len(values)}{code}", *values))
    return unchecked(DenseArrayBase, elt_type=element, data=packed)
