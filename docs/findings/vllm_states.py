"""Shows the faults of vLLM's recurrent Triton kernels in docs/findings.md. It needs no attncheck.

Each line prints a difference that should be 0. Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.third_party.flash_linear_attention.ops.fused_recurrent import (
    fused_recurrent_gated_delta_rule,
)
from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
    fused_sigmoid_gating_delta_rule_update,
)

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def convolution_with_uneven_lengths():
    """Without num_accepted_tokens, a sequence shorter than max_query_len gets a wrong state."""
    x, pool = torch.randn(3, 16), torch.randn(3, 16, 3)
    want = torch.cat([pool[2, :, 1:], x[2, :, None]], 1)
    causal_conv1d_update(
        x,
        pool,
        torch.randn(16, 4),
        conv_state_indices=ints(1, 2),
        query_start_loc=ints(0, 2, 3),
        max_query_len=2,
    )
    return (pool[2] - want).abs().max()


def kda(a, beta, q, k, v, pool, slots):
    rate, bias = torch.zeros(1), torch.zeros(1, q.shape[-1])
    return fused_sigmoid_gating_delta_rule_update(
        rate, a, beta, bias, q, k, v, initial_state=pool, ssm_state_indices=slots, is_kda=True
    )[0]


def kda_second_token():
    """The pointer into `a` moves by HV for each token, and should move by HV * K."""
    a, q, k, v = torch.randn(4, 1, 2, 1, 16)
    inputs, pool = (a, torch.randn(1, 2, 1), q, k / 4, v), torch.randn(3, 1, 16, 16)
    together = kda(*inputs, pool.clone(), ints(1, 2)[None])
    in_turn = [kda(*(x[:, t : t + 1] for x in inputs), pool, ints(1)) for t in range(2)]
    return (together - torch.cat(in_turn, 1)).abs().max()


def kda_reads_past_its_gates():
    """`a` and dt_bias are loaded without a mask, up to the next power of 2."""
    q, k, v = torch.randn(3, 1, 1, 1, 24)
    memory, beta, pool = torch.zeros(32), torch.randn(1, 1, 1), torch.randn(2, 1, 24, 24)
    a = memory[:24].view(1, 1, 1, 24)
    before = kda(a, beta, q, k, v, pool.clone(), ints(1))
    memory[24:] = torch.nan
    return (kda(a, beta, q, k, v, pool, ints(1)) - before).abs().max()


def initial_state_by_token():
    """Without ssm_state_indices, a sequence starts from the state numbered as its first token."""
    q, k, v = torch.randn(3, 1, 4, 1, 16)
    g, beta = -torch.rand(1, 4, 1), torch.rand(1, 4, 1)
    states = torch.randn(3, 1, 16, 16)[:2]  # the third keeps the stray read inside the allocation
    inputs, options = (q, k / 4, v, g, beta), {"inplace_final_state": False}
    packed, _ = fused_recurrent_gated_delta_rule(
        *inputs, initial_state=states, cu_seqlens=ints(0, 2, 4), **options
    )
    alone, _ = fused_recurrent_gated_delta_rule(
        *(x[:, 2:] for x in inputs), initial_state=states[1:], **options
    )
    return (packed[:, 2:] - alone).abs().max()


for check in (
    convolution_with_uneven_lengths,
    kda_second_token,
    kda_reads_past_its_gates,
    initial_state_by_token,
):
    print(f"{check.__name__}: {check():.3g}")
