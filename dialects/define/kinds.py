"""What an op's signature can say: the kinds of operands and attributes, as annotations.

A kind of attribute knows its Python value, its xDSL attribute, its text and its tag in Paddle's files.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute
from xdsl.parser import AttrParser

from ..caching import CACHE_SIZE, ByText, by_text
from ..errors import ShapeError
from ..literals import parse_literal, quote, show_float, text_of
from ..types import dtype_name, is_float
from ..unchecked import integer_array, unchecked

_SEQUENCES = (tuple, list, Sequence, np.ndarray)


@dataclass(frozen=True)
class OperandKind:
    accepts: Callable[[np.dtype], bool] = lambda dtype: True
    description: str = "a tensor"
    shape_only: bool = False


Tensor = Annotated[Any, OperandKind()]
"""An operand: an array in a kernel, and an array or a `Symbol` in a body."""
Float = Annotated[Any, OperandKind(is_float, "a floating-point tensor")]
"""An operand of a floating-point dtype."""
Index = Annotated[Any, OperandKind(lambda dtype: dtype.kind in "iu", "an integer tensor")]
"""An operand of an integer dtype."""
Mask = Annotated[Any, OperandKind(lambda dtype: dtype.kind == "b", "a boolean tensor")]
"""A boolean operand."""
Like = Annotated[Any, OperandKind(shape_only=True)]
"""An operand of which only the shape and dtype are read. It is never sent, and its data may be freed.

Zeros may stand in for it, so Paddle's kernel must not read it either.
"""


def to_float32(value: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def fits_float32(value: float) -> bool:
    return math.isnan(value) or to_float32(value) == value


class Kind:
    """A kind of attribute. `tag` names it in Paddle's JSON."""

    tag = ""

    def coerce(self, value: Any) -> Any:
        """The canonical, hashable form of a value. Raises TypeError or ValueError if it has none."""
        raise NotImplementedError

    def make(self, value: Any) -> Attribute:
        raise NotImplementedError

    def show(self, value: Any) -> str:
        return str(value)

    def parse(self, parser: AttrParser) -> Any:
        return parse_literal(parser)

    def encode(self, value: Any) -> Attribute:
        """As `make`, but equal values share an attribute: xDSL's constructors are slow."""
        return _encode(self, by_text(value, repr(value)))

    def decode(self, attribute: Attribute) -> Any:
        return self.coerce(python_value(attribute))


@lru_cache(maxsize=CACHE_SIZE)
def _encode(kind: Kind, key: ByText) -> Attribute:
    return kind.make(key.value)


def _integer_value(attribute: builtin.IntegerAttr) -> int:
    return bool(attribute.value.data) if attribute.type == builtin.i1 else attribute.value.data


def _array_values(attribute: Any) -> tuple[Any, ...]:
    """They are kept on the attribute, which is immutable and often shared."""
    fields = vars(attribute)
    if "unpacked" not in fields:
        fields["unpacked"] = tuple(attribute.get_values())
    return fields["unpacked"]


_PYTHON_VALUES: dict[type, Callable[[Any], Any]] = {
    builtin.IntegerAttr: _integer_value,
    builtin.FloatAttr: operator.attrgetter("value.data"),
    builtin.StringAttr: operator.attrgetter("data"),
    builtin.BytesAttr: text_of,
    builtin.ArrayAttr: lambda attribute: tuple(map(python_value, attribute.data)),
    builtin.DenseArrayBase: _array_values,
}


def python_value(attribute: Any) -> Any:
    read = _PYTHON_VALUES.get(type(attribute))
    return read(attribute) if read else getattr(attribute, "data", attribute)


class _ExactKind(Kind):
    """Its values are the same if they are equal, as floats are not."""

    def encode(self, value: Any) -> Attribute:
        return _encode_exact(self, value)


@lru_cache(maxsize=CACHE_SIZE, typed=True)
def _encode_exact(kind: Kind, value: Any) -> Attribute:
    return kind.make(value)


class BoolKind(_ExactKind):
    tag = "0.a_bool"

    def coerce(self, value: Any) -> bool:
        if isinstance(value, str) or value not in (0, 1):
            raise TypeError("expected true or false")
        return bool(value)

    def make(self, value: bool) -> Attribute:
        return builtin.IntegerAttr.from_bool(value)

    def show(self, value: bool) -> str:
        return "true" if value else "false"


class IntKind(_ExactKind):
    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.tag = f"0.a_i{bits}"
        self._limit = 1 << (bits - 1)

    def coerce(self, value: Any) -> int:
        if type(value) is not int:
            is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
            value = int(value) if is_whole else operator.index(cast(Any, value))
        if not -self._limit <= value < self._limit:
            raise ValueError(f"expected a {self.bits}-bit integer")
        return value

    def make(self, value: int) -> Attribute:
        return builtin.IntegerAttr(value, self.bits)


class FloatKind(Kind):
    """Text without `: f64` means the nearest float32, so that 0.1 prints as 0.1."""

    def __init__(self, bits: int, tag: str = "") -> None:
        self.bits = bits
        self.tag = tag or f"0.a_f{bits}"

    def coerce(self, value: Any) -> float:
        if isinstance(value, str):
            raise TypeError("expected a number")
        return to_float32(float(value)) if self.bits == 32 else float(value)

    def make(self, value: float) -> Attribute:
        return builtin.FloatAttr(value, self.bits)

    def show(self, value: float) -> str:
        return show_float(np.float32(value)) if fits_float32(value) else f"{show_float(value)} : f64"

    def parse(self, parser: AttrParser) -> Any:
        value = parse_literal(parser)
        if parser.parse_optional_punctuation(":"):
            parser.parse_keyword("f64")
            return value
        return to_float32(value) if isinstance(value, float) else value


class TextKind(_ExactKind):
    tag = "0.a_str"

    def coerce(self, value: Any) -> str:
        if not isinstance(value, str):
            raise TypeError("expected a string")
        value.encode()
        return value

    def make(self, value: str) -> Attribute:
        return unchecked(builtin.StringAttr, data=value)

    def show(self, value: str) -> str:
        return quote(value)


class DTypeKind(TextKind):
    """A dtype's name; the empty name leaves the choice to the op."""

    tag = "1.a_dtype"

    def coerce(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, str) and (not value or value.lower().startswith("undefined")):
            return ""
        return dtype_name(value)

    def show(self, value: str) -> str:
        return value or "undefined"


class PlaceKind(TextKind):
    """A device, as `cpu` or `gpu:0`. It is kept for Paddle and changes no result."""

    tag = "1.a_place"


class ListKind(Kind):
    def __init__(self, item: Kind, tag: str = "0.a_array") -> None:
        self.item = item
        self.tag = tag

    def coerce(self, value: Any) -> tuple[Any, ...]:
        return tuple(map(self.item.coerce, value if isinstance(value, _SEQUENCES) else [value]))

    def make(self, value: tuple[Any, ...]) -> Attribute:
        if isinstance(self.item, IntKind):
            return integer_array(self.item.bits, value)
        return builtin.ArrayAttr(map(self.item.encode, value))

    def show(self, value: tuple[Any, ...]) -> str:
        return f"[{', '.join(map(self.item.show, value))}]"

    def parse(self, parser: AttrParser) -> Any:
        return parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: self.item.parse(parser))


BOOL = BoolKind()
INT32 = IntKind(32)
INT64 = IntKind(64)
FLOAT32 = FloatKind(32)
FLOAT64 = FloatKind(64)
TEXT = TextKind()
DTYPE = DTypeKind()
PLACE = PlaceKind()
INTS = ListKind(INT32)
LONGS = ListKind(INT64)
BOOLS = ListKind(BOOL)
PLAIN_KINDS: dict[Any, Kind] = {bool: BOOL, int: INT32, float: FLOAT32, str: TEXT}

Long = Annotated[int, INT64]
Double = Annotated[float, FLOAT64]
STRICT_FLOAT64 = FloatKind(64)
StrictDouble = Annotated[float, STRICT_FLOAT64]
"""A `Fed` number whose operand Paddle takes only as float64."""
SCALAR = FloatKind(64)
Scalar = Annotated[float, SCALAR]
"""A number that Paddle's op takes in any type. Its oneDNN passes crash on any but float32."""
Precise = Annotated[float, FloatKind(64, "0.a_f32")]
"""A float32 in Paddle's files, but exact here, so that a float64 model keeps its results."""
DType = Annotated[str, DTYPE]
"""An attribute that names a dtype."""
Place = Annotated[str, PLACE]
Ints = Annotated[Sequence[int], INTS]
"""An attribute that is a list of 32-bit integers."""
Longs = Annotated[Sequence[int], LONGS]
IntArray = Annotated[Sequence[int], ListKind(INT64, "1.a_intarray")]
Floats = Annotated[Sequence[float], ListKind(FLOAT32)]
Doubles = Annotated[Sequence[float], ListKind(FLOAT64)]
Texts = Annotated[Sequence[str], ListKind(TEXT)]

_T = TypeVar("_T")
Fed = Annotated[_T, "fed"]
"""An attribute that Paddle stores as an operand. It stays one only if it is computed at run time."""
Own = Annotated[_T, "own"]
"""An attribute that Paddle's op does not have."""


def checked(kind: Kind, name: str, value: Any) -> Any:
    try:
        return kind.coerce(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise ShapeError(f"attribute {name} cannot be {value!r:.80}: {error}") from None
