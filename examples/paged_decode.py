"""Paged decoding in NumPy, with a bug. docs/how-to/check-a-serving-kernel.md finds it."""

import numpy as np

import attncheck


@attncheck.declare(layout="bhd", domain="dtype=fp16")
def decode(query, key_cache, value_cache, block_tables, seq_lens, scale):
    """query is [batch, hq, d]. The caches are [pages, page, hkv, d]."""
    page, hkv = key_cache.shape[1:3]
    out = np.zeros((*query.shape[:2], value_cache.shape[3]), np.float16)
    for i in np.flatnonzero(seq_lens):
        pages = block_tables[i, : -(-seq_lens[i] // page)]
        k, v = (np.concatenate(x[pages], dtype=np.float32) for x in (key_cache, value_cache))
        q = query[i].astype(np.float32).reshape(hkv, -1, query.shape[2])
        s = q @ k.transpose(1, 2, 0) * scale
        s[:, :, seq_lens[i] :] = -np.inf
        p = np.exp(s - s.max(axis=2, keepdims=True))
        out[i] = np.concatenate(p @ v.swapaxes(0, 1) / p.sum(axis=2, keepdims=True))
    return out
