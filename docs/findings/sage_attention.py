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


def compare(q, k, v, **options):
    scale = options.get("sm_scale", 0.125)
    scores = q.double() @ k.double().mT * scale
    want = scores.softmax(-1) @ v.double()
    o = sageattn(q, k.clone(), v, **options)
    print(f"{o.isnan().sum()} NaN; off by {(o - want).abs().max():.2g} of {want.abs().max():.2g}")


def scaled(factors, dtype=torch.bfloat16):
    compare(*(x * factor for x, factor in zip(qkv(dtype=dtype), factors, strict=True)))


FINDINGS = {
    "overwrites-k": overwrites_k,
    "tail": tail,
    "one-key": lambda: compare(*qkv(t=1)),
    "scale-0": lambda: compare(*qkv(), sm_scale=0.0),
    "large-values": lambda: scaled((1, 1, 1e5)),
    "small-values": lambda: scaled((1, 1, 1e-9)),
    "many-sequences": lambda: compare(*qkv(b=65536, t=2)),
    "many-heads": lambda: compare(*qkv(h=65536, t=2)),
}

if __name__ == "__main__":
    main(FINDINGS)
