"""Shows each FlashAttention fault of docs/findings.md with flash-attn-4 alone, on a GPU.

python docs/findings/flash_attn_4.py          all of them, each in a process of its own
python docs/findings/flash_attn_4.py NAME...  some
"""

import torch
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from isolation import main


def randn(tokens):
    return torch.randn(1, tokens, 2, 64, device="cuda").bfloat16()


def spoiled(x):
    return f"{(~x.isfinite()).sum()} of {x.numel()}"


def scales():
    for scale in (0.2, 0.0, -0.2):
        o, _ = flash_attn_func(*map(randn, (37, 37, 37)), softmax_scale=scale, return_lse=True)
        print(f"scale {scale}: {spoiled(o)} not finite", end="; ")
    print()


def large_scores():
    """All scores are equal, so o should be V."""
    for value in (128, 133120):
        q, k, v = (randn(tokens).fill_(value) for tokens in (8, 167, 167))
        o, lse = flash_attn_func(q, k, v, causal=True, return_lse=True)
        print(f"inputs of {value}: o {o[0, 0, 0, 0]:g}, LSE {lse[0, 0, 0]:g}", end="; ")
    print()


def unused_queries():
    """Of 64 queries, 40 are used."""
    used = [torch.tensor([n], dtype=torch.int32, device="cuda") for n in (40, 64)]
    for padding in (0.0, torch.nan):
        q, k, v, do = (randn(64) for _ in range(4))
        q[:, 40:] = do[:, 40:] = padding
        leaves = [x.requires_grad_() for x in (q, k, v)]
        o, _ = flash_attn_varlen_func(
            *leaves, seqused_q=used[0], seqused_k=used[1], return_lse=True
        )
        _, dk, dv = torch.autograd.grad(o, leaves, do)
        print(f"padding of {padding}: dk {spoiled(dk)}, dv {spoiled(dv)} not finite", end="; ")
    print()


FINDINGS = {
    "fa4-scale": scales,
    "fa4-large-scores": large_scores,
    "fa4-unused-queries": unused_queries,
}

if __name__ == "__main__":
    main(FINDINGS)
