"""Turns one call of the runner into the arguments of a function."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from attncheck._binding import TUPLES, Binding
from attncheck._worker.expressible import Expressible, is_same
from attncheck._worker.frameworks import Framework, Tensor, with_axes

# At its default such an option is the kernel's choice, so its parameter keeps its own default.
_KERNELS_CHOICE = ("splits",)


def _lengths(offsets: Tensor, memory: mmap.mmap) -> Any:
    return np.diff(np.frombuffer(memory, np.int32, offsets["shape"][0], offsets["start"]))


class Arguments:
    """`tensors` describes those of the call as the function sees them."""

    def __init__(
        self,
        binding: Binding,
        expressible: Expressible,
        declared: Mapping[str, str],
        request: Mapping[str, Any],
    ) -> None:
        self._binding = binding
        self._operator = binding.operator
        self._expressible = expressible
        self._options = request["options"]
        # FLA has one cu_seqlens, in int64, and keeps a batch of 1. FlashAttention has two.
        like_fla = len(self._operator.ragged) == 1
        self._keeps_batch = declared.get("packed_batch", str(like_fla)) == "True"
        self._wide = declared.get("index_dtype", "int64" if like_fla else "int32") == "int64"
        self._output_layout = declared.get("output_layout")
        self.tensors = {spec["name"]: self._shown(spec) for spec in request["tensors"]}
        self.seed = int(self._options["seed"]["number"])
        self.is_random = any(map(self._is_set, self._operator.random))

    def _is_set(self, option: str) -> bool:
        options = self._options
        return option in options and options[option]["text"] != self._operator.default(option)

    def _shown(self, spec: Tensor) -> Tensor:
        name = spec["of"] or spec["name"]
        if self._output_layout and name == self._operator.outputs[0]:
            spec = with_axes(spec, "".join(x for x in self._output_layout if x in spec["axes"]))
        paged = self._operator.tensors[name]["cache"] and self._is_set("page")
        packed = spec["ragged"] and self._options["varlen"]["text"] == "packed" and not paged
        has_batch = self._keeps_batch or not packed
        return spec if has_batch else with_axes(spec, spec["axes"].replace("b", ""))

    def values(self, arrays: Framework, memory: mmap.mmap) -> dict[str, Any]:
        """For each name that is bound, what the function gets."""
        values = {}
        for name in self._binding.bound:
            if name in self._operator.inputs:
                values[name] = self._tensor(name, arrays)
            elif name in self._operator.options:
                values[name] = self._option(name)
            elif name == "seq_idx":
                values[name] = self._sequence_numbers(arrays, memory)
            elif name.startswith("max_seqlen"):
                values[name] = self._longest(name.removeprefix("max_seqlen"), memory)
            else:
                values[name] = self.seed if name == "seed" else arrays.generator(self.seed)
        return values

    def _tensor(self, name: str, arrays: Framework) -> Any:
        if name not in self.tensors:
            return None
        bound = self._binding.bound
        # A paged cache is not packed, and its lengths say all that its offsets would.
        used = name.replace("cu_seqlens", "seqused")
        if used != name and used in self.tensors and used in bound:
            return None
        tensor = arrays.tensor(self.tensors[name])
        is_index = self._operator.tensors[name]["role"] == "index"
        return arrays.widened(tensor) if is_index and self._wide else tensor

    def _option(self, name: str) -> object:
        option, text = self._operator.options[name], self._options[name]["text"]
        if not option["numeric"]:
            return text if self._expressible.true_value(name) == "by_name" else self._is_set(name)
        parameter = self._binding.bound[name]
        if is_same(text, self._expressible.value_if_omitted(name)):
            # Only None reaches the code that works out the function's own default.
            if parameter.default is None or parameter.default == (None, None):
                return None
            if name in _KERNELS_CHOICE and parameter.default is not parameter.empty:
                return parameter.default
        return (int if option["whole"] else float)(self._options[name]["number"])

    def _longest(self, suffix: str, memory: mmap.mmap) -> int:
        spec = self.tensors.get(f"cu_seqlens{suffix}")
        if spec is None:
            return int(self._options[self._operator.ragged[suffix]]["number"])
        return int(_lengths(spec, memory).max(initial=0))

    def _sequence_numbers(self, arrays: Framework, memory: mmap.mmap) -> Any:
        """Mamba's seq_idx: for each packed token, the number of its sequence, in int32."""
        spec = self.tensors.get("cu_seqlens")
        if spec is None:
            return None
        lengths, offsets = _lengths(spec, memory), arrays.tensor(spec)
        # 0, 1, 2, ..., made from the offsets so as to have their framework and device.
        numbers = (offsets >= 0).cumsum(0, dtype=offsets.dtype) - 1
        by_token = numbers[np.repeat(np.arange(len(lengths)), lengths)]
        return by_token[None] if self._keeps_batch else by_token

    def _jax_window(self) -> tuple[int, ...] | None:
        """An open side is a width that reaches every key."""
        widths = [int(self._options[name]["number"]) for name in TUPLES["local_window_size"]]
        longest = max(int(self._options[name]["number"]) for name in self._operator.ragged.values())
        return tuple(x if x >= 0 else longest for x in widths) if max(widths) >= 0 else None

    def by_parameter(self, values: Mapping[str, Any]) -> dict[str, object]:
        """Joins the values that share a parameter: in a tuple, or as the one that is present."""
        shared: dict[str, list[str]] = {}
        for name, parameter in self._binding.bound.items():
            shared.setdefault(parameter.name, []).append(name)
        arguments: dict[str, object] = {}
        for spelling, names in shared.items():
            parts = [values[name] for name in names]
            present = [part for part in parts if part is not None]
            if names != TUPLES.get(spelling.lower()):
                arguments[spelling] = present[0] if present else None
            elif self._binding.has_jax_window():
                arguments[spelling] = self._jax_window()
            elif not present:
                has_pair = self._binding.bound[names[0]].default == (None, None)
                arguments[spelling] = tuple(parts) if has_pair else None
            elif self._binding.bound[names[0]].default is None:
                # Beside a side that is set, an unbounded one is -1.
                arguments[spelling] = tuple(-1 if part is None else part for part in parts)
            else:
                arguments[spelling] = tuple(parts)
        return arguments
