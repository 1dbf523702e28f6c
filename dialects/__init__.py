"""The `pd_op` and `dist` dialects, and the means to define more ops."""

from typing import TYPE_CHECKING

from .define.definition import Op, composite, op, pd
from .define.dims import Dim, Dims, Shaped, broadcast, same, same_dims
from .define.kinds import DType, Float, Index, Ints, Like, Mask, Tensor
from .dist import ops as _dist_ops  # noqa: F401
from .dist.placement import Mesh, Placement
from .errors import PirkitError, PirkitWarning, ShapeError
from .exports import on_first_use
from .ir.builder import Builder, Symbol
from .ir.operation import DefinedOp
from .ir.places import describe
from .pd_op.common.families import unary
from .registration import dialect

if TYPE_CHECKING:
    from ..formats.programs import verify

__all__ = [
    "Builder",
    "DType",
    "DefinedOp",
    "Dim",
    "Dims",
    "Float",
    "Index",
    "Ints",
    "Like",
    "Mask",
    "Mesh",
    "Op",
    "PirkitError",
    "PirkitWarning",
    "Placement",
    "ShapeError",
    "Shaped",
    "Symbol",
    "Tensor",
    "broadcast",
    "composite",
    "describe",
    "dialect",
    "op",
    "pd",
    "same",
    "same_dims",
    "unary",
    "verify",
]
__getattr__ = on_first_use(__name__, {"verify": "..formats.programs"})
