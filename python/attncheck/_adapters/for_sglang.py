"""SGLang's Triton kernels, which want scratch tensors, and the new tokens beside the pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attncheck._adapters.serving import library_module
from attncheck._declare import declare

PRELOADED = ("triton",)

_DOMAIN = (
    "dtype=fp16,bf16 mixed=0 contiguous=1 b>=1 tq>=1 tk>=1 d>=16 dv>=16 d<=256 dv<=256 scale>0"
)
_MOST_SPLITS = 8


def _decode(function: Callable[..., Any]) -> Callable[..., Any]:
    @declare(layout="bhd", domain=f"{_DOMAIN} lengths_k!=drawn splits<={_MOST_SPLITS}")
    def decode(
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        kv_indptr: Any,
        kv_indices: Any,
        scale: float,
        softcap: float,
        sinks: Any = None,
        num_splits: int = 4,
    ) -> None:
        lses = q.new_empty(*q.shape[:2], _MOST_SPLITS, dtype=torch.float32)
        parts = lses.new_empty(*lses.shape, out.shape[-1])
        splits = kv_indptr.new_full([len(q)], num_splits)
        tensors = q, k, v, out, kv_indptr, kv_indices, parts, lses, splits
        function(*tensors, _MOST_SPLITS, scale, 1.0, 1.0, logit_cap=softcap, sinks=sinks)

    return decode


def _extend(function: Callable[..., Any]) -> Callable[..., Any]:
    @declare(
        layout="thd",
        fixed="freed=data",  # a server leaves the slots that it has freed out of kv_indices
        # The queries are the last keys of their sequences.
        domain=f"{_DOMAIN} tq<=tk lengths_k=full,same tree!=none->causal!=none",
    )
    def extend(
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        qo_indptr: Any,
        kv_indptr: Any,
        kv_indices: Any,
        max_seqlen_q: int,
        causal: bool,
        scale: float,
        softcap: float,
        sliding_window_size: int = -1,
        sinks: Any = None,
        tree_mask: Any = None,
        positions: Any = None,  # it has no use for them, so a window follows the index
    ) -> None:
        queries, keys = qo_indptr.diff().tolist(), kv_indptr.diff().tolist()
        slots = kv_indices.split(keys)
        cached = torch.cat([x[: len(x) - n] for x, n in zip(slots, queries, strict=True)])
        new = torch.cat([x[len(x) - n :] for x, n in zip(slots, queries, strict=True)]).long()
        mask = mask_indptr = None
        if tree_mask is not None:
            rows = [
                x[0, :n, :m].flatten() for x, n, m in zip(tree_mask, queries, keys, strict=True)
            ]
            mask = torch.cat(rows)
            mask_indptr = kv_indptr.new_tensor([0, *map(len, rows)]).cumsum(0)
        tensors = q, k[new], v[new], out, k, v, qo_indptr, kv_indptr - qo_indptr, cached
        options = mask, causal, mask_indptr, max_seqlen_q, 1.0, 1.0, scale, softcap
        function(
            *tensors,
            *options,
            sliding_window_size=sliding_window_size,
            sinks=sinks,
            window_kv_offsets=torch.zeros_like(qo_indptr),  # no prefix is cut to its window
        )

    return extend


def adapter(name: str, device: str) -> Callable[..., Any]:
    module = library_module(
        f"sglang.kernels.ops.attention.{name}_attention", device, is_triton=True
    )
    kernel = (_decode if name == "decode" else _extend)(getattr(module, f"{name}_attention_fwd"))
    return declare(backward=False, compiles=True)(kernel)
