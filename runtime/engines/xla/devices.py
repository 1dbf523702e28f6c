"""A device for each rank: the accelerators that JAX sees, or else CPU devices. They may be in several processes."""

import atexit
import os
import socket
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
from jax._src import api, distributed, xla_bridge
from jaxlib import _jax  # pyright: ignore[reportAttributeAccessIssue]

from ....dialects.errors import PirkitError
from ...launcher import launched_size
from ..mpi.engine import launched_world
from ..processes import MAX_PROCESSES

_LOOPBACK = "127.0.0.1"


class Devices:
    """Under a launcher, MPI introduces the processes and shares their fetches. Tensors go through XLA's collectives."""

    def __init__(self, count: int, label: str) -> None:
        processes = launched_size() or 1
        if count % processes:
            raise PirkitError(f"{label}: {processes} processes cannot share the program's {count} ranks evenly")
        self._world = launched_world(processes) if processes > 1 else None
        each = count // processes
        if self._world is not None and not jax.distributed.is_initialized():
            _join(self._world, each)
        elif self._world is None and jax.default_backend() == "cpu" and jax.device_count() < count:
            if count > MAX_PROCESSES:
                raise PirkitError(f"{label}: cannot run {count} ranks on this CPU; the limit is {MAX_PROCESSES}")
            jax.extend.backend.clear_backends()  # their number is fixed when the backend starts
            jax.config.update("jax_num_cpu_devices", count)
        self.all = [device for index in range(processes) for device in jax.local_devices(index)[:each]]
        """In the order of the ranks."""
        if len(self.all) < count:
            found = f"JAX sees {jax.device_count()} {jax.default_backend()} devices"
            raise PirkitError(f"{label}: the program has {count} ranks, but {found}; JAX_PLATFORMS=cpu uses the CPU")
        self.is_first = jax.process_index() == 0
        self.own = {rank: device for rank, device in enumerate(self.all) if device.process_index == jax.process_index()}

    def gathered(self, own: Sequence[Any]) -> list[Any]:
        """From an item for each rank of this process, to one for each rank."""
        return list(own) if self._world is None else [item for part in self._world.allgather(own) for item in part]

    def abandon(self) -> None:
        """This process's exit ends the others, and does not wait for them."""
        if self._world is not None:
            from mpi4py.run import set_abort_status

            set_abort_status(1)
            atexit.unregister(api.clean_up)


def _join(world: Any, devices_each: int) -> None:
    machines = world.allgather(socket.gethostname())
    is_one_machine = len(set(machines)) == 1
    host = _LOOPBACK if is_one_machine else machines[0]
    address = world.bcast(f"{host}:{_free_port(host)}" if world.rank == 0 else None)
    earlier_here = machines[: world.rank].count(machines[world.rank])
    own = range(earlier_here * devices_each, (earlier_here + 1) * devices_each)
    # A launcher that gives each process its own accelerators numbers them from 0.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    is_assigned = bool(visible) and len(visible.split(",")) == devices_each
    jax.extend.backend.clear_backends()
    jax.config.update("jax_num_cpu_devices", devices_each)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow the launcher's SIGTERM
    jax.distributed.initialize(
        address,
        world.size,
        world.rank,
        local_device_ids=list(range(devices_each) if is_assigned else own),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if is_one_machine else None,
    )
    if is_one_machine:  # JAX has no setting for where gloo listens
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=_LOOPBACK)
        jax.extend.backend.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo), fail_quietly=False)


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as server:
        return server.getsockname()[1]
