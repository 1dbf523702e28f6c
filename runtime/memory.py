"""The bytes that a rank holds while it runs a step."""

from collections.abc import Iterable, Sequence

import numpy as np

_ZEROS = bytes(16)


def placeholder(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """The shape and dtype without the data, for ops that read no more. It takes no memory."""
    return np.ndarray(shape, dtype, _ZEROS, strides=(0,) * len(shape))


class Memory:
    """Counts the bytes that are live, as a runtime would that updates state in place. Arrays go by their identity."""

    def __init__(self, state: Iterable[np.ndarray]) -> None:
        self._state = {id(array): array for array in state}
        self._holders: dict[int, int] = {}
        self.live = sum(array.nbytes for array in self._state.values())
        self.peak = self.live

    def update_in_place(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray | None]) -> None:
        """An update's results take the place of the state that it reads."""
        spare = [(operand.shape, operand.dtype) for operand in operands if id(operand) in self._state]
        for result in results:
            if result is not None and (result.shape, result.dtype) in spare and id(result) not in self._holders:
                spare.remove((result.shape, result.dtype))
                self._state[id(result)] = result

    def hold(self, array: np.ndarray) -> None:
        key = id(array)
        if key in self._state or getattr(array, "base", None) is _ZEROS:
            return
        if key in self._holders:
            self._holders[key] += 1
        else:
            self._holders[key] = 1
            self.live += array.nbytes
            self.peak = max(self.peak, self.live)

    def release(self, array: np.ndarray) -> None:
        key = id(array)
        if key in self._holders:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self.live -= array.nbytes
