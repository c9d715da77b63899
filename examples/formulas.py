"""Operators that attncheck lacks, each from a few lines of PyTorch, and kernels for them.

attncheck verify examples/formulas.py:sigmoid_kernel --op examples/formulas.py:sigmoid_attention
attncheck verify flash --op examples/formulas.py:softmax
attncheck verify chunk_gla --op examples/formulas.py:gla
"""

import torch
from torch.nn.functional import logsigmoid, pad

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
    inputs = q[..., None, :], k[..., None], v[..., None, :], g.exp()[..., None]
    for query, key, value, decay in zip(*(x.unbind(1) for x in inputs), strict=True):
        state = decay * state + key * value
        rows.append(query @ state)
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


def scores(q, k):
    """[b, hq, tq, tk]. Each KV head serves a group of query heads."""
    return torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2))


def weighted(weights, v):
    v = v.repeat_interleave(weights.shape[1] // v.shape[2], dim=2)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


# The next five are operators of FLA, with the parameters of its kernels.
GQA = {"q": "b t hq d", "k": "b t h d", "v": "b t h dv", "where": "hq%h=0"}


@attncheck.formula(**GQA, g="b t hq: log_gate", window_size=[None, 1, 7, 64], returns="b t hq dv")
def forgetting_attention(q, k, v, g, scale=None, window_size=None):
    decay = g.cumsum(dim=1).mT
    s = scores(q, k) * scale + decay[..., None] - decay[..., None, :]
    age = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    hidden = (age < 0) | (age >= (window_size or q.shape[1]))
    return weighted(s.masked_fill(hidden, -torch.inf).softmax(dim=-1), v)


@attncheck.formula(q="b t h d", k="b t h d", v="b t h dv", returns="b t h dv")
def based(q, k, v, scale=None, use_norm=True):
    s = scores(q, k) * scale
    weights = (1 + s + s**2 / 2).tril()
    return weighted(weights, v) / (weights.sum(-1).mT[..., None] + 1e-6 if use_norm else 1)


@attncheck.formula(q="b t h d", k="b t h d", v="b t h dv", returns="b t h dv")
def rebased(q, k, v, use_scale=True, use_normalize=True):
    weights = (scores(q, k) * (q.shape[-1] ** -0.5 if use_scale else 1)).square().tril()
    return weighted(weights, v) / (weights.sum(-1).mT[..., None] + 1e-5 if use_normalize else 1)


@attncheck.formula(**GQA, returns={"o": "b t hq dv", "rest": "b t hq"})
def stick_breaking(q, k, v, scale=None, attend_current=False):
    """From the nearest key backwards, each takes its sigmoid's share of what is left."""
    s, diagonal = scores(q, k) * scale, 0 if attend_current else -1
    kept = logsigmoid(-s).tril(diagonal)
    left = pad(kept[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)
    weights = (logsigmoid(s) + left).exp().tril(diagonal)
    return weighted(weights, v), kept.sum(-1).exp().mT


@attncheck.formula(
    q="b t h d",
    k="b t h d: unit",
    v="b t h dv",
    p="b t h d: unit",
    g="b t h: log_gate",
    beta="b t h: fraction",
    returns="b t h dv",
)
def comba(q, k, v, p, g, beta, scale=None):
    """A gated delta rule that reads the state with p, before it decays."""
    state, rows = q.new_zeros(*k[:, 0].shape, v.shape[3]), []
    inputs = q, k, v, p, g.exp()[..., None], beta[..., None]
    tokens = zip(*(x.unsqueeze(3).unbind(1) for x in inputs), strict=True)
    for query, key, value, probe, decay, rate in tokens:
        state = decay * state + key.mT * (rate * (value - probe @ state))
        rows.append(query @ state)
    return scale * torch.stack(rows, dim=1)[..., 0, :]


def causal_mask(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def softcap(score, b, h, q_idx, kv_idx):
    return 20 * torch.tanh(score / 20)


def same_document(b, h, q_idx, kv_idx):
    """Causal within documents that start at these tokens."""
    mine, its = (sum(i >= start for start in (5, 6, 64, 129)) for i in (q_idx, kv_idx))
    return (mine == its) & (q_idx >= kv_idx)


documents = attncheck.flex(mask_mod=same_document, where="tq<=1024 tk<=1024")
causal_flex = attncheck.flex(mask_mod=causal_mask)
softcap_flex = attncheck.flex(softcap, causal_mask)
