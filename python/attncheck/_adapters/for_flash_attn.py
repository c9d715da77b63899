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
    # Head dims on each GPU, and `deterministic` in the backward pass of SM120.
    "not supported on SM",
    # The backward pass on SM8x, and that of sinks on SM120.
    "Unsupported compute capability. Supported: 9",
    "Learnable sink backward is supported on SM",
    r"forward needs \d+ bytes of shared memory",
    "SplitKV does not support",
    "GQA backward (requires|assumes|need)",
    "Paged KV does not support irregular head dim",
    "paged KV requires head dimensions divisible by",
)


def _profile(major: int, minor: int) -> str:
    """On SM100 and SM110 a cubic stands in for some calls of exp2. On SM103 and SM107 none does."""
    emulates_exp = major == 11 or (major == 10 and minor < 3)
    return "default+polynomial_exp" if emulates_exp else "default"


def adapter(name: str, device: str) -> Callable[..., Any]:
    try:
        cute = importlib.import_module("flash_attn.cute")
    except ModuleNotFoundError as error:
        raise Unavailable(f"it needs flash-attn-4, and there is no module {error.name}") from None
    if device != "cuda":
        raise Unavailable("FlashAttention needs a GPU")
    function = cute.flash_attn_varlen_func if name == "fa4_varlen" else cute.flash_attn_func
    deterministic = name == "fa4_deterministic"
    major, minor = torch.cuda.get_device_capability()
    return declare(
        op="softmax_attention",
        domain=_DOMAIN,
        # It loads whole tiles, and promises nothing for the pages behind a window.
        fixed="freed=data" if major in (10, 11) else "freed=data splits=0",
        refusals="|".join(_REFUSALS),
        profile=_profile(major, minor),
        lse="bht",
        backward=True,
        deterministic="o lse dq dk dv" if deterministic else "",
        compiles=True,
        packages=["flash-attn-4", "nvidia-cutlass-dsl"],
    )(functools.partial(function, return_lse=True, deterministic=deterministic))
