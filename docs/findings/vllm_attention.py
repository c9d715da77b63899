"""Shows the faults of vLLM's Triton attention kernels in docs/findings.md. It needs no attncheck.

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
T, D = 32, 64  # one sequence of one head, in one page
ZEROS = torch.zeros(T, 1, D, dtype=torch.float16)  # as Q and K: all visible keys weigh the same


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def unified(v, causal, window=(-1, -1), q=ZEROS, keys=T, out=None, **options):
    out = torch.empty_like(q) if out is None else out
    unified_attention(
        *(q, ZEROS[None], v[None], out, ints(0, len(q)), len(q), ints(keys), keys),
        *(1.0, causal, window, ints(0)[None], 0, None, None, None),
        **options,
    )
    return out[:, 0, 0]


def two_sided_window():
    """V is 1, so every output is 1."""
    o = unified(ZEROS + 1, causal=False, window=(7, 7))
    return f"rows 0, 1, 8 and 15 are {o[[0, 1, 8, 15]].tolist()}, and should be 1"


def image_wider_than_window():
    """All tokens are one image, so they all see each other. V is 1."""
    o = unified(ZEROS + 1, causal=True, window=(7, 0), mm_prefix_range=ints(0, T - 1)[None, None])
    return f"the last row is {o[-1]}, and should be 1"


def alibi_with_sinks():
    """The same token, at the end of a prompt and as a decoding step. V is 1."""
    options = {"causal": True, "alibi_slopes": torch.ones(1), "sinks": torch.zeros(1)}
    prompt, step = (unified(ZEROS + 1, q=q, **options)[-1] for q in (ZEROS, ZEROS[:1]))
    return f"the last row is {prompt} in a prompt, and {step} as a decoding step"


def row_without_keys():
    o = unified(ZEROS + 1, causal=True, q=ZEROS[:2], keys=1)
    return f"the first row is {o[0]}, and should be 0"


def other_head_dim_of_v():
    """V is 1. Its rows are half as wide as Q's, or twice as wide, in a buffer of zeros."""
    written = []
    for width in (D // 2, 2 * D):
        buffer = torch.zeros(T, 1, 2 * D, dtype=torch.float16)
        unified((buffer + 1)[..., :width], causal=True, out=buffer[..., :width])
        written.append(f"{buffer[0].count_nonzero()} channels are written for a dv of {width}")
    return ", and ".join(written)


def strided_channels():
    """Q is 0, with NaN between its elements, and the output has zeros between its own."""
    wide = torch.zeros(2, T, 1, 2 * D, dtype=torch.float16)
    wide[0, ..., 1::2] = torch.nan
    o = unified(ZEROS + 1, causal=True, q=wide[0, ..., ::2], out=ZEROS.clone())
    unified(ZEROS + 1, causal=True, out=wide[1, ..., ::2])
    return f"a strided Q gives {o[0]}; {wide[1, ..., 1::2].count_nonzero()} gaps of O are written"


def alibi_with_window():
    """V is the key's position, and the window is the query and the key before it."""
    v = ZEROS + torch.arange(T)[:, None, None].half()
    caches = ZEROS.view(1, 1, D // 8, T, 8), ZEROS.view(1, 1, D, T)  # not read: there is no prefix
    last = []
    for slopes in (None, torch.tensor([1e-6])):
        out, one = torch.empty_like(v), torch.ones(1)
        context_attention_fwd(
            *(ZEROS, ZEROS, v, out, "auto", *caches, ints(0)[None], ints(0, T), ints(T), T, T),
            *(one, one),
            alibi_slopes=slopes,
            sliding_window=2,
        )
        last.append(out[-1, 0, 0])
    return f"the last row is {last[0]} without ALiBi, and {last[1]} with a slope of 1e-6"


def decode_wide_groups():
    """48 query heads share two KV heads, whose V is 0 and 1."""
    q, o = torch.zeros(2, 1, 48, D, dtype=torch.float16)
    k, v = torch.zeros(2, 1, T, 2, D, dtype=torch.float16)
    v[:, :, 1] = 1
    lse, partial = torch.empty(1, 48), torch.empty(1, 48, 1, D + 1)
    decode_attention_fwd(q, k, v, o, lse, ints(0)[None], ints(T), partial, 1, 1.0, page_size=T)
    wrong = (o[0, :, 0] != torch.arange(48) // 24).nonzero().flatten()
    return f"the heads {wrong.tolist()} read the wrong KV head"


for check in (
    two_sided_window,
    image_wider_than_window,
    alibi_with_sinks,
    row_without_keys,
    other_head_dim_of_v,
    strided_channels,
    alibi_with_window,
    decode_wide_groups,
):
    print(f"{check.__name__}: {check()}")
