"""Reads the calls of scaled_dot_product_attention and flex_attention."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from attncheck._adapters import for_torch
from attncheck._declare import Unavailable, declared_by
from attncheck._watch.call import Arguments, Call, Form, Shaped, Unreadable, flattened


@functools.cache
def _declared_profile(backend: str, place: str) -> str:
    with contextlib.suppress(Unavailable):
        return declared_by(for_torch.adapter(backend, place)).get("profile", "default")
    return "default"


def matmul_profile(profile: str, device: Any, dtype: Any) -> str:
    """That of code which multiplies with torch.matmul, under PyTorch's present settings."""
    if dtype != torch.float32:
        return profile
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None and device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        precision = "tf32"  # before PyTorch 2.9
    return profile + {"tf32": "+tf32", "bf16": "+default+bf16_operands"}.get(precision or "", "")


def without_scores(mask: Any) -> Any:
    """A mask that hides the same keys, and favours none of the others."""
    if mask is None or mask.dtype == torch.bool:
        return mask
    flat = mask.detach().masked_fill(mask.detach().isfinite(), 0)
    return flat.requires_grad_(mask.requires_grad)


def _four_axes(batch: tuple[int, ...]) -> Callable[[Any], Any]:
    """Any axes before the heads become one."""

    def view(x: Any) -> Any:
        x = x.reshape((1,) * (len(batch) + 3 - x.dim()) + x.shape)
        return x if len(batch) == 1 else x.expand(*batch, -1, -1, -1).reshape(-1, *x.shape[-3:])

    return view


def sdpa(operator: Shaped, function: Callable[..., Any], arguments: Arguments) -> Call:
    """As the dispatcher passes them: after autocast, and without the last arguments' defaults."""
    args, kwargs = arguments
    defaults: tuple[Any, ...] = (None, 0.0, False)
    q, k, v, mask, dropout, causal = args + defaults[len(args) - 3 :]
    backend = SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name
    backend = backend.lower().removesuffix("_attention")
    profile = _declared_profile(backend, "cuda" if q.is_cuda else "host")
    if backend == "math":
        in_16_bits = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        dtype = q.dtype if in_16_bits else torch.float32
        profile = matmul_profile("unfused" if in_16_bits else profile, q.device, dtype)
    inputs = {"q": q, "k": k, "v": v}
    if mask is not None:
        inputs["mask" if mask.dtype == torch.bool else "bias"] = mask
    options = ["causal=top_left"] * causal + [f"dropout={dropout}"] * (dropout > 0)
    options += [f"scale={kwargs['scale']}"] if kwargs.get("scale") is not None else []
    batch = tuple(torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))))
    views = dict.fromkeys([*inputs, "o"], _four_axes(batch or (1,)))
    if any(tuple(x.shape[:-3]) != batch for x in (q, k, v)):
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs.values()):
            raise Unreadable("q, k or v is broadcast along the batch, and has gradients")
        whole = _four_axes(batch)
        views |= dict.fromkeys("qkv", lambda x: whole(x.expand(*batch, *(1, *x.shape)[-3:])))
    if mask is not None and mask.requires_grad and len(batch) > 1 and mask.shape[:-3] != batch:
        raise Unreadable("its bias is broadcast along several batch axes, and has a gradient")

    def probe(q: Any, v: Any) -> Any:
        return function(q, k, v, without_scores(mask), dropout, causal, **kwargs)

    form = Form(operator, f"torch:{backend}", profile, options, "bhtd", views=views)
    return Call(form, inputs, lambda result: {"o": result}, probe if dropout > 0 else None)


def dense_mask(block_mask: Any, q: Any, k: Any) -> Callable[[range, range], Any]:
    """Gives a BlockMask as booleans, for some sequences and heads."""
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    (rows, columns), tq, tk, device = block_mask.BLOCK_SIZE, q.shape[2], k.shape[2], q.device

    def part(sequences: range, heads: range) -> Any:
        def shifted(b: Any, h: Any, query: Any, key: Any) -> Any:
            return block_mask.mask_mod(b + sequences.start, h + heads.start, query, key)

        blocks = block_mask.to_dense().bool()
        for axis, wanted in enumerate((sequences, heads)):
            if blocks.shape[axis] > 1:
                blocks = blocks.narrow(axis, wanted.start, len(wanted))
        blocks = blocks[:, :, torch.arange(tq, device=device) // rows]
        blocks = blocks[..., torch.arange(tk, device=device) // columns]
        return blocks & flex.create_mask(shifted, len(sequences), len(heads), tq, tk, device)

    return part


def flex(operator: Shaped, function: Callable[..., Any], arguments: Arguments) -> Call:
    given = inspect.signature(function).bind(*arguments[0], **arguments[1]).arguments
    q, k = given["query"], given["key"]
    inputs = {"q": q, "k": k, "v": given["value"]}
    if given.get("block_mask") is not None:
        inputs["mask"] = dense_mask(given["block_mask"], q, k)
    options = [f"scale={given['scale']}"] if given.get("scale") is not None else []
    has_lse = given.get("return_lse") or getattr(given.get("return_aux"), "lse", False)
    # Without torch.compile it works one operation at a time.
    compiled = hasattr(function, "_torchdynamo_orig_callable")
    profile = matmul_profile("default" if compiled else "unfused", q.device, q.dtype)
    form = Form(operator, "torch:flex", profile, options, "bhtd")
    names = ["o", "lse"] if has_lse else ["o"]
    return Call(
        form,
        inputs,
        lambda result: dict(zip(names, flattened(result), strict=False)),
        score_mod=given.get("score_mod"),
    )
