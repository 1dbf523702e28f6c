"""A device for each rank: the accelerators that JAX sees, or else CPU devices."""

from typing import Any

import jax
import jax.extend.backend

from ....dialects.errors import PirkitError


def devices_for(count: int, label: str) -> list[Any]:
    if len(jax.devices()) < count and jax.default_backend() == "cpu":
        jax.extend.backend.clear_backends()  # their number is fixed when the backend starts
        jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices()
    if len(devices) < count:
        found = f"JAX sees {len(devices)} {jax.default_backend()} devices"
        raise PirkitError(f"{label}: the program has {count} ranks, but {found}; JAX_PLATFORMS=cpu runs it on the CPU")
    return devices[:count]
