"""PyTorch's flex_attention, compiled, with each option written as its users write it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from attncheck._declare import declare


def _element(tensor: Any, *at: Any) -> Any:
    """Of a mask or a bias, whose axes of size 1 are shared."""
    return tensor[tuple(i if size > 1 else 0 for i, size in zip(at, tensor.shape, strict=True))]


def _score_mod(shift: Any, softcap: Any, slopes: Any, bias: Any) -> Callable[..., Any] | None:
    def modified(score: Any, b: Any, h: Any, query: Any, key: Any) -> Any:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if slopes is not None:
            score = score - slopes[h] * (query + shift - key).abs()
        if bias is not None:
            score = score + _element(bias, b, h, query, key)
        return score

    return None if softcap is None and slopes is None and bias is None else modified


def _mask_mod(first: Any, last: Any, mask: Any) -> Callable[..., Any]:
    def visible(b: Any, h: Any, query: Any, key: Any) -> Any:
        near = (key >= query + first) & (key <= query + last)
        return near if mask is None else near & _element(mask, b, h, query, key)

    return visible


def adapter(device: str) -> Callable[..., Any]:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    # With fullgraph, whatever cannot be compiled is an error and never runs eagerly.
    compiled = torch.compile(flex.flex_attention, fullgraph=True, dynamic=True)
    on_gpu = device == "cuda"

    # Each scale and each mix of dtypes would be one more compilation.
    @declare(
        layout="bhtd",
        causal="by_name",
        domain="tq>=1 tk>=1 unit_stride=1 b>=1 d>=16 dv>=16 d<=256 dv<=256 scale=default,0.3 "
        "mixed=0",
        backward=on_gpu,
        lse="bht" if on_gpu else False,
        autocast=True,
        compiles=True,
    )
    def attention(
        q: Any,
        k: Any,
        v: Any,
        causal: str,
        window_size: tuple[int, int],
        softcap: float,
        alibi_slopes: Any,
        mask: Any,
        bias: Any,
        scale: float | None = None,
    ) -> Any:
        # As tensors, so that every diagonal, window and cap runs the same compiled code.
        def held(number: float) -> Any:
            return torch.tensor(number, device=q.device)

        tq, tk = q.shape[2], k.shape[2]
        shift = 0 if causal == "top_left" else tk - tq
        left, right = window_size[0], window_size[1] if causal == "none" else 0
        blocks = None
        if left >= 0 or right >= 0 or mask is not None:
            left, right = (x if 0 <= x < tq + tk else tq + tk for x in (left, right))
            b, h = (None, None) if mask is None else (n if n > 1 else None for n in mask.shape[:2])
            visible = _mask_mod(held(shift - left), held(shift + right), mask)
            blocks = flex.create_block_mask(visible, b, h, tq, tk, device=q.device)
        options = {
            "score_mod": _score_mod(
                held(shift), held(softcap) if softcap else None, alibi_slopes, bias
            ),
            "block_mask": blocks,
            "scale": scale,
            "enable_gqa": q.shape[1] != k.shape[1],
        }
        if not on_gpu:
            return compiled(q, k, v, **options)
        o, extra = compiled(q, k, v, **options, return_aux=flex.AuxRequest(lse=True))
        return o, extra.lse

    return attention
