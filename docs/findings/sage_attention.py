"""Shows the faults of SageAttention's sageattn in docs/findings.md, on a GPU."""

import torch
from isolation import main
from sageattention import sageattn


def qkv(b=1, h=1, t=64, dtype=torch.float16):
    return [torch.randn(b, h, t, 64, device="cuda").to(dtype) for _ in range(3)]


def overwrites_k():
    q, k, v = qkv()
    before = k.clone()
    sageattn(q, k, v)
    print(f"{(k != before).sum()} of {k.numel()} elements of K have changed")


def tail():
    """V is 1, so every output is 1."""
    for t in (64, 65):
        q, k, v = qkv(t=t)
        print(f"with {t} keys the mean output is {sageattn(q, k, v * 0 + 1).mean():.3f}")


def other_head_dim_of_v():
    q, k, v = qkv()
    print(f"the output has {sageattn(q, k, v[..., :16]).shape[-1]} channels, and V has 16")


def far_head():
    """The third head of Q starts past 2^31 elements."""
    q, k, v = qkv(h=3, t=1)
    far = q.new_empty(2 * 1431656984 + 64).as_strided(q.shape, (0, 1431656984, 64, 1)).copy_(q)
    print(f"off by {(sageattn(far, k.clone(), v) - sageattn(q, k, v)).abs().max():.2g}")


def values_of_size(size):
    """bf16 has the range of fp32, but V is cast to fp16."""
    q, k, v = qkv(dtype=torch.bfloat16)
    print(f"the mean output is {sageattn(q, k, v * 0 + size).mean():.2g}, and should be {size}")


FINDINGS = {
    "overwrites-k": overwrites_k,
    "tail": tail,
    "other-head-dim": other_head_dim_of_v,
    "far-head": far_head,
    "large-values": lambda: values_of_size(1e5),
    "small-values": lambda: values_of_size(1e-9),
    "many-sequences": lambda: sageattn(*qkv(b=65536, t=2)),
    "many-heads": lambda: sageattn(*qkv(h=65536, t=2)),
}

if __name__ == "__main__":
    main(FINDINGS)
