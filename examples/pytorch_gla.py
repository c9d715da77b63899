"""Gated linear attention in plain PyTorch, with FLA's parameters.

attncheck verify examples/pytorch_gla.py:gla --op gla
"""

import torch


def gla(q, k, v, g, scale=None, initial_state=None, output_final_state=False):
    """q, k and the log gates g are [b, t, h, d], v is [b, t, h, dv], and a state [b, h, d, dv]."""
    dtype = v.dtype
    q, k, v, g = (x.float() for x in (q, k, v, g))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    state = q.new_zeros(len(q), *q.shape[2:], v.shape[3])
    if initial_state is not None:
        state = state + initial_state
    rows = []
    for query, key, value, gate in zip(*(x.unbind(1) for x in (q, k, v, g)), strict=True):
        state = gate.exp()[..., None] * state + key[..., None] * value[..., None, :]
        rows.append(scale * (query[..., None] * state).sum(dim=-2))
    return torch.stack(rows, dim=1).to(dtype), state if output_final_state else None
