"""Right and wrong kernels in NumPy, whose workers start quickly."""

import ctypes
import time

import numpy as np

import attncheck


def exact(q, k, v, causal=False, scale=None, top_left=False):
    """The output and the LSE, worked out in fp64."""
    q, k, v = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[-1] ** -0.5 if scale is None else scale)
    tq, tk = scores.shape[2:]
    if causal:
        scores[..., ~np.tri(tq, tk, 0 if top_left else tk - tq, dtype=bool)] = -np.inf
    top = scores.max(axis=-1, keepdims=True, initial=-1e300)
    weights = np.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True)
    o = weights @ v / np.maximum(total, 1e-300)
    return o.transpose(0, 2, 1, 3), (top + np.log(total))[..., 0]


def right(q, k, v, causal=False, scale=None):
    return exact(q, k, v, causal, scale)[0]


def aliased(query, key, value, /, dropout_p=0.0, *, is_causal, sm_scale):
    return exact(query, key, value, is_causal, sm_scale, top_left=True)[0]


def no_options(q, k, v):
    return right(q, k, v)


def top_left(q, k, v, causal):
    return exact(q, k, v, causal, top_left=True)[0]


def always_causal(q, k, v):
    return right(q, k, v, causal=True)


def heads_first(q, k, v):
    return right(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


def unscaled(q, k, v):
    return right(q, k, v, scale=1)


def unscaled_by_default(q, k, v, scale=None):
    return right(q, k, v, scale=1 if scale is None else scale)


def lse_base_2(q, k, v):
    o, lse = exact(q, k, v)
    return o, lse / np.log(2)


def first_heads_only(q, k, v):
    heads = np.arange(q.shape[2]) % k.shape[2]
    return right(q, k[:, :, heads], v[:, :, heads])


def narrow(q, k, v, causal, scale):
    assert q.dtype == np.float32
    assert q.shape == k.shape == v.shape
    assert q.shape[1] % 16 == 0, "whole tiles only"
    assert q.shape[3] in (32, 64, 128)
    assert scale > 0
    return right(q, k, v, causal, scale)


def up_to_300_keys(q, k, v):
    assert k.shape[1] <= 300
    return right(q, k, v)


def refuses_odd_lengths(q, k, v):
    if q.shape[1] % 2:
        raise attncheck.Unsupported("an odd length")
    return right(q, k, v)


def raises_when_long(q, k, v):
    if q.shape[1] > 40:
        raise IndexError("past the table")
    return right(q, k, v)


def bad_launch(q, k, v):
    raise RuntimeError("CUDA error: invalid configuration argument")


def crashes_when_long(q, k, v):
    if q.shape[1] > 2:
        ctypes.string_at(0)
    return right(q, k, v)


def hangs(q, k, v):
    time.sleep(60)


def imports_slowly(q, k, v):
    import slow_to_build  # noqa: F401

    return right(q, k, v)


def flattens_heads(q, k, v):
    return right(q, k, v).reshape(*q.shape[:2], -1)


def returns_nothing(q, k, v):
    right(q, k, v)


def changes_input(q, k, v):
    o = right(q, k, v)
    k *= 2
    return o


def writes_past_input(q, k, v):
    np.lib.stride_tricks.as_strided(q, [q.size + 1], [q.itemsize])[-1] = 0
    return right(q, k, v)


def ignores_strides(q, k, v):
    dense = np.empty(q.shape, q.dtype).strides
    return right(np.lib.stride_tricks.as_strided(q, q.shape, dense), k, v)


def counts_on_recycling(q, k, v):
    o = right(q, k, v).astype(np.float32, order="C")
    o.copy()
    return np.empty_like(o)


def needs_more(q, k, v, rotary, causal=False):
    return right(q, k, v, causal)
