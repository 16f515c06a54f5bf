"""Converts a tensor between C order and one of TensorRT's layouts, such as CHW32 or HWC8."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from ...recorder import Tensor
from ...sizes import byte_size


class Layout(NamedTuple):
    """A tensor's arrangement in memory.

    `strides` count vectors, each with `components` values of the dimension `vectorized`, or -1 for none.
    """

    strides: Sequence[int]
    vectorized: int
    components: int

    def size(self, shape: Sequence[int]) -> int:
        """Returns the number of values, with the padding."""
        lengths = (-(-size // self._width(axis)) for axis, size in enumerate(shape))
        vectors = max((length * stride for length, stride in zip(lengths, self.strides)), default=1)
        return vectors * self._width(self.vectorized) if all(shape) else 0

    def _width(self, axis: int) -> int:
        return self.components if axis == self.vectorized >= 0 else 1

    def _offsets(self, shape: Sequence[int]) -> Any:
        offsets = np.zeros((), np.int64)
        for axis, (size, stride) in enumerate(zip(shape, self.strides)):
            vector, component = np.divmod(np.arange(size), self._width(axis))
            offsets = offsets[..., None] + vector * stride * self._width(self.vectorized) + component
        return offsets.ravel()

    def pack(self, value: Tensor) -> Tensor:
        packed = np.zeros((self.size(value.shape), byte_size(value.dtype, [1])), np.uint8)
        packed[self._offsets(value.shape)] = np.frombuffer(value.data, np.uint8).reshape(-1, packed.shape[1])
        return value._replace(data=packed.ravel().data)

    def unpack(self, value: Tensor) -> Tensor:
        packed = np.frombuffer(value.data, np.uint8).reshape(-1, byte_size(value.dtype, [1]))
        return value._replace(data=packed[self._offsets(value.shape)].ravel().data)
