"""JAX is optional."""

import importlib.util

from ...dialects.errors import PirkitError


def expect_jax(user: str) -> None:
    if importlib.util.find_spec("jax") is None:
        raise PirkitError(f"{user} needs JAX, which the extra `xla` brings: pip install 'pirkit[xla]'")
