"""PyTorch's scaled_dot_product_attention, one back end at a time, and its flex_attention."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attncheck._declare import Declarations, Unavailable, Unsupported, declare

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_FUSED = "tq>=1 tk>=1 unit_stride=1"
# The math back end works in fp32 whatever it is given.
_MATH: Declarations = {"domain": "", "profile": "fp32+cast_operands"}
_DECLARED: dict[tuple[str, str], Declarations] = {
    ("math", "host"): _MATH,
    ("math", "cuda"): _MATH,
    ("flash", "host"): {"domain": f"{_FUSED} dv=d"},
    ("flash", "cuda"): {
        "domain": f"{_FUSED} dtype=fp16,bf16 d<=256 dv=d",
        "causal": "bottom_right",
        "workers": 6,
    },
    ("efficient", "cuda"): {"domain": f"{_FUSED} hkv=hq d%8=0 dv%8=0 aligned=1", "workers": 6},
    # It builds a plan on the host for each new shape.
    ("cudnn", "cuda"): {
        "domain": f"{_FUSED} dtype=fp16,bf16 tk>=2 d%8=0 dv%8=0 d<=128 dv<=128",
        "workers": 12,
    },
}


def _refusal(error: RuntimeError, said: list[warnings.WarningMessage]) -> str:
    """PyTorch gives its reasons in warnings, among those of back ends that are switched off."""
    texts = [str(warning.message).partition(" (Triggered internally")[0] for warning in said]
    reasons = [x for x in texts if "not used because" not in x and "runtime disabled" not in x]
    return " ".join(reasons) or str(error)


def _sdpa(backend: str, device: str) -> Callable[..., Any]:
    if (backend, device) not in _DECLARED:
        raise Unavailable("this back end needs a GPU")
    declared = _DECLARED[backend, device]
    # On a GPU, flash takes is_causal for equal lengths only, and else a lower-right mask.
    lower_right = declared.get("causal") == "bottom_right"
    bias = importlib.import_module("torch.nn.attention.bias") if lower_right else None

    @declare(layout="bhtd", autocast=True, backward=True, guards_domain=True, compiles=False)
    def attention(q: Any, k: Any, v: Any, is_causal: bool, scale: float | None = None) -> Any:
        mask = None
        if bias and is_causal and q.shape[2] != k.shape[2]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                mask, is_causal = bias.causal_lower_right(q.shape[2], k.shape[2]), False
            if torch.is_autocast_enabled(q.device.type):  # which that mask's dispatch goes around
                q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        with sdpa_kernel(_BACKENDS[backend]), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                return torch.nn.functional.scaled_dot_product_attention(
                    q,
                    k,
                    v,
                    attn_mask=mask,
                    is_causal=is_causal,
                    scale=scale,
                    enable_gqa=q.shape[1] != k.shape[1],
                )
            except RuntimeError as error:
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    raise Unsupported(_refusal(error, said)) from None
                raise

    return declare(**declared)(attention)


def _flex(device: str) -> Callable[..., Any]:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    # With fullgraph, whatever cannot be compiled is an error and never runs eagerly.
    compiled = torch.compile(flex.flex_attention, fullgraph=True, dynamic=True)
    on_gpu = device == "cuda"

    # Each scale and each mix of dtypes would be one more compilation.
    @declare(
        layout="bhtd",
        causal="by_name",
        domain=f"{_FUSED} b>=1 d>=16 dv>=16 d<=256 dv<=256 scale=default,0.3 mixed=0",
        backward=on_gpu,
        lse="bht" if on_gpu else False,
        autocast=True,
        compiles=True,
        workers=8,
    )
    def attention(q: Any, k: Any, v: Any, causal: str, scale: float | None = None) -> Any:
        tq, tk = q.shape[2], k.shape[2]
        mask = None
        if causal != "none":
            # As a tensor, so that every diagonal runs the same compiled code.
            shift = torch.tensor(tk - tq if causal == "bottom_right" else 0, device=q.device)
            mask = flex.create_block_mask(
                lambda b, h, query, key: key <= query + shift, None, None, tq, tk, device=q.device
            )
        options = {"block_mask": mask, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        if not on_gpu:
            return compiled(q, k, v, **options)
        o, extra = compiled(q, k, v, **options, return_aux=flex.AuxRequest(lse=True))
        return o, extra.lse

    return attention


def adapter(backend: str, device: str) -> Callable[..., Any]:
    return _flex(device) if backend == "flex" else _sdpa(backend, device)
