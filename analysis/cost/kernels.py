"""What an op asks of a device, and how long that takes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ...dialects.define.call import Call
from ...dialects.errors import ShapeError
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import Meta, meta_of_type
from .aliases import aliases_on_device
from .cluster import Cluster
from .flops import flops_of_call, used_results
from .sizes import bytes_of

_NO_KERNEL = frozenset({"data", "parameter", "shape", "shape64", "axis_index", "span"})
_LOOKUPS = frozenset({"embedding", "c_embedding", "gather", "gather_nd", "index_select", "slice", "strided_slice"})
"""They read no more of an operand than they give."""
_SLOWDOWN = {"float32": 2, "float64": 16, "complex64": 8, "complex128": 64}
"""Of products, against 16 bits. Those of float32 run as TF32."""


class Kernel(NamedTuple):
    flops: float = 0
    """In 16 bits, or as many as would take the same time."""
    bytes: float = 0
    """Read from memory and written to it."""
    launches: int = 1


NO_KERNEL = Kernel(launches=0)


def kernel_seconds(kernel: Kernel, cluster: Cluster) -> float:
    """A roofline with a round corner: few kernels hide all their loads behind arithmetic."""
    constants = cluster.constants
    arithmetic = kernel.flops / (cluster.tflops * 1e12 * constants.products)
    memory = kernel.bytes / (cluster.memory_gbytes_per_s * 1e9 * constants.memory)
    return (arithmetic + memory + kernel.launches * constants.kernel_seconds) * cluster.time_scale


def op_seconds(op: DefinedOp, cluster: Cluster) -> float:
    """Of an op that sends nothing, from its declared types."""
    results = tuple([meta_of_type(result.type) for result in op.results])
    return kernel_seconds(kernel_of_call(op.call, results, used_results(op)), cluster)


def accumulation_kernel(size: float, term_size: float | None = None) -> Kernel:
    """Adding a micro-batch's result to a sum of `size` bytes. A narrower term is widened on the way."""
    return Kernel(bytes=2 * size + (size if term_size is None else term_size))


@lru_cache(maxsize=1 << 12)
def kernel_of_call(call: Call, results: tuple[Meta | None, ...], used: tuple[bool, ...]) -> Kernel:
    """One kernel, which reads each operand once and writes each result that is used. So fusing ops saves time."""
    if call.op.effect or call.op.short_name in _NO_KERNEL:
        return NO_KERNEL
    try:
        flops = flops_of_call(call, results, used)
        aliases = aliases_on_device(call, results)
    except ShapeError:
        return NO_KERNEL  # it needs sizes that are not known, or is in a branch that these sizes cannot reach
    made = [tensor for index, tensor in enumerate(results) if used[index] and index not in aliases]
    if not made:
        return NO_KERNEL
    written = sum(map(bytes_of, made))
    reads = [bytes_of(tensor) for index, tensor in enumerate(call.metas) if index not in call.shape_only]
    if call.op.short_name in _LOOKUPS:
        reads = [min(size, written) for size in reads]
    return Kernel(flops * _share_computed(call) * _slowdown(call.metas), sum(reads) + written)


def _share_computed(call: Call) -> float:
    """A fused attention skips the scores that a causal mask hides."""
    return 0.5 if call.attributes.get("causal") or call.attributes.get("is_causal_masking") else 1


def _slowdown(operands: Sequence[Meta]) -> float:
    return _SLOWDOWN.get(operands[0].dtype.name, 1) if operands else 1
