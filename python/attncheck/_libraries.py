"""What a function's library means by its parameters, where their names alone do not say it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field

# The default of SageAttention's tensor_layout, and of FlashInfer's kv_layout.
_LAYOUTS = {"HND": "htd", "NHD": "thd"}
_TRANSFORMERS = ("module", "query", "key", "value", "attention_mask")


@dataclass
class Meanings:
    """`declarations` hold where the user gives no others. Cases must meet the `conditions`."""

    declarations: dict[str, str] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    takes_any_pool: bool = False  # it never copies a whole pool of pages, which may be 8 GiB
    reads_one_descale: bool = False  # of each tensor, whatever shape it is given


def is_transformers_interface(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return tuple(parameters)[: len(_TRANSFORMERS)] == _TRANSFORMERS


def _layout_in(parameter: inspect.Parameter | None) -> str:
    return _LAYOUTS.get(str(parameter.default), "") if parameter else ""


def meanings(module: str, parameters: Mapping[str, inspect.Parameter]) -> Meanings:
    """Of a function that is defined in that module. `parameters` are by name, in lower case."""
    found = Meanings()
    package = module.removeprefix("attncheck._adapters.for_").partition(".")[0]
    found.takes_any_pool = package in ("vllm", "sglang", "flashinfer", "flash_mla", "aiter")
    # vLLM's unified_attention, of which there are many copies.
    unified = {"cu_seqlens_q", "block_table", "out"} <= parameters.keys()
    found.reads_one_descale = unified or package == "vllm" or "kv_quant_mode" in parameters
    if package == "sageattention":  # its sums within a tile are fp16
        found.declarations["profile"] = "default+int8_scores+block_sums"
    if package in ("vllm", "flash_mla") and tuple(parameters)[:3] == ("q", "kv", "indices"):
        found.declarations |= {"layout": "thd", "lse": "bth"}
    if package == "fla" and "block_indices" in parameters:
        found.declarations["fixed"] = "causal=bottom_right"
        found.conditions.append("tq<=tk")
    if layout := _layout_in(parameters.get("tensor_layout")):
        found.declarations["layout"] = "b" + layout
    if package == "flashinfer" and _layout_in(parameters.get("kv_layout")) == "thd":
        found.declarations["layout"] = "thd"
    if package in ("vllm", "sglang"):
        found.declarations["causal"] = "bottom_right"  # new tokens follow the cached ones
    if package == "vllm" and "sliding_window" in parameters:
        found.declarations["window_includes_query"] = "True"
    if package == "sglang" and "sliding_window_size" in parameters:
        found.declarations["window_includes_query"] = "False"
    if module.startswith("vllm.v1.attention.ops."):
        # These take the left width for both sides, and ALiBi's distance with its sign.
        found.conditions.append("causal=none->window_right=window_left causal=none->alibi=none")
        if {"cu_seqlens_q", "block_table"} <= parameters.keys():  # and neither may be None
            found.conditions.append("varlen=packed page!=0")
    if is_transformers_interface(parameters):
        found.declarations |= {
            "layout": "bhtd",
            "output_layout": "bthd",
            "causal": "bottom_right",
            "lse": "False",  # the second result is the weights
            "window_includes_query": "True",
        }
        found.conditions += [
            # Its back ends align other lengths differently, so a model gives those a mask.
            "causal!=none->tq!=1->tk=tq",
            # A model's mask is [b, 1, tq, tk], holds the causal part too, and is finite. So a row
            # that sees no key has no defined result.
            "mask=none,causal mask!=none->causal=none mask!=none->tq<=tk",
            "bias=none,per_batch bias!=none->causal=none bias_inf=no",
        ]
    return found
