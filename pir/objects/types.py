"""The types of values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Attribute

from ...dialects.define.kinds import LONGS, checked
from ...dialects.errors import ShapeError
from ...dialects.types import ABSENT, Meta, meta, meta_of_type


@dataclass(frozen=True, repr=False)
class Type:
    """A value's type. A size of -1 is known only when the program runs."""

    attribute: Attribute
    """The xDSL type."""

    def _tensor(self) -> Meta:
        if (found := meta_of_type(self.attribute)) is None:
            raise ShapeError(f"the type {self} has no shape or dtype")
        return found

    @property
    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    @property
    def dtype(self) -> np.dtype:
        return self._tensor().dtype

    def __repr__(self) -> str:
        return "<<NULL TYPE>>" if self.attribute == ABSENT else str(self.attribute)


def create_shaped_type(type: Type, shape: Sequence[int]) -> Type:
    """The type of the same dtype with another shape."""
    return Type(meta(checked(LONGS, "shape", shape), type.dtype).type)
