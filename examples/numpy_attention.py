"""Attention in NumPy, which stands in for your kernel in docs/how-to/. It needs no GPU."""

import numpy as np

import attncheck


@attncheck.declare(domain="dtype=fp16")
def attention(q, k, v, causal=False):
    """q is [batch, tq, hq, d]; k and v are [batch, tk, hkv, d]."""
    group = q.shape[2] // k.shape[2]
    k, v = (x.repeat(group, axis=2) for x in (k, v))
    q, k, v = (x.astype(np.float32).swapaxes(1, 2) for x in (q, k, v))
    s = q @ k.swapaxes(2, 3)
    s = s * q.shape[3] ** -0.5
    if causal:
        tq, tk = s.shape[2:]
        s = np.where(np.tri(tq, tk, tk - tq, dtype=bool), s, -np.inf)
    p = np.exp(s - s.max(axis=3, keepdims=True, initial=-3e38))
    o = p @ v / p.sum(axis=3, keepdims=True).clip(min=1)  # a query that sees no key gets 0
    return o.swapaxes(1, 2).astype(np.float16)
