"""vLLM's Triton decoding kernel, which wants scratch tensors from its caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attncheck._adapters.serving import library_module
from attncheck._declare import declare

PRELOADED = ("triton",)

_DOMAIN = (
    "dtype=fp16,bf16 mixed=0 contiguous=1 b>=1 tk>=1 d>=16 dv>=16 d<=576 dv<=512 page!=0"
    # A sequence has its own token, and only the path for groups of heads reads a latent cache.
    " lengths_k!=drawn mla=yes->hkv=1 mla=yes->hq>=2 mla=yes->dv=32,64,128,256,512"
)
# Without groups of heads, each product q·k is rounded to 16 bits, which errs as a rounded Q does.
_PROFILE = "default+scaled_query"


def adapter(name: str, device: str) -> Callable[..., Any]:
    module = library_module("vllm.v1.attention.ops.triton_decode_attention", device, is_triton=True)

    @declare(
        layout="bhd", lse="bht", domain=_DOMAIN, profile=_PROFILE, backward=False, compiles=True
    )
    def decode(
        q: Any,
        k_cache: Any,
        v_cache: Any,
        out: Any,
        block_table: Any,
        seq_lens: Any,
        scale: float,
        page_size: int,
        softcap: float,
        is_mla: bool,
        num_splits: int = 4,
    ) -> Any:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        parts = lse.new_empty(*q.shape[:2], num_splits, out.shape[-1] + 1)
        tensors = q, k_cache, v_cache, out, lse, block_table, seq_lens, parts
        module.decode_attention_fwd(*tensors, num_splits, scale, page_size, softcap, is_mla=is_mla)
        return out, lse

    return decode
