"""The set-up calls of `paddle.pir`. pirkit needs none of them; those for dialects also serve another xDSL compiler."""

from xdsl.context import Context

from ..dialects.registration import dialect_factories


def _register(context: Context | None, *names: str) -> None:
    for name in names:
        if context is not None and name not in context.registered_dialect_names:
            context.register_dialect(name, dialect_factories()[name])


def register_paddle_dialect(context: Context | None = None) -> None:
    """Make `pd_op` and `cinn_op` known to an xDSL context. pirkit's own readers always know them."""
    _register(context, "pd_op", "cinn_op")


def register_dist_dialect(context: Context | None = None) -> None:
    """Make `dist` known to an xDSL context. pirkit's own readers always know it."""
    _register(context, "dist")


def monkey_patch_value() -> None:
    """Nothing to do: `Value` is written with its operators."""


def monkey_patch_program() -> None:
    """Nothing to do: `Program` is written with its methods."""


def monkey_patch_dtype() -> None:
    """Nothing to do: dtypes are NumPy's, which have `itemsize`."""
