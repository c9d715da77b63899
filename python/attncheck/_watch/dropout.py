"""Recovers the dropout mask of a call, by repeating it from the same state of the generator."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

import torch

from attncheck._watch.call import Call, Unreadable
from attncheck._watch.part import Part

_LEVEL = 64  # keeps an output clear of underflow at any length
# A thread whose innermost frame lies in one of these files is waiting.
_WAITING = ("threading.py", "selectors.py", "queue.py", "connection.py", "graph.py")
_SHARED = "it has dropout, and another thread may draw random numbers"


def _may_draw(frame: FrameType) -> bool:
    """Whether that thread is running PyTorch code, other than a data loader's copying."""
    stack = [x for x, _ in traceback.walk_stack(frame)]
    files = [os.path.basename(x.f_code.co_filename) for x in stack]
    uses_torch = any("torch" in x.f_globals for x in stack)
    return uses_torch and files[0] not in _WAITING and "pin_memory.py" not in files


def _others_may_draw() -> bool:
    frames = sys._current_frames()
    return any(_may_draw(x) for thread, x in frames.items() if thread != threading.get_ident())


class Dropout:
    """Made just before the call."""

    def __init__(self, call: Call) -> None:
        if call.probe is None:
            raise Unreadable("it has dropout, whose mask is not known: set the rate to 0")
        if call.inputs["q"].dim() != 4:
            raise Unreadable("it has dropout, and its tensors do not have 4 axes")
        self._call, self._probe = call, call.probe
        device = call.inputs["q"].device
        on_gpu = device.type == "cuda"
        self._generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        self._before = self._generator.get_state()

    def mask(self, part: Part) -> Any:
        """With q = 0 and one-hot values, a channel of the output is 0 where its key was dropped."""
        if part.sample > 1:
            raise Unreadable("it has dropout, and one KV head of one sequence is over `pairs`")
        if _others_may_draw():
            raise Unreadable(_SHARED)
        after = self._generator.get_state()
        q, v = self._call.inputs["q"], self._call.inputs["v"]
        keys, width = v.shape[2:]
        kept = []
        # The same flags choose the same back end. Checkpointing must not count what is saved here.
        flat = torch.zeros_like(q).requires_grad_(q.requires_grad)
        try:
            for first in range(0, keys, width):
                one_hot = torch.zeros_like(v)
                one_hot[:, :, first : first + width].diagonal(dim1=2, dim2=3).fill_(_LEVEL)
                self._generator.set_state(self._before)
                with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
                    o = self._probe(flat, one_hot.requires_grad_(v.requires_grad))
                if not torch.equal(self._generator.get_state(), after):
                    raise Unreadable(_SHARED)
                kept.append(part.cut("keep", o != 0))
        finally:
            self._generator.set_state(after)
        return torch.cat(kept, -1)[..., :keys]
