"""Captures a function's call in a graph, and replays it on the tensors of later calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from attncheck._declare import Unsupported
from attncheck._states.arrays import is_at
from attncheck._worker.frameworks import Framework


class Graph:
    """`call` calls the function with `values`. Raises Unsupported."""

    def __init__(
        self, arrays: Framework, call: Callable[[], Any], values: Mapping[str, Any]
    ) -> None:
        if arrays.request["backward"]:
            raise Unsupported("autograd's backward pass is no part of the function's call")
        self._tensors = {name: x for name, x in values.items() if arrays.is_tensor(x)}
        try:
            self._result, self._replay = arrays.capture(call)
        except Exception as error:
            # CUDA ends a spoilt capture with an error of its own, which does not name the cause.
            cause = error.__context__ or error
            raise Unsupported(str(cause).partition("\n")[0] or type(cause).__name__) from None

    def replay(self, values: Mapping[str, Any]) -> Any:
        """Most tensors lie where the captured ones do. Those that the worker made anew, such as an
        index in int64, are copied there and back."""
        pairs = [(x, values[name]) for name, x in self._tensors.items()]
        copies = [(old, new) for old, new in pairs if not is_at(old, new)]
        for old, new in copies:
            old[...] = new
        self._replay()
        for old, new in copies:
            new[...] = old
        return self._result
