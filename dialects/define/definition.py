"""An op is defined once: signature, kernel or body, dimension relation and gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar, overload

import numpy as np

from ..errors import ShapeError, suggest
from ..types import is_half, meta
from .catalogue import Catalogue
from .dims import Dims, flatten
from .kinds import checked
from .signature import REQUIRED, ResultSpec, read_signature, result_specs

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

_LISTS = (list, tuple)
_NAMED = ("pd_op.data", "pd_op.parameter", "pd_op.fetch", "pd_op.write_back")


class IrServices(NamedTuple):
    """What a definition needs from the IR, which is itself made of definitions. The package supplies it.

    An op's types may follow from its body, and a body is a block of ops. This is where that recursion closes.
    """

    make_class: Callable[[Op], type[Any]]
    trace_body: Callable[[Any], Any]
    """From a `Call` to its `Body`."""
    infer_results: Callable[[Op, Sequence[Any], Mapping[str, Any]], list[Any]]
    """From a Meta, a list of them or None for each operand, and the attributes, to the same for each result."""


OPS: Catalogue[Op] = Catalogue()
active_builder: ContextVar[Any] = ContextVar("active_builder", default=None)
"""What a call of an op is handed to: the innermost `Builder` that is entered, or None."""


class Op:
    """The definition of an op. Calling it adds the op to the active `Builder`, or else computes it on arrays.

    results     names, in Paddle's order; `name[]` is a list
    overwrites  result name to operand name, for Paddle's in-place form
    in_place    Paddle has only that form; a function of the attributes if it then may write nothing
    effect      never removed or merged
    exact       the kernel takes 16-bit floats as they are, not widened to float32
    """

    _ir: ClassVar[IrServices]

    def __init__(
        self,
        function: Function,
        *,
        name: str | None = None,
        results: str = "out",
        overwrites: Mapping[str, str] | None = None,
        in_place: bool | Function = False,
        commutative: bool = False,
        effect: bool = False,
        exact: bool = False,
    ) -> None:
        name = name or function.__name__.removesuffix("_")
        self.name = name if "." in name else f"pd_op.{name}"
        self.__doc__ = function.__doc__
        self.operands, self.attributes = read_signature(function)
        self.attribute = {spec.name: spec for spec in self.attributes}
        self.fed = tuple(spec for spec in self.attributes if spec.fed)
        self.random_keys = tuple(spec.name for spec in self.attributes if spec.is_random_key)
        self.results: tuple[ResultSpec, ...] = result_specs(results)
        self.has_list_result = any(spec.is_list for spec in self.results)
        self.overwrites = dict(overwrites or {})
        self.in_place = in_place
        self.commutative = commutative
        self.effect = effect
        self.is_named = self.name in _NAMED
        """Whether it is an input, a state or a result of the program."""
        self.exact = exact
        self.kernel: Function = function
        self.body_function: Function | None = None
        self.dims_function: Callable[..., Dims] | None = None
        self.vjp_function: Function | None = None
        self.traced_function: Function | None = None
        """A grad op in other ops, by the names of its operands and attributes. It serves only to be differentiated."""
        self.simplify_function: Function | None = None
        self.kernel_reads: Function | None = None
        """See `PaddleKernel.reads`."""
        self.forward: Op | None = None
        self.backward: Op | None = None
        self.is_fused = False
        OPS.add(self)
        for namespace in (pd, dist):  # it may remember an op of this name that was deleted
            vars(namespace).pop(self.short_name, None)

    def __repr__(self) -> str:
        return self.name

    @property
    def short_name(self) -> str:
        return self.name.partition(".")[2]

    @property
    def main_result(self) -> str:
        """The others are mostly scratch, or saved for the gradient."""
        names = [spec.name for spec in self.results]
        return "out" if "out" in names else names[0]

    @cached_property
    def cls(self) -> type[Any]:
        """The xDSL class. It is made on first use, because hundreds of them slow the start."""
        return self._ir.make_class(self)

    def dims(self, function: _F) -> _F:
        """Declare the dimension relation: a function of the operands and attributes that it names."""
        self.dims_function = function
        return function

    def body(self, function: _F) -> _F:
        """Declare the same computation in other ops, for splits that the kernel cannot serve."""
        self.body_function = function
        return function

    def vjp(self, function: _F) -> _F:
        """Declare the gradient in other ops, where Paddle has no grad op. It returns one for each operand."""
        self.vjp_function = function
        return function

    def simplify(self, function: _F) -> _F:
        """Declare for `canonicalize` a simpler form of the op, in ops; the function returns None if there is none."""
        self.simplify_function = function
        return function

    def grad(self, of: str, **options: Any) -> Callable[[Function], Op]:
        """Declare Paddle's `<op>_grad`, which gives the gradients of the operands named in `of`.

        Its parameters are named after this op's operands and results, and `<result>_grad`. Through these names
        it inherits the dimension relation. It is written as this op is: as a kernel, or as a body.
        """

        def define(function: Function) -> Op:
            lists = {spec.name for spec in self.operands if spec.is_list}
            results = [f"{name}_grad[]" if name in lists else f"{name}_grad" for name in of.split()]
            defaults: dict[str, Any] = {"name": f"{self.name}_grad", "results": " ".join(results)}
            backward = Op(function, **(defaults | options))
            self.backward = backward
            backward.forward = self
            backward.is_fused = self.is_fused
            if self.body_function is self.kernel:
                backward.body_function = function
            return backward

        return define

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Sort a call's arguments into one entry for each operand, and the attributes that were given."""
        if len(args) > len(self.operands):
            names = ", ".join(spec.name for spec in self.operands)
            raise ShapeError(f"{self.name} takes {len(self.operands)} operands ({names}), got {len(args)}")
        attributes, operands = dict(keywords), list(args)
        for spec in self.operands[len(args) :]:
            operands.append(attributes.pop(spec.name, None))
        for spec, operand in zip(self.operands, operands):
            if operand is None and not spec.optional:
                raise ShapeError(f"{self.name} needs operand {spec.name}")
        for name in attributes:
            if name not in self.attribute:
                raise ShapeError(f"{self.name} has no attribute {name}{suggest(name, self.attribute)}")
        return operands, attributes

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, checked and in canonical form."""
        values: dict[str, Any] = {}
        for spec in self.attributes:
            if spec.name in given:
                value = given[spec.name]
                values[spec.name] = value if value is AT_RUN_TIME else checked(spec.kind, spec.name, value)
            elif spec.default is REQUIRED:
                raise ShapeError(f"attribute {spec.name} is missing")
            else:
                values[spec.name] = spec.default
        return values

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        operands, attributes = self.bind(args, keywords)
        if (builder := active_builder.get()) is not None:
            results = builder.apply(self, operands, attributes)
        else:
            results = self.run(operands, self.complete(attributes))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """Compute on arrays: an entry for each operand in, and for each result out."""
        if self.exact or not any(x is not None and is_half(x.dtype) for x in flatten(operands)):
            return self._compute(operands, attributes)
        # As on real hardware, 16-bit ops compute in float32 and round once.
        widened = map_tensors(lambda x: x.astype(np.float32) if is_half(x.dtype) else x, operands)
        metas = map_tensors(lambda x: meta(x.shape, x.dtype), operands)
        wanted = self._ir.infer_results(self, metas, attributes)
        results = self._compute(widened, attributes)
        return map_tensors(lambda x, tensor: x.astype(tensor.dtype, copy=False), results, wanted)

    def _compute(self, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        results = self.kernel(*operands, **attributes)
        if len(self.results) == 1:
            results = [results]
        return map_tensors(np.asarray, results or ())


def connect(services: IrServices) -> None:
    Op._ir = services


class _AtRunTime:
    def __repr__(self) -> str:
        return "AT_RUN_TIME"


AT_RUN_TIME: Any = _AtRunTime()
"""The value of a `Fed` attribute that an operand supplies."""


def map_tensors(function: Function, entries: Sequence[Any], *others: Sequence[Any]) -> list[Any]:
    """Map over operands or results, keeping lists and absent entries."""
    mapped: list[Any] = []
    for arguments in zip(entries, *others):
        entry = arguments[0]
        if entry is None:
            mapped.append(None)
        elif isinstance(entry, _LISTS):
            mapped.append(map_tensors(function, *arguments))
        else:
            mapped.append(function(*arguments))
    return mapped


@overload
def op(function: Function, /, **options: Any) -> Op: ...
@overload
def op(**options: Any) -> Callable[[Function], Op]: ...
def op(function: Function | None = None, /, **options: Any) -> Any:
    """Define an op from its NumPy kernel. `Op` lists the options."""
    return Op(function, **options) if function else lambda function: Op(function, **options)


@overload
def composite(function: Function, /, *, fused: bool = False, **options: Any) -> Op: ...
@overload
def composite(*, fused: bool = False, **options: Any) -> Callable[[Function], Op]: ...
def composite(function: Function | None = None, /, *, fused: bool = False, **options: Any) -> Any:
    """Define an op from a body written in other ops. `unfuse` expands it if it is `fused`."""

    def define(function: Function) -> Op:
        defined = Op(function, **options)
        defined.body_function = function
        defined.is_fused = fused
        return defined

    return define(function) if function else define


class Namespace:
    """The ops of one dialect, by name: `pd.matmul`."""

    def __init__(self, dialect: str) -> None:
        self._prefix = f"{dialect}."

    def __getattr__(self, name: str) -> Op:
        if (found := OPS.get(self._prefix + name)) is None:
            raise AttributeError(f"there is no op {self._prefix}{name}{suggest(name, dir(self))}")
        setattr(self, name, found)
        return found

    def __dir__(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in OPS if name.startswith(self._prefix)]


pd, dist = Namespace("pd_op"), Namespace("dist")
"""A dialect's ops by name, as `pd.matmul`. A call adds the op to the active `Builder`, or else computes on arrays."""
