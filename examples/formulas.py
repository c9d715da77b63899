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


@attncheck.formula(like="gated_delta_rule", returns="o final_state")
def gated_delta_rule(q, k, v, g, beta, scale, initial_state=None):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    state = q.new_zeros(*k[:, 0].shape, v.shape[3]) if initial_state is None else initial_state
    rows = []
    tokens = (x.unsqueeze(3).unbind(1) for x in (q, k, v, g.exp()[..., None], beta[..., None]))
    for query, key, value, decay, rate in zip(*tokens, strict=True):
        state = decay * state
        state = state + key.mT * (rate * (value - key @ state))
        rows.append(query @ state)
    return scale * torch.stack(rows, dim=1)[..., 0, :], state


@attncheck.formula(
    q="b t hq d",
    k="b t h d",
    v="b t h dv",
    g="b t hq: log_gate",
    returns="b t hq dv",
    window_size=[None, 1, 7, 64],
    where="hq%h=0",
)
def forgetting_attention(q, k, v, g, scale=None, window_size=None):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    decay = g.cumsum(dim=1).mT
    s = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale + decay[..., None] - decay[..., None, :]
    age = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    hidden = (age < 0) | (age >= (window_size or q.shape[1]))
    return torch.einsum("bhqk,bkhd->bqhd", s.masked_fill(hidden, -torch.inf).softmax(dim=-1), v)


@attncheck.formula(q="b t h d", k="b t h d", v="b t h dv", returns="b t h dv")
def based(q, k, v, scale=None):
    s = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    weights = (1 + s + s**2 / 2).tril()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v) / (weights.sum(-1).mT[..., None] + 1e-6)


def causal_mask(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def softcap(score, b, h, q_idx, kv_idx):
    return 20 * torch.tanh(score / 20)


causal_flex = attncheck.flex(mask_mod=causal_mask)
softcap_flex = attncheck.flex(softcap, causal_mask)
