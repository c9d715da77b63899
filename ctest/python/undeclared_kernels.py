"""Kernels in NumPy with conventions and roundings that they do not declare, and look-alikes."""

import numpy as np
from numpy_kernels import exact, right


def _swapped(*tensors):
    return (x.swapaxes(1, 2) for x in tensors)


def _cut(x):
    """To tf32, as tensor cores take fp32 operands."""
    if x.dtype != np.float32:
        return x.astype(np.float32)
    return (np.ascontiguousarray(x).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def like_triton(q, k, v, causal, sm_scale):
    """Heads first, a top-left mask, the scale folded into K, and tf32."""
    assert q.dtype == k.dtype == v.dtype
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = _cut(q) @ _cut((k * np.float32(sm_scale)).astype(k.dtype)).swapaxes(2, 3)
    if causal:
        scores[..., ~np.tri(*scores.shape[2:], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return _cut(weights.astype(q.dtype)) @ _cut(v) / weights.sum(axis=-1, keepdims=True)


def stores_scores(q, k, v):
    q, k, v = _swapped(q, k, v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    products = (q.astype(np.float32) @ k.astype(np.float32).swapaxes(2, 3)).astype(q.dtype)
    scores = (products * q.shape[-1] ** -0.5).astype(np.float32)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights @ v / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2)


def like_transformers(query, key, value):
    return right(*_swapped(query, key, value))


def one_sequence(q, k, v):
    assert q.ndim == 3
    return right(q[None], k[None], v[None])[0]


def causal_and_unscaled(q, k, v):
    return exact(q, k, v, causal=True, scale=1, top_left=True)[0]


def like_sage(q, k, v, scale):
    """Heads first. Takes K's mean off in place, and multiplies Q and K in 8 bits."""

    def in_8_bits(x):
        step = np.abs(x.astype(np.float64)).max(axis=(2, 3), keepdims=True) / 127 + 1e-30
        return np.round(x / step) * step

    k -= k.mean(axis=2, keepdims=True)
    return right(*_swapped(in_8_bits(q), in_8_bits(k), v), scale=scale).swapaxes(1, 2)


def heads_first_and_wrong_in_bf16(q, k, v):
    """As a kernel is in Triton's interpreter."""
    return right(*_swapped(q, k, v)).swapaxes(1, 2) * (q.dtype.name != "bfloat16")


def ignores_causal(q, k, v, causal):
    return right(q, k, v)


def ignores_scale(q, k, v, scale=None):
    return right(q, k, v, scale=1)


def scale_slightly_off(q, k, v, scale):
    return right(q, k, v, scale=scale * 1.001)


def shifted_top_left(q, k, v, causal):
    padded = np.concatenate([q[:, :1], q], axis=1)
    return exact(padded, k, v, causal, top_left=True)[0][:, 1:]


def transposed_state(q, k, v, initial_state):
    """Linear attention whose state is [b, h, dv, d]."""
    q, k, v = (x.astype(np.float64) for x in _swapped(q, k, v))
    q = q * q.shape[-1] ** -0.5
    o, state = np.tril(q @ k.swapaxes(2, 3)) @ v, v.swapaxes(2, 3) @ k
    if initial_state is not None:
        o, state = o + q @ initial_state.swapaxes(2, 3), state + initial_state
    return o.swapaxes(1, 2), state


def wrong_without_a_positive_scale(q, k, v, scale):
    return right(q, k, v, scale=abs(scale))


def rounds_and_errs_when_long(q, k, v):
    return stores_scores(q, k, v) + (0.004 if q.shape[1] > 200 else 0)


def decodes_from_pages(query, key_cache, value_cache, block_tables, seq_lens):
    out = np.zeros((*query.shape[:2], value_cache.shape[3]), query.dtype)
    for i in np.flatnonzero(seq_lens):
        pages = block_tables[i, : -(-seq_lens[i] // key_cache.shape[1])]
        k, v = (np.concatenate(x[pages])[None, : seq_lens[i]] for x in (key_cache, value_cache))
        out[i] = exact(query[i][None, None], k, v)[0][0, 0]
    return out


def window_only_if_causal(q, k, v, causal, window_size=(-1, -1)):
    assert window_size[1] == -1 and (causal or window_size[0] == -1)
    return right(q, k, v, causal)


def wrong_without_pages(q, k, v, block_table, seqused_k, cache_batch_idx):
    def gather(x, i):
        return np.concatenate(x[block_table[i, : -(-seqused_k[i] // x.shape[1])]])[None]

    if block_table is None:
        return np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    return right(q, gather(k, 0)[:, : seqused_k[0]], gather(v, 0)[:, : seqused_k[0]])
