"""Plain functions under the parameter names of serving libraries. `fault` switches a bug on."""

import torch


def attend(q, k, v, seen=None, scale=None, weigh=lambda p: p):
    """One sequence, [t, h, d], in fp32. `seen` broadcasts to [h, tq, tk]. Gives o and the LSE."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    s = s if seen is None else s.masked_fill(~seen, -torch.inf)
    top = s.detach().amax(-1, keepdim=True).nan_to_num(neginf=0) if len(k) else 0
    p = (s - top).exp()
    total = p.sum(-1, keepdim=True)
    o = torch.einsum("hqk,khd->qhd", weigh(p) / total.clamp(min=1e-30), v)
    return o, (top + total.log())[..., 0]


def behind(tq, tk):
    return torch.arange(tk - tq, tk)[:, None] - torch.arange(tk)


def windowed(q, k_cache, v_cache, block_table, cache_seqlens, window_left=-1, fault=False):
    rows = []
    for x, pages, n in zip(q, block_table.long(), cache_seqlens.tolist(), strict=True):
        first = max(n - len(x) - window_left, 0) if window_left >= 0 else 0
        first = first // 32 * 32 if fault else first
        k, v = (y[pages].flatten(0, 1)[first:n] for y in (k_cache, v_cache))
        rows.append(attend(x, k, v, (behind(len(x), len(k)) <= window_left) | (window_left < 0))[0])
    return torch.stack(rows).to(q.dtype)


def tree(q, k, v, mask, positions, window_left=-1, fault=False):
    tq, tk = q.shape[1], k.shape[1]
    place = torch.arange(tk).repeat(len(q), 1)
    if not fault:
        place[:, tk - tq :] = positions
    near = (place[:, tk - tq :, None] - place[:, None] <= window_left) | (window_left < 0)
    return torch.stack([attend(*x)[0] for x in zip(q, k, v, mask & near[:, None], strict=True)])


def csr_decode(q, k, v, kv_indptr, kv_indices, kv_last_page_len, kv_layout="NHD", fault=False):
    if kv_layout == "HND":
        k, v = (x.transpose(1, 2) for x in (k, v))
    rows, lists = [], kv_indices.long().split(kv_indptr.diff().tolist())
    for x, pages, last in zip(q, lists, kv_last_page_len.tolist(), strict=True):
        n = max(len(pages) - 1, 0) * k.shape[1] + (k.shape[1] if fault else last)
        rows.append(attend(x[None], *(y[pages].flatten(0, 1)[:n] for y in (k, v)))[0])
    return torch.cat(rows)


def split_mla(q_nope, q_pe, ckv_cache, kpe_cache, sm_scale, fault=False):
    assert all(x.is_contiguous() for x in (q_nope, q_pe, ckv_cache, kpe_cache))
    q = torch.cat([q_nope, q_pe * (not fault)], -1)
    k = torch.cat([ckv_cache, kpe_cache], -1)[:, :, None]
    tensors = zip(q, k, ckv_cache[:, :, None], strict=True)
    return torch.stack([attend(*x, scale=sm_scale)[0] for x in tensors])


def sparse_mla(q, kv, indices, sm_scale, d_v=512, topk_length=None, fault=False):
    """As FlashMLA's, it returns the largest score before the LSE."""
    valid = (indices >= 0) | fault
    if topk_length is not None:
        valid &= torch.arange(indices.shape[-1]) < topk_length[:, None, None]
    seen = ((indices.clamp(min=0)[..., None] == torch.arange(len(kv))) & valid[..., None]).any(2)
    seen = seen.transpose(0, 1).repeat_interleave(q.shape[1] // kv.shape[1], 0)
    o, lse = attend(q, kv, kv[..., :d_v], seen, sm_scale)
    return o, torch.zeros_like(lse.T), lse.T


def to_fp8(p):
    return (p * 256).to(torch.float8_e4m3fn).float() / 256


def fp8(q, k, v, q_descale=None, k_descale=None, v_descale=None, fault=False):
    weigh = to_fp8 if q.element_size() == 1 else lambda p: p

    def descaled(x, by):
        by = torch.ones(len(x), 1) if by is None else by[:, :1] if fault else by
        return x.float() * by.repeat_interleave(x.shape[2] // by.shape[1], 1)[:, None, :, None]

    tensors = zip(*map(descaled, (q, k, v), (q_descale, k_descale, v_descale)), strict=True)
    return torch.stack([attend(*x, weigh=weigh)[0] for x in tensors])


def short_sum(products):
    """Along the last axis, as Hopper's fp8 tensor cores add: 32 in a step, cut to 14 bits."""
    total = products.new_zeros(*products.shape[:-1], 1)
    for step in products.split(32, -1):
        terms = torch.cat([total, step], -1)
        unit = torch.exp2(terms.abs().amax(-1, keepdim=True).clamp(min=1e-30).log2().floor() - 13)
        total = ((terms / unit).trunc() * unit).sum(-1, keepdim=True)
    return total[..., 0]


def on_hopper(q, k, v, q_scale=1.0, k_scale=1.0, v_scale=1.0, fault=False):
    """With its fault, the sum of P V never moves to fp32. There are no groups of heads."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    s = short_sum(q[..., None, :] * k[:, :, None]) * q_scale * k_scale * q.shape[-1] ** -0.5
    p = (s - s.amax(-1, keepdim=True)).exp()
    products = to_fp8(p)[..., None, :] * v.mT[:, :, None]
    o = sum(map(short_sum, [products] if fault else products.split(128, -1)))
    return (o * v_scale / p.sum(-1, keepdim=True)).transpose(1, 2).float(), s.logsumexp(-1).float()


def cut_once_a_step(q, k, v, q_scale=1.0, k_scale=1.0, v_scale=1.0, fault=False):
    """For one query. With its fault, the sum of P V is cut to 14 bits after every 32 keys."""
    q, k, v = (x[0, :, 0].double() for x in (q, k, v))
    s = k @ q[0] * q_scale * k_scale * q.shape[-1] ** -0.5
    p = (s - s.max()).exp()
    total = torch.zeros_like(v[0])
    for step in (to_fp8(p)[:, None] * v).split(32):
        total = total + step.sum(0)
        if fault:
            mantissa, exponent = total.frexp()
            total = torch.ldexp((mantissa * 2**14).trunc(), exponent - 14.0)
    return (total * v_scale / p.sum()).float()[None, None, None]


def int8(q, k, v, fault=False):
    """As SageAttention: K loses its mean, and each head of Q and K has a step of its own."""

    def quantised(x):
        step = x.float().abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / (7 if fault else 127)
        return (x / step).round() * step

    tensors = zip(quantised(q), quantised(k - k.mean(1, keepdim=True)), v, strict=True)
    return torch.stack([attend(*x)[0] for x in tensors])


def with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    causal=False,
    rotary_interleaved=True,
    fault=False,
):
    def rotated(x, positions):
        if rotary_cos is None:
            return x
        pairs = torch.arange(2 * rotary_cos.shape[1])
        first, second = pairs.view(-1, 2).T if rotary_interleaved else pairs.view(2, -1)
        cos, sin = (y[positions, None].float() for y in (rotary_cos, rotary_sin))
        a, b, y = x[..., first].float(), x[..., second].float(), x.clone()
        y[..., first] = (a * cos - b * sin).to(x.dtype)
        y[..., second] = (a * sin + b * cos).to(x.dtype)
        return y

    rows, steps = [], torch.arange(q.shape[1])
    for i, x in enumerate(q):
        n = k_cache.shape[1] if cache_seqlens is None else int(cache_seqlens[i])
        row = i if cache_batch_idx is None else cache_batch_idx[i].item()
        pad = 0 if cache_leftpad is None else cache_leftpad[i].item()
        keys, values = (y[row, pad:].clone() if fault else y[row, pad:] for y in (k_cache, v_cache))
        n -= pad
        if k is not None:
            keys[n + steps], values[n + steps] = rotated(k[i], n + steps), v[i]
            x, n = rotated(x, n + steps * causal), n + len(x)
        rows.append(attend(x, keys[:n], values[:n], (behind(len(x), n) >= 0) | (not causal))[0])
    return torch.stack(rows)


def with_lse(q, k, v, fault=False):
    o, lse = map(torch.stack, zip(*(attend(*x) for x in zip(q, k, v, strict=True)), strict=True))
    return o.to(q.dtype), lse.detach() + 0 * lse if fault else lse
