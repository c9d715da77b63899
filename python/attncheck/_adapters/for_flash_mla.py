"""FlashMLA's dense decoding, which wants a schedule made for each call's lengths."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from attncheck._adapters.serving import library_module
from attncheck._declare import declare

_DOMAIN = "dtype=fp16,bf16 mixed=0 contiguous=1 b>=1 tq>=1 tk>=1 hkv=1 d=576 dv=512 page=64"


def adapter(name: str, device: str) -> Callable[..., Any]:
    library = library_module("flash_mla", device)

    @declare(domain=_DOMAIN, lse="bht", lse_empty=math.inf, backward=False)
    def decode(
        q: Any,
        k_cache: Any,
        block_table: Any,
        cache_seqlens: Any,
        head_dim_v: int,
        scale: float,
        causal: bool,
    ) -> Any:
        schedule = library.get_mla_metadata(cache_seqlens, q.shape[1] * q.shape[2], 1)
        tensors = q, k_cache, block_table, cache_seqlens, head_dim_v, *schedule
        return library.flash_mla_with_kvcache(*tensors, softmax_scale=scale, causal=causal)

    return decode
