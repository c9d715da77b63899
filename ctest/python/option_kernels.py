"""NumPy kernels with the parameters that FlashAttention, PyTorch and FLA give their options."""

import itertools

import numpy as np


def dense(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    learnable_sink=None,
    mask=None,
    attn_bias=None,
):
    """The output and the LSE [b, h, t], worked out in fp64."""
    q, k, v = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    s = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale)
    tq, tk = s.shape[2:]
    ahead = np.arange(tk) - np.arange(tk - tq, tk)[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    if softcap:
        s = softcap * np.tanh(s / softcap)
    if alibi_slopes is not None:
        s = s - alibi_slopes.astype(np.float64)[:, None, None] * abs(ahead)
    if attn_bias is not None:
        s = s + attn_bias.astype(np.float64)
    visible = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    s = np.where(visible if mask is None else visible & mask, s, -np.inf)
    top = s.max(axis=3, initial=-1e300)
    lse = top + np.log(np.exp(s - top[..., None]).sum(axis=3))
    if learnable_sink is not None:
        lse = np.logaddexp(lse, learnable_sink.astype(np.float64)[:, None])
    p = np.exp(s - np.maximum(lse, -1e300)[..., None])
    if dropout_p:
        p = p * (np.random.random(p.shape) >= dropout_p) / (1 - dropout_p)
    return (p @ v).transpose(0, 2, 1, 3), lse


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
    """[total, h, d] in and out, and the LSE [h, total]."""
    assert max_seqlen_q == np.diff(cu_seqlens_q).max(initial=0)
    assert max_seqlen_k == np.diff(cu_seqlens_k).max(initial=0)
    o, lse = np.empty((*q.shape[:2], v.shape[2])), np.empty((q.shape[1], len(q)))
    for i in range(len(cu_seqlens_q) - 1):
        rows, keys = (slice(*x[i : i + 2]) for x in (cu_seqlens_q, cu_seqlens_k))
        (o[rows],), (lse[:, rows],) = dense(
            q[None, rows], k[None, keys], v[None, keys], causal=causal
        )
    return o, lse


def decode(q, k, v, cache_seqlens, page_table, k_scale=1.0, v_scale=1.0, num_splits=4):
    assert num_splits >= 1
    o = np.empty((*q.shape[:3], v.shape[3]))
    for i, length in enumerate(cache_seqlens):
        keys, values = (
            x[page_table[i]].reshape(1, -1, *x.shape[2:])[:, :length].astype(np.float64) * scale
            for x, scale in ((k, k_scale), (v, v_scale))
        )
        o[i] = dense(q[None, i], keys, values)[0][0]
    return o


def either_mask(q, k, v, attn_mask=None):
    is_bool = attn_mask is not None and attn_mask.dtype == bool
    return dense(q, k, v, **{"mask" if is_bool else "attn_bias": attn_mask})[0]


def masks_unused_slots(q, k, v, cache_seqlens=None):
    used = True if cache_seqlens is None else np.arange(k.shape[1]) < cache_seqlens[:, None]
    return dense(q, k, v, mask=np.broadcast_to(used, k.shape[:2])[:, None, None])[0]


def ignores_softcap(q, k, v, softcap=0.0):
    return dense(q, k, v)[0]


def refuses_softcap(q, k, v, softcap=0.0, window_size=(None, None)):
    assert not softcap
    assert -1 not in window_size
    return dense(q, k, v, window_size=[-1 if x is None else x for x in window_size])[0]


def drops_by_generator(q, k, v, dropout_p, rng):
    np.random.seed(rng.integers(2**32))
    return dense(q, k, v, dropout_p)[0]


def drops_without_seed(q, k, v, dropout_p):
    np.random.seed(0)
    return dense(q, k, v, dropout_p)[0]


def q8_keys(q, k, v):
    blocks = np.ascontiguousarray(k).reshape(*k.shape[:3], -1, 34)
    steps = blocks[..., :2].copy().view(np.float16).astype(np.float64)
    return dense(q, (steps * blocks[..., 2:].view(np.int8)).reshape(*k.shape[:3], -1), v)[0]


def gated_delta(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    q, k, v, g, beta = (x.astype(np.float64) for x in (q, k, v, g, beta))
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x / np.sqrt((x * x).sum(3, keepdims=True) + 1e-6) for x in (q, k))
    if cu_seqlens is None:
        sequences = [(i, range(q.shape[1])) for i in range(len(q))]
    else:
        assert (len(q), cu_seqlens.dtype) == (1, np.int64)
        sequences = [(0, range(*ends)) for ends in itertools.pairwise(cu_seqlens)]
    states = np.zeros((len(sequences), *q.shape[2:], v.shape[3]))
    if initial_state is not None:
        states += initial_state.astype(np.float64)
    o = np.empty_like(v)
    for state, (i, tokens) in zip(states, sequences, strict=True):
        for t in tokens:
            state *= np.exp(g[i, t])[:, None, None]
            change = beta[i, t, :, None] * (v[i, t] - np.einsum("hk,hkv->hv", k[i, t], state))
            state += k[i, t, :, :, None] * change[:, None]
            o[i, t] = np.einsum("hk,hkv->hv", q[i, t], state)
    o *= q.shape[3] ** -0.5 if scale is None else scale
    return o, states if output_final_state else None


def slots(q, k, v, s, g, initial_state=None, output_final_state=False):
    """GSA, whose states come and go as a pair."""
    q, k, v, s, g = (x.astype(np.float64) for x in (q, k, v, s, g))
    keys, values = initial_state or (0, 0)
    o = np.empty_like(v)
    for t in range(q.shape[1]):
        decay = np.exp(g[:, t])
        keys = keys * decay[:, :, None] + k[:, t, ..., None] * s[:, t, :, None]
        values = values * decay[..., None] + s[:, t, ..., None] * v[:, t, :, None]
        p = np.exp(np.einsum("bhk,bhkm->bhm", q[:, t], keys) * q.shape[3] ** -0.5)
        o[:, t] = np.einsum("bhm,bhmv->bhv", p / p.sum(2, keepdims=True), values)
    return o, [keys, values]


def scan(x, g):
    """It returns its last state without being asked."""
    o = np.zeros((len(x), x.shape[1] + 1, x.shape[2]))
    for t in range(x.shape[1]):
        o[:, t + 1] = np.exp(g[:, t].astype(np.float64)) * o[:, t] + x[:, t].astype(np.float64)
    return o[:, 1:], o[:, -1]


def scan_without_state(x, g):
    return scan(x, g)[0]


def scan_with_stale_state(x, g):
    return scan(x, g)[0], scan(x[:, :-1], g[:, :-1])[1]


def mamba_2(
    x, dt, A, B, C, initial_states=None, seq_idx=None, cu_seqlens=None, return_final_states=False
):
    """With Mamba's conventions: states are [b, h, dv, d], and only seq_idx starts a sequence."""
    x, dt, A, B, C = (y.astype(np.float64) for y in (x, dt, A, B, C))
    B, C = (np.repeat(y, x.shape[2] // y.shape[2], axis=2) for y in (B, C))
    state = np.zeros((len(x), *x.shape[2:], B.shape[3]))
    if initial_states is not None:
        state += initial_states.astype(np.float64)
    o = np.empty_like(x)
    for t in range(x.shape[1]):
        if seq_idx is not None and t:
            state[seq_idx[:, t] != seq_idx[:, t - 1]] = 0
        state *= np.exp(dt[:, t] * A)[..., None, None]
        state += (dt[:, t, :, None] * x[:, t])[..., None] * B[:, t, :, None]
        o[:, t] = np.einsum("bhvd,bhd->bhv", state, C[:, t])
    return (o, state) if return_final_states else o
