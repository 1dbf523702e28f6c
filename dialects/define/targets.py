"""Where Paddle can run a fused op: the devices and dtypes that have its kernel, and what that kernel demands.

The conditions for GPUs were read from Paddle's source. The tests put them to Paddle's executor, but not to a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

from ..errors import PirkitError, ShapeError, require, suggest
from ..types import Meta, is_float, wide
from .call import Call
from .definition import Op
from .dims import flatten
from .signature import call_by_name

_F = TypeVar("_F", bound=Callable[..., Any])

CPU, GPU, GPU_CUDNN = TARGETS = ("cpu", "gpu", "gpu-cudnn")
"""The last is a GPU build with cuDNN's frontend, which a released wheel may lack."""
HALVES = "float16 bfloat16"
SINGLE_AND_DOUBLE = "float32 float64"
ALL_FLOATS = f"{HALVES} {SINGLE_AND_DOUBLE}"
NO_BFLOAT16 = f"float16 {SINGLE_AND_DOUBLE}"


@dataclass
class PaddleKernel:
    """What Paddle has for one op. Its functions name the operands and attributes that they read.

    They may also name `given`, which has all of those, and `op`; a condition may name `read_results`.

    cpu, gpu        the dtypes that have a kernel
    cudnn_frontend  the GPU kernel needs cuDNN's frontend
    wide            float operands that are float32 when the others have 16 bits; all others share one dtype
    private         results in the kernel's own layout, which only Paddle's grad kernel can read
    optional        results that the kernel must not be given unless something reads them
    narrow          results that the kernel writes in its own dtype, where the op's are float32
    """

    op: Op
    cpu: str = ""
    gpu: str = ""
    cudnn_frontend: bool = False
    wide: str = ""
    private: str = ""
    optional: str = ""
    narrow: str = ""
    condition_functions: list[Callable[..., None]] = field(default_factory=list)
    needs_function: Callable[..., str] | None = None
    respell_function: Callable[..., Any] | None = None
    parts_function: Callable[..., Any] | None = None

    def condition(self, function: _F) -> _F:
        """Declare a function of the operands' types that `require`s what the kernel does."""
        self.condition_functions.append(function)
        return function

    def needs(self, function: _F) -> _F:
        """Declare the results that the kernel writes though nothing reads them, and the saved ones that it reads."""
        self.needs_function = function
        return function

    def reads(self, function: _F) -> _F:
        """Declare the operands that the kernel reads though the op's body may not, so that every pass keeps them.

        They are those that the function names. It says which of their dimensions are the same; the others stay whole.
        """
        self.op.kernel_reads = function
        return function

    def respell(self, function: _F) -> _F:
        """Declare, in ops, a form of a refused op that the kernel may take; the function returns None if it has none.

        It gives all the results.
        """
        self.respell_function = function
        return function

    def parts(self, function: _F) -> _F:
        """Declare the result `out` in smaller fused ops, or None. Their gradient takes the place of the grad op."""
        self.parts_function = function
        return function

    def of_grad(self) -> PaddleKernel:
        """Declare that the grad op has kernels wherever this op has."""
        backward = self.op.backward
        assert backward is not None
        return runs_on(backward, cpu=self.cpu, gpu=self.gpu, cudnn_frontend=self.cudnn_frontend, wide=self.wide)


KERNELS: dict[Op, PaddleKernel] = {}


def runs_on(op: Op, **where: Any) -> PaddleKernel:
    """Declare Paddle's kernels for a fused op. `PaddleKernel` lists the options."""
    KERNELS[op] = PaddleKernel(op, **where)
    return KERNELS[op]


def expect_target(target: str) -> None:
    if target not in TARGETS:
        raise PirkitError(f"there is no target {target!r}{suggest(target, TARGETS)}")


def private_results(op: Op | None) -> list[str]:
    return KERNELS[op].private.split() if op in KERNELS else []


def ask(function: Callable[..., Any], op: Op, arguments: Mapping[str, Any], **more: Any) -> Any:
    """Call one of a kernel's functions with what it names."""
    return call_by_name(function, {**arguments, "given": SimpleNamespace(**arguments), "op": op, **more})


def described(call: Call) -> dict[str, Any]:
    """The attributes, and the operands' types, by name."""
    return {**call.attributes, **call.named(call.metas)}


def float_operands(call: Call) -> list[tuple[str, Meta]]:
    """Those of a grad op that are in its forward kernel's own layout are left out."""
    saved = private_results(call.op.forward)
    named = [(name, x) for name, entry in call.named(call.metas).items() for x in flatten([entry]) if x is not None]
    return [(name, x) for name, x in named if is_float(x.dtype) and name not in saved]


def kernel_dtype(call: Call) -> Any:
    """The dtype by which Paddle picks the kernel."""
    operands = float_operands(call)
    ordinary = [x for name, x in operands if name not in KERNELS[call.op].wide.split()]
    return (ordinary or call.metas)[0].dtype


def obstacle(call: Call, target: str, read_results: Collection[str] = ()) -> str | None:
    """Why Paddle cannot run a fused op on the target, if the named results are read; None if it can."""
    try:
        _check(call, target, read_results)
    except ShapeError as error:
        return str(error)
    return None


def _check(call: Call, target: str, read_results: Collection[str]) -> None:
    device = "CPU" if target == CPU else "GPU"
    kernel = KERNELS.get(call.op, PaddleKernel(call.op))
    dtypes = (kernel.cpu if target == CPU else kernel.gpu).split()
    require(dtypes, f"Paddle has no {device} kernel for it" if target == CPU else "pirkit knows no GPU kernel for it")
    dtype = kernel_dtype(call)
    require(dtype.name in dtypes, f"Paddle has no {device} kernel for it in {dtype.name}")
    for name, x in float_operands(call):
        wanted = wide(dtype) if name in kernel.wide.split() else dtype
        require(x.dtype == wanted, f"the kernel reads {name} as {wanted.name}, but it is {x.dtype.name}")
        require(0 not in x.shape, f"{name} is empty")
    for spec in call.op.attributes:
        is_paddles = not spec.own or spec.is_random_key or call.attributes[spec.name] == spec.default
        require(is_paddles, f"Paddle's op cannot say {spec.name} = {call.attributes[spec.name]!r}")
    for condition in kernel.condition_functions:
        ask(condition, call.op, described(call), read_results=read_results)
    has_library = target == GPU_CUDNN or not kernel.cudnn_frontend
    require(has_library, f"it needs cuDNN's frontend, which a GPU wheel may lack (target {GPU_CUDNN} keeps it)")
