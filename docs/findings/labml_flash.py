"""Shows the faults of labml's Triton flash attention in docs/findings.md, on a GPU."""

import torch
from isolation import main
from labml_nn.transformers.flash import attention


def run(b, h, size=1.0):
    q, k, v = (size * torch.randn(b, h, t, 64, device="cuda").bfloat16() for t in (1, 17, 17))
    o = attention(q, k, v, False, 0.125)
    print(f"{o.isnan().sum()} of {o.numel()} elements are NaN")


FINDINGS = {
    "many-sequences": lambda: run(65536, 1),
    "many-heads": lambda: run(1, 65536),
    "large-scores": lambda: run(16, 1, size=133120.0),
}

if __name__ == "__main__":
    main(FINDINGS)
