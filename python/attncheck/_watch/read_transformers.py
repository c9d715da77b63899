"""Reads a call through transformers' attention interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from attncheck._watch import read_torch
from attncheck._watch.call import Arguments, Call, Form, Shaped, Unreadable, flattened

_TENSORS = ("module", "query", "key", "value", "attention_mask")
_READ = ("dropout", "scaling", "is_causal", "sliding_window", "softcap", "position_bias")
_SINKS = ("s_aux", "sinks")


def _as_booleans(mask: Any) -> Any:
    """An additive mask that only hides keys, and leaves each query one."""
    visible = mask == 0
    if not ((visible | (mask <= torch.finfo(mask.dtype).min)).all() and visible.any(-1).all()):
        raise Unreadable("beside its position_bias, its mask adds a bias or hides a whole row")
    return visible


def _implied_mask(given: dict[str, Any], tq: int, tk: int) -> list[str]:
    """Without a mask, the function has to hide later and distant keys by itself."""
    causal = given.get("is_causal")
    causal = getattr(given["module"], "is_causal", True) if causal is None else causal
    if causal and 1 < tq != tk:
        raise Unreadable("it is causal without a mask, and its queries and keys differ in number")
    window = given.get("sliding_window")
    return ["causal=bottom_right"] * bool(causal) + [f"sliding_window={window}"] * bool(window)


def interface(
    operator: Shaped, name: str, function: Callable[..., Any], arguments: Arguments
) -> Call:
    """`name` is the implementation's, as in "eager"."""
    args, kwargs = arguments
    parameters = inspect.signature(function).parameters
    given = dict(zip([*_TENSORS, *list(parameters)[len(_TENSORS) :]], args, strict=False)) | kwargs
    module, q, k, v, mask = (given.get(x) for x in _TENSORS)
    assert q is not None and k is not None
    is_eager = name == "eager"
    inputs, bias = {"q": q, "k": k, "v": v}, given.get("position_bias")
    options = [f"{x}={given[x]}" for x in ("scaling", "softcap") if given.get(x) is not None]
    if bias is not None:
        inputs["bias"] = bias
    if mask is None:
        options += [] if is_eager else _implied_mask(given, q.shape[2], k.shape[2])
    elif hasattr(mask, "mask_mod"):
        inputs["mask"] = read_torch.dense_mask(mask, q, k)
    elif mask.dim() != 4:
        raise Unreadable(f"its attention_mask has {mask.dim()} axes, and not 4")
    elif mask.dtype == torch.bool or bias is not None:
        inputs["mask"] = mask if mask.dtype == torch.bool else _as_booleans(mask)
    else:
        inputs["bias"] = mask
    for sinks in (given[x] for x in _SINKS if given.get(x) is not None):
        inputs["sinks"] = sinks
    dropout = given.get("dropout") or 0
    if is_eager and not getattr(module, "training", True):
        dropout = 0
    options += [f"dropout={dropout}"] * (dropout > 0)
    # A model passes on much that is meant for others. Only what the function names can matter.
    known = (*_TENSORS, *_READ, *_SINKS)
    unread = [x for x in given if x in parameters and x not in known and given[x] is not None]

    def probe(q: Any, v: Any) -> Any:
        flat = {"position_bias": read_torch.without_scores(bias)} if bias is not None else {}
        rest = {x: value for x, value in given.items() if x not in _TENSORS} | flat
        return function(module, q, k, v, read_torch.without_scores(mask), **rest)[0].transpose(1, 2)

    profile = read_torch.matmul_profile("unfused" if is_eager else "default", q.device, q.dtype)
    form = Form(operator, f"transformers:{name}", profile, options, "bhtd", unread=unread)
    form.orders["o"] = "bthd"
    return Call(
        form,
        inputs,
        lambda result: {"o": next(flattened(result))},
        probe if is_eager and dropout > 0 else None,
    )
