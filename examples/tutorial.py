"""The forward pass of attention in Triton, with a bug. docs/tutorial.md finds and mends it."""

import torch
import triton
import triton.language as tl


@triton.jit
def forward(Q, K, V, Out, scale, tq, tk, heads, D: tl.constexpr, BLOCK: tl.constexpr):
    tiles = tl.cdiv(tq, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    batch, head = program // tiles // heads, program // tiles % heads
    queries = program % tiles * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels = tl.arange(0, D)[None, :]
    rows = ((batch * tq + queries) * heads + head) * D + channels
    q = tl.load(Q + rows, mask=queries < tq, other=0.0)

    top = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    o = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, tk, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at = ((batch * tk + keys[:, None]) * heads + head) * D + channels
        k = tl.load(K + at, mask=keys[:, None] < tk, other=0.0)
        v = tl.load(V + at, mask=keys[:, None] < tk, other=0.0)
        s = tl.dot(q, tl.trans(k)) * scale
        new_top = tl.maximum(top, tl.max(s, 1))
        p = tl.exp(s - new_top[:, None])
        fade = tl.exp(top - new_top)
        total = total * fade + tl.sum(p, 1)
        o = o * fade[:, None] + tl.dot(p.to(v.dtype), v)
        top = new_top
    o = o / tl.where(total > 0, total, 1.0)[:, None]
    tl.store(Out + rows, o.to(q.dtype), mask=queries < tq)


def attention(q, k, v):
    """q is [batch, tq, heads, d]; k and v are [batch, tk, heads, d]."""
    batch, tq, heads, d = q.shape
    assert q.dtype == k.dtype == v.dtype == torch.float16
    assert k.shape == v.shape and k.shape[2] == heads and d in (32, 64, 128)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    o = torch.empty_like(q)
    grid = (batch * heads * triton.cdiv(tq, 64),)
    forward[grid](q, k, v, o, d**-0.5, tq, k.shape[1], heads, d, BLOCK=64)
    return o
