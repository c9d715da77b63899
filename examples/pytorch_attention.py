"""Attention in plain PyTorch, with nothing declared.

attncheck verify examples/pytorch_attention.py:attention
"""

import torch


def attention(q, k, v, causal=False, scale=None):
    """q is [b, tq, hq, d]; k and v have hkv heads and tk tokens."""
    group = q.shape[2] // k.shape[2]
    keys, values = (x.float().repeat_interleave(group, dim=2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * scale
    tq, tk = scores.shape[-2:]
    hidden = torch.full((tq, tk), causal, device=q.device).triu(tk - tq + 1)
    # A query that sees no key gets zeros, where a softmax over -inf alone would give NaN.
    blind = hidden.all(dim=-1, keepdim=True)
    weights = scores.masked_fill(hidden & ~blind, -torch.inf).softmax(dim=-1) * ~blind
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype)
