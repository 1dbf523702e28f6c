"""A tensor and its placement in Paddle's terms: mesh axes are numbers, and -1 is not split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dialects.define.dims import REDUCTIONS
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.errors import ShapeError, require
from ...dialects.types import meta


@dataclass(frozen=True)
class TensorSpec:
    """`dims_mapping` has a mesh axis for each dimension: -1 for none, or a tuple of several, major first.

    The value is still to be combined by `reduction` over the axes in `partial`. Without a `dtype`, it has one that
    the op takes.
    """

    shape: Sequence[int]
    mesh_shape: Sequence[int]
    dims_mapping: Sequence[int | Sequence[int]]
    partial: Sequence[int] = ()
    reduction: str = "sum"
    dtype: str = ""

    def __post_init__(self) -> None:
        try:
            tidy = {
                "dims_mapping": tuple(_entry(_axes(entry)) for entry in self.dims_mapping),
                "shape": meta(self.shape, self.dtype or "bool").shape,
                "mesh_shape": tuple(self.mesh_shape),
                "partial": tuple(sorted(self.partial)),
            }
            for name, value in tidy.items():
                object.__setattr__(self, name, value)
            require(self.reduction in REDUCTIONS, f"the reduction is not one of {', '.join(REDUCTIONS)}")
            placement_of(self).check(mesh_of_spec(self), len(self.shape))
        except (ShapeError, TypeError, ValueError) as error:
            raise ShapeError(f"{self}: {error}") from None


def _axes(entry: Any) -> tuple[int, ...]:
    axes = entry if isinstance(entry, Sequence) else [entry]
    return tuple(axis for axis in axes if axis != -1)


def _entry(axes: Sequence[Any]) -> int | tuple[int, ...]:
    if len(axes) > 1:
        return tuple(map(int, axes))
    return int(axes[0]) if axes else -1


def mesh_of_spec(spec: TensorSpec) -> Mesh:
    return Mesh.of({str(axis): size for axis, size in enumerate(spec.mesh_shape)})


def placement_of(spec: TensorSpec) -> Placement:
    dims = tuple(tuple(map(str, _axes(entry))) for entry in spec.dims_mapping)
    return Placement(dims, tuple(sorted((str(axis), spec.reduction) for axis in spec.partial)))


def placed(spec: TensorSpec, placement: Placement) -> TensorSpec:
    return replace(
        spec,
        dims_mapping=tuple(map(_entry, placement.dims)),
        partial=tuple(int(axis) for axis, _ in placement.partial),
        reduction=placement.partial[0][1] if placement.partial else "sum",
    )
