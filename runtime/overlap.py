"""Collectives that run while their rank computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ..dialects.define.definition import dist
from ..dialects.errors import PirkitError
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.places import describe
from .interpreter import Request


def expect_waited(start: DefinedOp) -> None:
    """Until the wait, a started collective's result holds no data."""
    for use in start.results[0].uses:
        reader = use.operation
        if not (is_op(reader, dist.wait) or (isinstance(reader, DefinedOp) and use.index in reader.call.shape_only)):
            raise PirkitError(f"{describe(reader)}: it reads the result of {start.name}; pass that through dist.wait")


class Stream:
    """Serves a rank's requests in the order in which it makes them; the started ones on a thread of their own.

    Any other request first lets those end, so only one thread at a time talks to the other ranks.
    """

    def __init__(self, serve: Callable[[Request], np.ndarray], has_threads: bool = True) -> None:
        self._serve, self._has_threads = serve, has_threads
        self._worker = ThreadPoolExecutor(1)
        self._in_flight: dict[int, Future[None]] = {}
        """By the identity of the array that each fills, oldest first."""
        self._has_failed = False

    def answer(self, request: Request) -> np.ndarray:
        if is_op(request.op, dist.wait):
            if id(request.tensor) in self._in_flight:
                self.drain(until=id(request.tensor))
            return request.tensor
        if self._has_threads and is_op(request.op, dist.all_reduce_start):
            result = np.empty(request.tensor.shape, request.tensor.dtype)
            self._in_flight[id(result)] = self._worker.submit(self._fill, result, request)
            return result
        self.drain()
        return self._serve(request)

    def _fill(self, result: np.ndarray, request: Request) -> None:
        if self._has_failed:
            return  # `drain` meets the earlier error first
        try:
            with np.errstate(all="ignore"):
                result[...] = self._serve(request)
        except BaseException:
            self._has_failed = True
            raise

    def drain(self, until: int | None = None) -> None:
        for key in list(self._in_flight):
            self._in_flight.pop(key).result()
            if key == until:
                return
