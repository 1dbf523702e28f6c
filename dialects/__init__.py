"""The `pd_op` and `dist` dialects, and the means to define more ops."""

from .builder import Builder, Symbol
from .definition import Op, composite, op, pd
from .dims import Dim, Dims, Shaped, broadcast, same, same_dims
from .dist import ops as _dist_ops  # noqa: F401
from .dist.placement import Mesh, Placement
from .errors import PirkitError, PirkitWarning, ShapeError
from .kinds import DType, Float, Index, Ints, Like, Mask, Tensor
from .operation import DefinedOp
from .pd_op._families import unary
from .program import verify
from .registration import dialect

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
    "dialect",
    "op",
    "pd",
    "same",
    "same_dims",
    "unary",
    "verify",
]
