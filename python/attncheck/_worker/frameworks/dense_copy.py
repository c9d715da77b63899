"""A tensor that the runner cannot lay out as the function wants it, such as a packed qkv."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attncheck._worker.frameworks import Framework, Tensor

_GUARD = 4096  # bytes: kGuardBytes of harness/arena.cpp


class DenseCopy:
    """Stacks the tensors `spec["parts"]` along `spec["axis"]`, between guard bands of its own."""

    def __init__(self, arrays: Framework, spec: Tensor) -> None:
        self._arrays, self._parts, self._axis = arrays, spec["parts"], spec["axis"]
        shape = list(self._parts[0]["shape"])
        shape.insert(self._axis, len(self._parts))
        strides = [math.prod(max(x, 1) for x in shape[i + 1 :]) for i in range(len(shape))]
        dense = {"shape": shape, "strides": strides, "span": math.prod(shape), "offset": 0}
        self.spec = {**spec, **dense, "start": _GUARD}
        self._itemsize = arrays.view(self._parts[0], arrays.arena).dtype.itemsize
        self.memory = arrays.allocate(self.spec["span"] * self._itemsize + 2 * _GUARD)
        self.memory[:] = arrays.request["fill"]
        for part, copy in self._pairs():
            copy[...] = part

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        arrays = self._arrays
        whole = arrays.view(self.spec, self.memory)
        for i, part in enumerate(self._parts):
            yield arrays.view(part, arrays.arena), whole[(slice(None),) * self._axis + (i,)]

    def write_back(self) -> None:
        """Shows the runner what became of the tensors and of the guard bands."""
        for part, copy in self._pairs():
            part[...] = copy
        first, last, arena = self._parts[0], self._parts[-1], self._arrays.arena
        if "whole" in self.spec:  # it holds some of that tensor's channels
            first = last = self.spec["whole"]
        begin = first["start"] + first["offset"] * self._itemsize
        end = last["start"] + last["span"] * self._itemsize
        arena[begin - _GUARD : begin] = self.memory[:_GUARD]
        arena[end : end + _GUARD] = self.memory[-_GUARD:]
