"""The two functions of flash-attn-4, which lie in flash_attn.cute."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from attncheck._declare import Unavailable, declare

_DOMAIN = (
    "dtype=fp16,bf16 mixed=0 d%8=0 dv%8=0 d>=8 dv>=8 d<=256 dv<=256"
    # Its manual asks for finite values in the rest of a page that holds whole tiles.
    " page>=64->unused=data"
)
# Limits on several features at once, which differ between GPUs.
_REFUSALS = (
    "is not supported on SM|SplitKV does not support|GQA backward (requires|assumes)"
    "|Paged KV does not support irregular head dim"
)


def adapter(name: str, device: str) -> Callable[..., Any]:
    try:
        cute = importlib.import_module("flash_attn.cute")
    except ModuleNotFoundError as error:
        raise Unavailable(f"it needs flash-attn-4, and there is no module {error.name}") from None
    if device != "cuda":
        raise Unavailable("FlashAttention needs a GPU")
    function = cute.flash_attn_varlen_func if name == "fa4_varlen" else cute.flash_attn_func
    deterministic = name == "fa4_deterministic"
    splits = torch.cuda.get_device_capability()[0] in (10, 11)
    return declare(
        op="softmax_attention",
        domain=_DOMAIN,
        fixed="" if splits else "splits=0",
        refusals=_REFUSALS,
        lse="bht",
        backward=True,
        deterministic="o lse dq dk dv" if deterministic else "",
        compiles=True,
        workers=8,
        packages=["flash-attn-4", "nvidia-cutlass-dsl"],
    )(functools.partial(function, return_lse=True, deterministic=deterministic))
