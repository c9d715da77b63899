"""PyTorch's scaled_dot_product_attention, one back end at a time, and its varlen_attn."""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attncheck._adapters import flex
from attncheck._declare import Declarations, Unavailable, Unsupported, declare

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
# PyTorch's manual forbids attn_mask beside is_causal.
_MASKED = "mask!=none->causal=none bias!=none->causal=none"
_FUSED = "tq>=1 tk>=1 unit_stride=1"
# The math back end works in fp32 whatever it is given.
_MATH: Declarations = {"domain": _MASKED, "profile": "fp32+cast_operands"}
_DECLARED: dict[tuple[str, str], Declarations] = {
    ("math", "host"): _MATH,
    ("math", "cuda"): _MATH,
    ("flash", "host"): {
        "domain": f"{_FUSED} {_MASKED} dv=d bias.grad=0",
        "fixed": "dropout=0",
        # Its backward pass keeps dV in 16 bits between blocks of queries.
        "profile": "default+block_sums",
    },
    ("flash", "cuda"): {
        "domain": f"{_FUSED} dtype=fp16,bf16 d<=256 dv=d",
        "fixed": "mask=none bias=none",
        "causal": "bottom_right",
    },
    ("efficient", "cuda"): {
        "domain": f"{_FUSED} {_MASKED} d%8=0 dv%8=0 aligned=1 dropout!=0->b<=65535",
    },
    # It builds a plan on the host for each new shape.
    ("cudnn", "cuda"): {
        "domain": f"{_FUSED} {_MASKED} dtype=fp16,bf16 tk>=2 d%8=0 dv%8=0 d<=128 dv<=128 "
        "bias.grad=0",
        "workers": 12,
    },
}


def _refusal(error: RuntimeError, said: list[warnings.WarningMessage]) -> str:
    """PyTorch gives its reasons in warnings, among those of back ends that are switched off."""
    texts = [str(warning.message).partition(" (Triggered internally")[0] for warning in said]
    reasons = [x for x in texts if "not used because" not in x and "runtime disabled" not in x]
    return " ".join(reasons) or str(error)


def _autocast_if_needed(q: Any, k: Any, v: Any, mask: Any) -> Any:
    """Autocast would hide what a back end does with an fp32 mask beside 16-bit inputs."""
    place = q.device.type
    half = torch.get_autocast_dtype(place)
    mixed = {q.dtype, k.dtype, v.dtype} != {half} or (
        mask is not None and mask.dtype not in (torch.bool, torch.float32, half)
    )
    return torch.autocast(place, half, enabled=mixed and torch.is_autocast_enabled(place))


def _efficient_takes_gqa() -> bool:
    """Asks the installed PyTorch: 2.11 says no, and 2.16 says yes on NVIDIA's GPUs."""
    q, k = (torch.zeros(1, heads, 8, 8, dtype=torch.float16, device="cuda") for heads in (2, 1))
    # The last four are attn_mask, dropout_p, is_causal and enable_gqa.
    call = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, False, True)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return bool(torch.backends.cuda.can_use_efficient_attention(call))


def _sdpa(backend: str, device: str) -> Callable[..., Any]:
    if (backend, device) not in _DECLARED:
        raise Unavailable("this back end needs a GPU")
    declared = _DECLARED[backend, device].copy()
    if backend == "efficient" and not _efficient_takes_gqa():
        declared["domain"] += " hkv=hq"
    # On a GPU, flash takes is_causal for equal lengths only, and else a lower-right mask.
    lower_right = declared.get("causal") == "bottom_right"
    bias = importlib.import_module("torch.nn.attention.bias") if lower_right else None

    @declare(layout="bhtd", autocast=True, backward=True, guards_domain=True, compiles=False)
    def attention(
        q: Any,
        k: Any,
        v: Any,
        attn_mask: Any,
        dropout_p: float,
        is_causal: bool,
        scale: float | None = None,
    ) -> Any:
        autocast = _autocast_if_needed(q, k, v, attn_mask)
        if bias and is_causal and q.shape[2] != k.shape[2]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                attn_mask, is_causal = bias.causal_lower_right(q.shape[2], k.shape[2]), False
            if torch.is_autocast_enabled(q.device.type):  # which that mask's dispatch goes around
                q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        with (
            autocast,
            sdpa_kernel(_BACKENDS[backend]),
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            try:
                return torch.nn.functional.scaled_dot_product_attention(
                    q,
                    k,
                    v,
                    attn_mask=attn_mask,
                    dropout_p=dropout_p,
                    is_causal=is_causal,
                    scale=scale,
                    enable_gqa=q.shape[1] != k.shape[1],
                )
            except RuntimeError as error:
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    raise Unsupported(_refusal(error, said)) from None
                raise

    return declare(**declared)(attention)


def _varlen(device: str) -> Callable[..., Any]:
    if device != "cuda":
        raise Unavailable("varlen_attn needs a GPU")
    varlen = importlib.import_module("torch.nn.attention.varlen")
    takes = inspect.signature(varlen.varlen_attn).parameters
    if "window_size" not in takes:
        raise Unavailable(f"the varlen_attn of PyTorch {torch.__version__} has no window_size")

    @declare(
        domain=f"{_FUSED} b>=1 dtype=fp16,bf16 mixed=0 d%8=0 d<=256 dv=d",
        fixed="varlen=packed",
        # PyTorch 2.16 says this. 2.11 takes any scale.
        refusals="scale must be greater than 0",
        lse="bht",
        backward=True,
        compiles=False,
    )
    def attention(
        q: Any,
        k: Any,
        v: Any,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        max_seqlen_q: int,
        max_seqlen_k: int,
        causal: bool,
        window_size: tuple[int, int],
        scale: float | None = None,
    ) -> Any:
        gqa = {"enable_gqa": q.shape[1] != k.shape[1]} if "enable_gqa" in takes else {}
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return varlen.varlen_attn(
                *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
                return_aux=varlen.AuxRequest(lse=True),
                scale=scale,
                window_size=(window_size[0], 0) if causal else window_size,
                **gqa,
            )

    return attention


def adapter(backend: str, device: str) -> Callable[..., Any]:
    if backend == "flex":
        return flex.adapter(device)
    return _varlen(device) if backend == "varlen" else _sdpa(backend, device)
