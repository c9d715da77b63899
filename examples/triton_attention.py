"""FlashAttention-2 in Triton, forward and backward, with its limits declared.

    attncheck verify examples/triton_attention.py:attention

Without a GPU, set TRITON_INTERPRET=1 and add --dtype fp16: Triton's interpreter lacks bf16.
"""

import torch
import triton
import triton.language as tl

import attncheck

BLOCK = tl.constexpr(64)
# Triton would compile anew whenever one of these is 1 or a multiple of 16.
jit = triton.jit(do_not_specialize=["tq", "tk", "hq", "hkv", "diagonal"])


@triton.jit
def locate(length, heads):
    """This program's batch, head and first token. A grid's first size alone can pass 65535."""
    tiles = tl.cdiv(length, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    return program // tiles // heads, program // tiles % heads, program % tiles * BLOCK


@triton.jit
def tile(x, b, h, tokens, length, heads, D: tl.constexpr):
    """Pointers to some tokens of a dense [b, t, h, d] tensor, and which of them exist."""
    rows = (b * length + tokens[:, None]) * heads + h
    return x + rows * D + tl.arange(0, D)[None, :], tokens[:, None] < length


@triton.jit
def load(x, b, h, tokens, length, heads, D: tl.constexpr):
    pointers, exists = tile(x, b, h, tokens, length, heads, D)
    return tl.load(pointers, mask=exists, other=0.0)


@triton.jit
def store(x, values, b, h, tokens, length, heads, D: tl.constexpr):
    pointers, exists = tile(x, b, h, tokens, length, heads, D)
    tl.store(pointers, values.to(x.dtype.element_ty), mask=exists)


@triton.jit
def scores(q, k, queries, keys, scale, tk, diagonal):
    visible = (keys[None, :] <= queries[:, None] + diagonal) & (keys[None, :] < tk)
    return tl.where(visible, tl.dot(q, tl.trans(k)) * scale, -float("inf"))


@jit
def forward(Q, K, V, Out, Top, Sum, scale, tq, tk, hq, hkv, diagonal, D: tl.constexpr):
    b, h, first = locate(tq, hq)
    queries = first + tl.arange(0, BLOCK)
    q = load(Q, b, h, queries, tq, hq, D)
    top = tl.full([BLOCK], -3e38, tl.float32)  # finite, for a row that sees no key
    total = tl.zeros([BLOCK], tl.float32)
    o = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, tl.minimum(tk, first + BLOCK + diagonal), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = load(K, b, h // (hq // hkv), keys, tk, hkv, D)
        v = load(V, b, h // (hq // hkv), keys, tk, hkv, D)
        s = scores(q, k, queries, keys, scale, tk, diagonal)
        new_top = tl.maximum(top, tl.max(s, 1))
        p = tl.exp(s - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        o = o * shrink[:, None] + tl.dot(p.to(v.dtype), v)
        top = new_top
    total = tl.where(total > 0, total, 1.0)
    store(Out, o / total[:, None], b, h, queries, tq, hq, D)
    rows = (b * tq + queries) * hq + h
    tl.store(Top + rows, top, mask=queries < tq)
    tl.store(Sum + rows, total, mask=queries < tq)


@triton.jit
def weights(s, do, v, Top, Sum, Delta, rows, exists):
    """P, and dS = P (dO V^T - delta)."""
    top = tl.load(Top + rows, mask=exists, other=float("inf"))
    total = tl.load(Sum + rows, mask=exists, other=1.0)
    delta = tl.load(Delta + rows, mask=exists, other=0.0)
    p = tl.exp(s - top[:, None]) / total[:, None]
    return p, p * (tl.dot(do, tl.trans(v)) - delta[:, None])


@jit
def backward_q(Q, K, V, DO, Top, Sum, Delta, DQ, scale, tq, tk, hq, hkv, diagonal, D: tl.constexpr):
    b, h, first = locate(tq, hq)
    queries = first + tl.arange(0, BLOCK)
    q = load(Q, b, h, queries, tq, hq, D)
    do = load(DO, b, h, queries, tq, hq, D)
    dq = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, tl.minimum(tk, first + BLOCK + diagonal), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = load(K, b, h // (hq // hkv), keys, tk, hkv, D)
        v = load(V, b, h // (hq // hkv), keys, tk, hkv, D)
        s = scores(q, k, queries, keys, scale, tk, diagonal)
        _, ds = weights(s, do, v, Top, Sum, Delta, (b * tq + queries) * hq + h, queries < tq)
        dq += tl.dot(ds.to(k.dtype), k)
    store(DQ, dq * scale, b, h, queries, tq, hq, D)


@jit
def backward_kv(
    Q, K, V, DO, Top, Sum, Delta, DK, DV, scale, tq, tk, hq, hkv, diagonal, D: tl.constexpr
):
    b, kv_head, first = locate(tk, hkv)
    keys = first + tl.arange(0, BLOCK)
    k = load(K, b, kv_head, keys, tk, hkv, D)
    v = load(V, b, kv_head, keys, tk, hkv, D)
    dk = tl.zeros([BLOCK, D], tl.float32)
    dv = tl.zeros([BLOCK, D], tl.float32)
    for member in range(hq // hkv):
        h = kv_head * (hq // hkv) + member
        for start in range(tl.maximum(0, first - diagonal), tq, BLOCK):
            queries = start + tl.arange(0, BLOCK)
            q = load(Q, b, h, queries, tq, hq, D)
            do = load(DO, b, h, queries, tq, hq, D)
            s = scores(q, k, queries, keys, scale, tk, diagonal)
            p, ds = weights(s, do, v, Top, Sum, Delta, (b * tq + queries) * hq + h, queries < tq)
            dv += tl.dot(tl.trans(p.to(do.dtype)), do)
            dk += tl.dot(tl.trans(ds.to(q.dtype)), q)
    store(DK, dk * scale, b, kv_head, keys, tk, hkv, D)
    store(DV, dv, b, kv_head, keys, tk, hkv, D)


def grid(x):
    b, t, h, _ = x.shape
    return (b * h * triton.cdiv(t, BLOCK.value),)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, scale):
        (_, tq, hq, d), (_, tk, hkv, _) = q.shape, k.shape
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        o = torch.empty_like(q)
        top, total = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
        # Query i sees the keys up to i + diagonal.
        ctx.sizes = (scale, tq, tk, hq, hkv, tk - tq if causal else tk, d)
        forward[grid(q)](q, k, v, o, top, total, *ctx.sizes)
        ctx.save_for_backward(q, k, v, o, top, total)
        return o

    @staticmethod
    def backward(ctx, do):
        q, k, v, o, top, total = ctx.saved_tensors
        do = do.contiguous()
        given = (q, k, v, do, top, total, (do.float() * o.float()).sum(-1))
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        backward_q[grid(q)](*given, dq, *ctx.sizes, num_stages=2)
        backward_kv[grid(k)](*given, dk, dv, *ctx.sizes, num_stages=2)
        return dq, dk, dv, None, None


@attncheck.declare(
    dtypes=["fp16", "bf16"], domain="d=16,32,64,128 dv=d mixed=0", deterministic="all"
)
def attention(q, k, v, causal=False, scale=None):
    return Attention.apply(q, k, v, causal, q.shape[-1] ** -0.5 if scale is None else scale)
