"""The attributes of the `dist` dialect, and their text."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..define.dims import REDUCTIONS
from ..define.kinds import Kind
from ..errors import ShapeError
from ..literals import parse_name
from .placement import Axes, Mesh, OpPlacement, Placement, Sharded


def _parse_mesh(parser: AttrParser) -> Mesh:
    def axis() -> tuple[str, int]:
        name = parse_name(parser)
        parser.parse_punctuation("=")
        return name, parser.parse_integer(allow_boolean=False)

    start = parser.pos
    axes = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, axis)
    if len(dict(axes)) != len(axes):
        parser.raise_error("a mesh names an axis twice", start)
    try:
        return Mesh.of(dict(axes))
    except ShapeError as error:
        parser.raise_error(str(error), start)


def _parse_placement(parser: AttrParser) -> Placement:
    def entry() -> Axes:
        names = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, lambda: parse_name(parser))
        return tuple(name for name in ([parse_name(parser)] if names is None else names) if name != "_")

    dims = tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, entry))
    partial: list[tuple[str, str]] = []
    while kind := parser.parse_optional_keyword_in(REDUCTIONS):
        with parser.in_parens():
            partial.append((parse_name(parser), kind))
    return Placement(dims, tuple(sorted(partial)))


def _parse_op_placement(parser: AttrParser) -> OpPlacement:
    def side() -> tuple[Placement | None, ...]:
        def item() -> Placement | None:
            return None if parser.parse_optional_keyword("none") else _parse_placement(parser)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.PAREN, item))

    operands = side()
    parser.parse_punctuation("->")
    return OpPlacement(operands, side())


def _parse_sharded(parser: AttrParser) -> Sharded:
    shape = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
    parser.parse_punctuation(",")
    return Sharded(tuple(shape), _parse_placement(parser))


@irdl_attr_definition
class MeshAttr(Data[Mesh]):
    """`#dist.mesh<dp = 2, mp = 4>`"""

    name = "dist.mesh"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Mesh:
        return _parse_mesh(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(str(self.data))


class _Bracketed(Data[Any]):
    PARSE: ClassVar[Callable[[AttrParser], Any]]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        with parser.in_angle_brackets():
            return cls.PARSE(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class PlacementAttr(_Bracketed):
    """`#dist.placement<[dp, _] sum(mp)>`: rows split over dp, and a partial sum over mp."""

    name = "dist.placement"
    PARSE = staticmethod(_parse_placement)


@irdl_attr_definition
class OpPlacementAttr(_Bracketed):
    """`#dist.op<([_, mp], [mp, _]) -> ([_, _] sum(mp))>`: an op's `dist_attr`."""

    name = "dist.op"
    PARSE = staticmethod(_parse_op_placement)


@irdl_attr_definition
class ShardedAttr(_Bracketed):
    """`#dist.sharded<[8, 16], [dp, _]>`: the whole shape and placement of a lowered input, state or fetch."""

    name = "dist.sharded"
    PARSE = staticmethod(_parse_sharded)


class _ValueKind(Kind):
    def __init__(self, type: type, attribute: type[Data[Any]], parse: Callable[[AttrParser], Any]) -> None:
        self._type = type
        self._attribute = attribute
        self._parse = parse

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, self._type):
            raise TypeError(f"expected a {self._type.__name__}")
        return value

    def make(self, value: Any) -> Attribute:
        return self._attribute(value)

    def parse(self, parser: AttrParser) -> Any:
        return self._parse(parser)


Group = Annotated[Mesh, _ValueKind(Mesh, MeshAttr, _parse_mesh)]
Placed = Annotated[Placement, _ValueKind(Placement, PlacementAttr, _parse_placement)]
ATTRIBUTES: list[type[Attribute]] = [MeshAttr, PlacementAttr, OpPlacementAttr, ShardedAttr]
