"""The module and the mask that a model of transformers passes to its attention function."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from attncheck._declare import Unsupported


class _Lacking(Unsupported, AttributeError):
    """A refusal, unless the function asked with hasattr or with a default."""


class _Config(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise _Lacking(f"it reads module.config.{name}, which attncheck's module does not have")


class _Module(torch.nn.Module):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        raise _Lacking(f"it reads module.{name}, which attncheck's module does not have")


def module(numbers: Mapping[str, float], causal: bool, sinks: Any) -> Any:
    """`numbers` are the case's sizes and options."""
    heads, kv_heads, head_dim = (int(numbers[x]) for x in ("hq", "hkv", "d"))
    shared = {
        "head_dim": head_dim,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_dropout": numbers["dropout"],
    }
    made = _Module().train(numbers["dropout"] > 0)
    vars(made).update(
        shared,
        config=_Config(**shared, hidden_size=heads * head_dim),
        num_heads=heads,
        num_key_value_groups=heads // max(kv_heads, 1),
        scaling=numbers["scale"],
        is_causal=causal,
        layer_idx=0,
    )
    if sinks is not None:  # a function may ask with hasattr
        vars(made)["sinks"] = sinks
    return made


def additive(mask: Any, batch: int, dtype: str) -> Any:
    """Of a mask that is true where a key is visible. Every back end takes this form."""
    kind = getattr(torch, dtype)
    zeros = torch.zeros(batch, *mask.shape[1:], dtype=kind, device=mask.device)
    return zeros.masked_fill(~mask, torch.finfo(kind).min)
