"""PyTorch functions for pools, convolutions and merges, with serving stacks' parameter names."""

import itertools

import torch
import torch.nn.functional as F


def _sequences(x, offsets):
    """The batch entry and the tokens of each sequence of [b, t, ...]."""
    if offsets is None:
        return [(b, range(x.shape[1])) for b in range(len(x))]
    return [(0, range(*pair)) for pair in itertools.pairwise(offsets)]


def _decode(step, o, pool, indices, accepted, offsets, padding):
    for n, (b, tokens) in enumerate(_sequences(o, offsets)):
        slots = indices[n].reshape(-1).tolist()
        start = slots[0 if accepted is None else accepted[n] - 1]
        if start == padding:
            continue
        state = pool[start].double()
        for i, t in enumerate(tokens):
            state, o[b, t] = step(state, b, t)
            pool[start if accepted is None else slots[i]] = state
    return o


def like_vllm_delta(
    A_log,
    a,
    b,
    dt_bias,
    q,
    k,
    v,
    beta=1.0,
    scale=None,
    initial_state=None,
    inplace_final_state=True,
    cu_seqlens=None,
    ssm_state_indices=None,
    num_accepted_tokens=None,
    use_qk_l2norm_in_kernel=False,
    is_kda=False,
):
    """States are [hv, dv, d], and slot 0 is padding."""
    q, k = (x.double().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    g = F.softplus(a.double() + dt_bias, beta, threshold=700)
    decay = (-A_log.double().exp()[:, None] * (g if is_kda else g[..., None])).exp()
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    def step(state, n, t):
        state = state * decay[n, t, :, None]
        error = v[n, t] - torch.einsum("hvk,hk->hv", state, k[n, t])
        state = state + torch.einsum("h,hv,hk->hvk", b[n, t].double().sigmoid(), error, k[n, t])
        return state, scale * torch.einsum("hvk,hk->hv", state, q[n, t])

    o = v.new_empty(v.shape)
    pool = initial_state, ssm_state_indices, num_accepted_tokens
    return _decode(step, o, *pool, cu_seqlens, 0), initial_state


def plain_kda(q, k, v, g, beta, initial_state, state_indices):
    """States are [hv, d, dv], and -1 is padding."""
    q, k = (x.double().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))

    def step(state, n, t):
        state = state * g[n, t, :, :, None].double().exp()
        error = v[n, t] - torch.einsum("hkv,hk->hv", state, k[n, t])
        state = state + torch.einsum("h,hk,hv->hkv", beta[n, t].double(), k[n, t], error)
        return state, torch.einsum("hkv,hk->hv", state, q[n, t]) * q.shape[-1] ** -0.5

    return _decode(step, v.new_empty(v.shape), initial_state, state_indices, None, None, -1)


def state_update(
    state,
    x,
    dt,
    A,
    B,
    C,
    D,
    dt_bias,
    z=None,
    dt_softplus=False,
    state_batch_indices=None,
    pad_slot_id=-1,
    out=None,
    num_accepted_tokens=None,
    cu_seqlens=None,
):
    if state.dim() == 3:  # Mamba-1 has one head
        state, x, dt, B, C, out = (y[:, None] for y in (state, x, dt, B, C, out))
        z = z if z is None else z[:, None]
    B, C = (y.double().repeat_interleave(x.shape[1] // y.shape[1], 1) for y in (B, C))
    dt = dt.double() + dt_bias
    dt = F.softplus(dt, threshold=700) if dt_softplus else dt

    def step(s, b, t):
        i = b + t  # one of them is 0
        s = s * (dt[i, ..., None] * A).exp() + torch.einsum("hp,hn->hpn", dt[i] * x[i], B[i])
        y = torch.einsum("hpn,hn->hp", s, C[i]) + D * x[i].double()
        return s, y if z is None else y * F.silu(z[i].double())

    o = out[:, None] if cu_seqlens is None else out[None]
    _decode(step, o, state, state_batch_indices, num_accepted_tokens, cu_seqlens, pad_slot_id)


def _convolved(row, weight, bias, activation):
    """`row` is [d, width - 1 + t]."""
    bias = bias if bias is None else bias.double()
    y = F.conv1d(row.double(), weight.double()[:, None], bias, groups=len(weight))
    return F.silu(y) if activation == "silu" else y


def conv_prefill(
    x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation=None
):
    o = torch.empty_like(x)
    for n, (_, tokens) in enumerate(_sequences(x, query_start_loc)):
        if tokens and (slot := cache_indices[n]) >= 0:
            row = torch.cat([conv_states[slot] * has_initial_state[n], x[:, tokens]], 1)
            o[:, tokens] = _convolved(row, weight, bias, activation).to(o.dtype)
            conv_states[slot] = row[:, len(tokens) :]
    return o


def conv_decode(
    x,
    conv_state,
    weight,
    bias=None,
    activation=None,
    conv_state_indices=None,
    num_accepted_tokens=None,
    null_block_id=0,
):
    """It leaves its result in x."""
    past = weight.shape[1] - 1
    for n, own in enumerate(x if x.dim() == 3 else x[..., None]):
        if own.shape[1] and (slot := conv_state_indices[n]) != null_block_id:
            first = 0 if num_accepted_tokens is None else num_accepted_tokens[n] - 1
            row = torch.cat([conv_state[slot, :, first : first + past], own], 1)
            kept = row[:, -past:] if num_accepted_tokens is None else row[:, 1:]
            conv_state[slot, :, : kept.shape[1]] = kept
            own[...] = _convolved(row, weight, bias, activation)
    return x


def merge_all(v, s):
    s = s.double().masked_fill(s.isinf(), -torch.inf)
    o = torch.einsum("bnh,bnhd->bhd", s.softmax(1).nan_to_num(), v.double())
    return o.to(v.dtype), s.logsumexp(1).float()


def merge_into(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None):
    """The LSEs are [h, rows]."""
    lses = torch.stack([prefix_lse.T, suffix_lse.T], 1)
    output[...], lse = merge_all(torch.stack([prefix_output, suffix_output], 1), lses)
    if output_lse is not None:
        output_lse[...] = lse.T


def merge_in_base_2(v_a, s_a, v_b, s_b):
    ln_2 = torch.tensor(2.0, dtype=torch.float64).log()
    o, lse = merge_all(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1).double() * ln_2)
    return o, (lse / ln_2).float()
