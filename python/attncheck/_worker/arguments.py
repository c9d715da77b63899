"""Turns one call of the runner into the arguments of a function."""

from __future__ import annotations

import importlib
import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from attncheck._binding import SIZES, TUPLES, Binding
from attncheck._declare import Unsupported
from attncheck._operator import is_on_by_default
from attncheck._serving import TAILS
from attncheck._worker.expressible import Expressible, is_same
from attncheck._worker.frameworks import Framework
from attncheck._worker.layout import Shapes, as_served

# At its default such an option is the kernel's choice, so its parameter keeps its own default.
_KERNELS_CHOICE = ("splits",)
_INDICES = ("indices", "topk_length", "tree_positions")  # beside those that say where sequences lie


class Arguments:
    """`tensors` describes those of the call as the function sees them."""

    def __init__(
        self,
        binding: Binding,
        expressible: Expressible,
        shapes: Shapes,
        arrays: Framework,
        memory: mmap.mmap,
    ) -> None:
        self._binding = binding
        self._operator = binding.operator
        self._expressible = expressible
        self._shapes = shapes
        self._arrays = arrays
        self._memory = memory
        self._options = arrays.request["options"]
        self._numbers = {name: option["number"] for name, option in self._options.items()}
        packed = self._options.get("varlen", {}).get("text") == "packed"
        self.tensors = shapes.of(arrays.request["tensors"], packed, self._is_set("page"))
        split = int(self._numbers["dv"]) if "k_pe" in binding.bound else 0
        as_served(self.tensors, binding.serving, self._is_set("page"), split)
        if self._is_set("mla"):  # as a view does, V spans all of K's storage
            self.tensors["v"] = {**self.tensors["v"], "span": self.tensors["k"]["span"]}
        if self._is_set("append") and not arrays.sees_memory:
            raise Unsupported(f"an array of {arrays.name} cannot be appended to in place")
        self.seed = int(self._numbers["seed"])
        self.is_random = any(map(self._is_set, self._operator.random))

    def _is_set(self, option: str) -> bool:
        options = self._options
        return option in options and options[option]["text"] != self._operator.default(option)

    def values(self) -> dict[str, Any]:
        """For each name that is bound, what the function gets."""
        return {name: self._value(name) for name in self._binding.bound}

    def _value(self, name: str) -> Any:
        if name in self._operator.inputs or name in TAILS:
            return self._tensor(name)
        if name in self._operator.options:
            return self._option(name)
        if name == self._operator.outputs[0]:
            return self._buffer(name)
        if name.startswith("max_seqlen"):
            return self._longest(name.removeprefix("max_seqlen"))
        if name in SIZES:
            first, *divisors = (int(self._numbers[x]) for x in name[len("size:") :].split("/"))
            return first // max(divisors[0], 1) if divisors else first
        match name:
            case "seed":
                return self.seed
            case "rng":
                return self._arrays.generator(self.seed)
            case "seq_idx":
                return self._sequence_numbers()
            case "b_seq_len":
                lengths = self._lengths("_q")
                return None if lengths is None else self._arrays.from_numpy(lengths)
            case "cu_seqlens_k_new":
                return self._tensor("cu_seqlens_q") if self._is_set("append") else None
            case "kv_quant_mode":
                default = self._binding.bound[name].default
                return type(default).FP8_PER_TENSOR if self._has_fp8_cache() else default
        return None  # the module, which by_parameter makes

    def _tensor(self, name: str) -> Any:
        binding, arrays = self._binding, self._arrays
        if name not in self.tensors or name in binding.stacked[1:]:
            return None
        if name in binding.stacked:
            return arrays.tensor(self._shapes.stack([self.tensors[x] for x in binding.stacked]))
        # A paged cache is not packed, and its lengths say all that its offsets would.
        used = name.replace("cu_seqlens", "seqused")
        if used != name and used in self.tensors and used in binding.bound:
            return None
        # One parameter may take the lengths before an append, and else those of the whole cache.
        shared = name == "seqused_k" and binding.bound[name] is binding.bound.get("seqused_before")
        if shared and self._is_set("append"):
            return None
        if name in ("q_descale", "q_block_descale") and not self._is_set("fp8_query"):
            return None
        tensor = arrays.tensor(self.tensors[name])
        if name == "mask" and "module" in binding.bound:
            batch = int(self._numbers["b"])
            return _transformers().additive(tensor, batch, arrays.request["dtype"])
        if binding.spelling(name) == "b_start_loc":
            tensor = tensor[:-1]
        is_index = name in _INDICES or name in self._operator.with_role("index")
        return arrays.widened(tensor) if is_index and self._shapes.has_wide_indices else tensor

    def _buffer(self, name: str) -> Any:
        """One that is optional is left out for odd seeds, and beside autograd, which forbids it."""
        optional = self._binding.bound[name].default is None
        if optional and (self.seed % 2 or self._arrays.request["backward"]):
            return None
        return self._arrays.tensor(self.tensors[name]) if self._arrays.sees_memory else None

    def _has_fp8_cache(self) -> bool:
        return any(spec["dtype"] == "fp8" for spec in self.tensors.values())

    def _option(self, name: str) -> object:
        option, text = self._operator.options[name], self._options[name]["text"]
        if name == "kv_layout":
            return "HND" if self._is_set(name) else "NHD"
        if is_on_by_default(option):
            return text == "yes"
        if not option["numeric"]:
            return text if self._expressible.true_value(name) == "by_name" else self._is_set(name)
        parameter, number = self._binding.bound[name], self._numbers[name]
        if self._binding.spelling(name).endswith("_descale"):
            scales = np.full([int(self._numbers[x]) for x in ("b", "hkv")], number, np.float32)
            is_fp8 = self._is_set("fp8_query") if name == "q_scale" else self._has_fp8_cache()
            return self._arrays.from_numpy(scales) if is_fp8 else None
        if name == "window_left" and (own := self._binding.window_own_keys) is not None:
            if number >= 0:
                return int(number) + own
            has_off = parameter.default is None or parameter.default in (0, -1)
            return parameter.default if has_off else None if own else -1
        if is_same(text, self._expressible.value_if_omitted(name)):
            # Only None reaches the code that works out the function's own default.
            if parameter.default is None or parameter.default == (None, None):
                return None
            if name in _KERNELS_CHOICE and parameter.default is not parameter.empty:
                return parameter.default
        return (int if option["whole"] else float)(number)

    def _lengths(self, suffix: str) -> Any:
        """Of the packed sequences, in NumPy; None if they are not packed."""
        if (spec := self.tensors.get(f"cu_seqlens{suffix}")) is None:
            return None
        return np.diff(np.frombuffer(self._memory, np.int32, spec["shape"][0], spec["start"]))

    def _longest(self, suffix: str) -> int:
        if (lengths := self._lengths(suffix)) is None:
            return int(self._numbers[self._operator.ragged[suffix]])
        return int(lengths.max(initial=0))

    def _sequence_numbers(self) -> Any:
        """Mamba's seq_idx: for each packed token, the number of its sequence, in int32."""
        if (lengths := self._lengths("")) is None:
            return None
        by_token = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        return self._arrays.from_numpy(by_token[None] if self._shapes.keeps_batch else by_token)

    def _jax_window(self) -> tuple[int, ...] | None:
        """An open side is a width that reaches every key."""
        widths = [int(self._numbers[name]) for name in TUPLES["local_window_size"]]
        longest = max(int(self._numbers[name]) for name in self._operator.ragged.values())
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
            if "module" in names:
                causal, sinks = self._is_set("causal"), values.get("sinks")
                arguments[spelling] = _transformers().module(self._numbers, causal, sinks)
            elif names != TUPLES.get(spelling.lower()):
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


def _transformers() -> Any:
    """It needs PyTorch."""
    return importlib.import_module("attncheck._worker.transformers_interface")
