"""Operators that attncheck lacks, each from a few lines of PyTorch, and kernels for them.

attncheck verify examples/formulas.py:sigmoid_kernel --op examples/formulas.py:sigmoid_attention
attncheck verify flash --op examples/formulas.py:softmax
attncheck verify chunk_gla --op examples/formulas.py:gla
"""

import torch

import attncheck


@attncheck.formula(q="b tq h d", k="b tk h d", v="b tk h dv", returns="b tq h dv")
def sigmoid_attention(q, k, v):
    s = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("bhqk,bkhd->bqhd", s.sigmoid(), v)


def sigmoid_kernel(q, k, v):
    """As a tensor-core kernel does it: tiles of keys, rounded weights, and sums in fp32."""
    dtype = q.dtype
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    o = 0
    for keys, values in zip(k.split(64, dim=2), v.split(64, dim=2), strict=True):
        weights = torch.sigmoid(q @ keys.mT * q.shape[-1] ** -0.5)
        o = o + weights.to(dtype).float() @ values
    return o.transpose(1, 2).to(dtype)


@attncheck.formula(like="softmax_attention", returns="o lse")
def softmax(q, k, v, causal, scale):
    """With `like`, it has the signature of a built-in operator, and takes its kernels."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    s = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    tq, tk = s.shape[-2:]
    last = {"none": tk, "top_left": 0, "bottom_right": tk - tq}[causal]
    hidden = torch.ones(tq, tk, dtype=torch.bool).triu(last + 1)
    s = s.masked_fill(hidden, -torch.inf)
    p = s.softmax(dim=-1).masked_fill(hidden, 0)  # a query that sees no key has NaNs until here
    return torch.einsum("bhqk,bkhd->bqhd", p, v), s.logsumexp(dim=-1).mT


@attncheck.formula(like="gla", returns="o final_state")
def gla(q, k, v, g, scale, initial_state=None):
    state = 0 if initial_state is None else initial_state
    rows = []
    for query, key, value, decay in zip(*(x.unbind(1) for x in (q, k, v, g.exp())), strict=True):
        state = decay[..., None] * state + key[..., None] * value[..., None, :]
        rows.append(query[..., None, :] @ state)
    return scale * torch.stack(rows, dim=1)[..., 0, :], state
