"""FlashInfer's batch wrappers, each of which is planned and then run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attncheck._adapters.serving import library_module
from attncheck._declare import declare

_WORKSPACE_BYTES = 128 << 20  # as its manual advises
_DOMAIN = "dtype=fp16,bf16 mixed=0 contiguous=1 b>=1 tq>=1 tk>=1 lengths_k!=drawn"
_CAUSAL = "causal!=none->tq<=tk causal!=none->lengths_k=full,same"  # else it refuses


def _workspace(q: Any) -> Any:
    return q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)


def _batch_prefill(library: Any) -> Callable[..., Any]:
    @declare(layout="thd", domain=f"{_DOMAIN} {_CAUSAL} d=64,128,256 dv=d")
    def batch_prefill(
        q: Any,
        k: Any,
        v: Any,
        qo_indptr: Any,
        kv_indptr: Any,
        kv_indices: Any,
        kv_last_page_len: Any,
        num_kv_heads: int,
        page_size: int,
        kv_layout: str,
        causal: bool,
        scale: float,
        window_left: int,
        softcap: float,
    ) -> Any:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(q), kv_layout)
        wrapper.plan(
            *(qo_indptr, kv_indptr, kv_indices, kv_last_page_len),
            *(q.shape[1], num_kv_heads, q.shape[2], page_size),
            causal=causal,
            sm_scale=scale,
            window_left=window_left,
            logits_soft_cap=softcap,
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
        )
        return wrapper.run(q, (k, v), return_lse=True)

    return batch_prefill


def _batch_decode(library: Any) -> Callable[..., Any]:
    @declare(layout="bhd", domain=f"{_DOMAIN} d=64,128,256 dv=d", refusals="Unsupported group_size")
    def batch_decode(
        q: Any,
        k: Any,
        v: Any,
        kv_indptr: Any,
        kv_indices: Any,
        kv_last_page_len: Any,
        num_kv_heads: int,
        page_size: int,
        kv_layout: str,
        scale: float,
        window_left: int,
        softcap: float,
    ) -> Any:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(_workspace(q), kv_layout)
        wrapper.plan(
            *(kv_indptr, kv_indices, kv_last_page_len),
            *(q.shape[1], num_kv_heads, q.shape[2], page_size),
            sm_scale=scale,
            window_left=window_left,
            logits_soft_cap=softcap,
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
        )
        return wrapper.run(q, (k, v), return_lse=True)

    return batch_decode


def _mla(library: Any) -> Callable[..., Any]:
    @declare(layout="thd", domain=f"{_DOMAIN} {_CAUSAL} d=576 dv=512")
    def mla(
        q_nope: Any,
        q_pe: Any,
        ckv_cache: Any,
        kpe_cache: Any,
        qo_indptr: Any,
        kv_indptr: Any,
        kv_indices: Any,
        kv_len_arr: Any,
        page_size: int,
        causal: bool,
        scale: float,
    ) -> Any:
        wrapper = library.mla.BatchMLAPagedAttentionWrapper(_workspace(q_nope))
        wrapper.plan(
            *(qo_indptr, kv_indptr, kv_indices, kv_len_arr),
            *(q_nope.shape[1], q_nope.shape[2], q_pe.shape[2], page_size),
            *(causal, scale, q_nope.dtype, ckv_cache.dtype),
        )
        return wrapper.run(q_nope, q_pe, ckv_cache, kpe_cache, return_lse=True)

    return mla


def adapter(name: str, device: str) -> Callable[..., Any]:
    make = {"batch_prefill": _batch_prefill, "batch_decode": _batch_decode, "mla": _mla}[name]
    return declare(
        lse="bth", lse_base=2, backward=False, compiles=True, packages=["flashinfer-python"]
    )(make(library_module("flashinfer", device)))
