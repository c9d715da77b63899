"""Names the layer that is making a call, from the modules on the stack."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

_NOT_THE_USERS = tuple(
    os.path.dirname(x) + os.sep for x in (torch.__file__, os.path.dirname(__file__))
)


def frames() -> Iterator[FrameType]:
    """Of this thread, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class Layers:
    """A module keeps its first name, so it has the same one when checkpointing runs it alone."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._roots = Counter[str]()
        self._callers: dict[str, type] = {}
        self._compiled: dict[str, type] = {}  # the modules inside a compiled one

    def current(self) -> str:
        """As in "LlamaModel.layers.3.self_attn", or "train.py:40" outside any module."""
        code = torch.nn.Module._call_impl.__code__
        modules = [x.f_locals["self"] for x in frames() if x.f_code is code]
        if not modules:
            own = (x for x in frames() if not x.f_code.co_filename.startswith(_NOT_THE_USERS))
            places = (f"{os.path.basename(x.f_code.co_filename)}:{x.f_lineno}" for x in own)
            return next(places, "autograd")
        for module in reversed(modules):
            if id(module) not in self._names:
                self._add(module)
        name = self._names[id(modules[0])]
        self._callers[name] = type(modules[0])
        return name

    def hidden(self) -> list[str]:
        """Compiled modules that made no call, although others of their class did."""
        classes = {*self._callers.values()}
        return [x for x, y in self._compiled.items() if y in classes and x not in self._callers]

    def _add(self, root: Any) -> None:
        name = type(root).__name__
        self._roots[name] += 1
        name += f"#{self._roots[name]}" if self._roots[name] > 1 else ""
        for path, module in root.named_modules(prefix=name):
            is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
            if id(module) not in self._names:
                self._names[id(module)] = path
                if is_compiled or path.rpartition(".")[0] in self._compiled:
                    self._compiled[path] = type(module)
                weakref.finalize(module, self._names.pop, id(module), None)
