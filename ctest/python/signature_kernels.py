"""Functions with the signatures that real kernels have. All compute in fp64."""

import enum

import numpy as np


def attend(q, k, v, causal=False, scale=None, left=-1):
    """Of [..., t, h, d] arrays."""
    groups = q.shape[-2] // k.shape[-2]
    q, k, v = (x.astype(np.float64) for x in (q, k.repeat(groups, -2), v.repeat(groups, -2)))
    scores = np.einsum("...qhd,...khd->...hqk", q, k)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    tq, tk = scores.shape[-2:]
    behind = np.arange(tq)[:, None] + tk - tq - np.arange(tk)
    visible = ((behind >= 0) | (not causal)) & ((behind <= left) | (left < 0))
    scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("...hqk,...khd->...qhd", weights, v)


def into(q, k, v, out, causal):
    out[...] = attend(q, k, v, causal)


def optionally_into(q, k, v, out=None):
    out = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype) if out is None else out
    out[...] = attend(q, k, v)
    return out


def into_heads_first(q, k, v, out):
    assert out.flags.c_contiguous
    out[...] = attend(q, k, v).swapaxes(1, 2)


def spill(array):
    """Writes the element after a dense array."""
    np.lib.stride_tricks.as_strided(array, [array.size + 1], [array.itemsize])[-1] = 1


def writes_past_out(q, k, v, out):
    into(q, k, v, out, False)
    spill(out)


def skips_a_row_of_out(q, k, v, out):
    out[:, 1:] = attend(q, k, v)[:, 1:]


def ignores_out(q, k, v, out=None):
    return attend(q, k, v)


def packed_qkv(qkv, causal):
    return attend(*np.moveaxis(qkv, 2, 0), causal)


def packed_kv(q, kv):
    return attend(q, kv[:, :, 0], kv[:, :, 1])


def changes_packed_k(qkv):
    o = packed_qkv(qkv, False)
    qkv[:, :, 1] *= 2
    return o


def writes_past_qkv(qkv):
    spill(qkv)
    return packed_qkv(qkv, False)


def no_batch(q, k, v, causal):
    assert q.ndim == 3
    return attend(q, k, v, causal)


def merged_heads(q, k, v, num_heads, num_kv_heads, head_dim):
    b, tq, _ = q.shape
    k, v = (x.reshape(b, x.shape[1], num_kv_heads, -1) for x in (k, v))
    return attend(q.reshape(b, tq, num_heads, head_dim), k, v).reshape(b, tq, -1)


def names_its_layout(q, k, v, tensor_layout="HND"):
    return attend(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


def counts_the_query(q, k, v, causal, sliding_window):
    return attend(q, k, v, causal, left=sliding_window - 1 if sliding_window else -1)


def has_a_setting(q, k, v, tile, mode):
    assert (tile, mode) == ((16, 32), "fast")
    return attend(q, k, v)


def indexed_by_token(q, k, v, qo_indptr, kv_indices): ...


def with_starts(q, k, v, o, b_start_loc, b_seq_len, max_input_len, is_causal=True):
    assert max(b_seq_len) == max_input_len
    for start, length in zip(b_start_loc, b_seq_len, strict=True):
        own = slice(start, start + length)
        o[own] = attend(q[own], k[own], v[own], is_causal)


class Mode(enum.IntEnum):
    NONE = 0
    FP8_PER_TENSOR = 1


def paged(
    q,
    key_cache,
    value_cache,
    out,
    query_start_loc,
    seq_lens,
    block_table,
    q_descale,
    k_descale,
    v_descale,
    kv_quant_mode=Mode.NONE,
):
    assert q_descale is None
    for i, length in enumerate(seq_lens):
        k, v = (
            x[block_table[i]].reshape(-1, *x.shape[2:])[:length].astype(np.float64)
            for x in (key_cache, value_cache)
        )
        if kv_quant_mode == Mode.FP8_PER_TENSOR:
            k, v = k * k_descale[i, :, None], v * v_descale[i, :, None]
        own = slice(*query_start_loc[i : i + 2])
        out[own] = attend(q[own], k, v)


def other_names(a, b, c, tile=16, is_causal=False):
    return attend(a, b, c, is_causal)


def one_other_name(q, memory, v, /, tile=16, causal=False):
    return attend(q, memory, v, causal)


def unnamed(*tensors, causal):
    return attend(*tensors, causal)


class WithApply:
    @classmethod
    def apply(cls, *arguments):
        return cls.forward(None, *arguments)

    @staticmethod
    def forward(ctx, a, b, c, causal):
        return attend(a, b, c, causal)


def like_mamba(hidden, dt, A, B, C, chunk_size): ...
