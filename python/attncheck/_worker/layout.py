"""Reads a declared layout, such as bhtd, thd or bt(3hd), and gives tensors their shapes in it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attncheck._declare import UsageError
from attncheck._operator import Operator
from attncheck._serving import TAILS, Serving
from attncheck._worker.frameworks import Tensor, shown_shape, with_axes

_STACK = "3"  # the axis along which qkv or kv holds its tensors


class Layout:
    """`order` has all four letters, as the runner takes a layout. Raises UsageError."""

    def __init__(self, text: str) -> None:
        plain = re.sub(r"\s", "", text).replace("2", _STACK)
        if not re.fullmatch(r"(\(\w+\)|\w)+", plain) or plain.count(_STACK) > 1:
            raise UsageError(f"{text} is no layout, as bhtd, thd, bt(hd) and bt3hd are")
        self.has_batch = "b" in plain
        plain = plain if self.has_batch else "b" + plain
        self.has_tokens = plain != "bhd"  # a decoding kernel's Q may have no such axis
        plain = plain if self.has_tokens else "bthd"
        if _STACK not in plain:  # as FlashAttention has it
            plain = plain.replace("h", _STACK + "h")
        self._groups = [x.strip("()") for x in re.findall(r"\(\w+\)|\w", plain)]
        self._letters = "".join(self._groups)
        self.order = self._letters.replace(_STACK, "")
        self.merges = any(len(x) > 1 for x in self._groups)

    def stack_axis(self, spec: Tensor) -> int:
        return sum(x in spec["axes"] for x in self._letters.partition(_STACK)[0])

    def shown(self, spec: Tensor, stacked: int = 0) -> dict[str, int]:
        """The axes that the function sees, and their sizes; of that many such tensors in one."""
        sizes = dict(zip(spec["axes"], spec["shape"], strict=True))
        sizes |= {_STACK: stacked} if stacked else {}
        groups = ("".join(x for x in group if x in sizes) for group in self._groups)
        return {group: math.prod(sizes[x] for x in group) for group in groups if group}


def _is_dense(spec: Tensor) -> bool:
    inner = [math.prod(spec["shape"][i + 1 :]) for i in range(len(spec["shape"]))]
    steps = zip(spec["shape"], spec["strides"], inner, strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in steps)


def _channels(spec: Tensor, name: str, first: int, end: int) -> Tensor:
    """Those channels of a tensor. Of a dense one they are a dense copy, else a view."""
    axis = spec["axes"].index("d")
    shape = [end - first if i == axis else size for i, size in enumerate(spec["shape"])]
    offset = spec["offset"] + first * spec["strides"][axis]
    part = {**spec, "name": name, "shape": shape, "offset": offset}
    shown = dict(zip(spec["axes"], shape, strict=True))
    copy = {**part, "parts": [part], "axis": 0, "shown": shown, "whole": spec}
    return copy if _is_dense(spec) else part


def as_served(tensors: dict[str, Tensor], serving: Serving, paged: bool, split: int) -> None:
    """Drops the axes that its caches lack, and cuts Q and K after `split` channels, unless 0."""
    absent = "t" * (serving.pool_of_tokens and paged) + "h" * bool(split)
    for name in ("k", "v") if absent else ():
        tensors[name] = with_axes(tensors[name], re.sub(f"[{absent}]", "", tensors[name]["axes"]))
    for tail, name in TAILS.items() if split else ():
        whole = tensors[name]
        tensors[tail] = _channels(whole, tail, split, whole["shape"][whole["axes"].index("d")])
        tensors[name] = _channels(whole, name, 0, split)


class Shapes:
    """Shows a call's tensors as the function's declarations want them. Raises UsageError.

    A tensor whose axes are merged or stacked gets `shown`, the sizes that the function sees. One
    that needs memory of its own gets `parts` and `axis`: see DenseCopy.
    """

    def __init__(self, operator: Operator, declared: Mapping[str, str]) -> None:
        self._operator = operator
        self.inputs = Layout(declared.get("layout") or "bthd")
        self._output = self.inputs
        if text := declared.get("output_layout"):
            self._output = Layout(text)
            if sorted(self._output.order) != sorted("bthd"):
                raise UsageError(f"output_layout={text}: it orders the letters b, t, h and d")
        # FLA has one cu_seqlens, in int64, and keeps a batch of 1. FlashAttention has two.
        like_fla = len(operator.ragged) == 1
        usual = str(like_fla and self.inputs.has_batch)
        self.keeps_batch = declared.get("packed_batch", usual) == "True"
        index_dtype = declared.get("index_dtype", "int64" if like_fla else "int32")
        self.has_wide_indices = index_dtype == "int64"

    def of(self, specs: Iterable[Tensor], packed: bool, paged: bool) -> dict[str, Tensor]:
        return {spec["name"]: self._shown(spec, packed, paged) for spec in specs}

    def _shown(self, spec: Tensor, packed: bool, paged: bool) -> Tensor:
        name = spec["of"] or spec["name"]
        operand = self._operator.tensors[name]
        if operand["role"] == "index":
            return spec
        has_batch = (
            self.keeps_batch if packed and spec["ragged"] else packed or self.inputs.has_batch
        )
        if not has_batch and not (paged and operand["cache"]):
            spec = with_axes(spec, spec["axes"].replace("b", ""))
        if not self.inputs.has_tokens and operand["dimensions"][1:2] == ["tq"]:
            spec = with_axes(spec, spec["axes"].replace("t", ""))
        layout = self._output if name == self._operator.outputs[0] else self.inputs
        if layout.order != self.inputs.order:
            was_dense = _is_dense(spec)
            spec = with_axes(spec, "".join(x for x in layout.order if x in spec["axes"]))
            if was_dense and not _is_dense(spec):
                spec = {**spec, "parts": [spec], "axis": 0, "shown": layout.shown(spec)}
        if layout.merges and not operand["order"] and operand["role"] != "statistic":
            spec = {**spec, "shown": layout.shown(spec)}
        return spec

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        """The one tensor that holds these, as qkv does."""
        first, layout = parts[0], self.inputs
        shown = layout.shown(first, len(parts))
        return {**first, "parts": parts, "axis": layout.stack_axis(first), "shown": shown}

    def unstack(self, whole: Any, parts: Sequence[Tensor], which: int) -> Any:
        """One part of a value that has the shape of that stack."""
        axis, shape = self.inputs.stack_axis(parts[0]), parts[0]["shape"]
        split = whole.reshape([*shape[:axis], len(parts), *shape[axis:]])
        return split[(slice(None),) * axis + (which,)].reshape(shown_shape(parts[which]))
