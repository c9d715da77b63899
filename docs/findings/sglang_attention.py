"""Shows the fault of SGLang's Triton attention in docs/findings.md. It needs no attncheck.

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
from sglang.kernels.ops.attention.extend_attention import (
    extend_attention_fwd,
    extend_attention_fwd_unified,
)

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
T = 64
q, k, v, usual, unified = torch.randn(5, T, 1, 64, dtype=torch.float16)
whole, empty, slots = torch.tensor([0, T]), torch.tensor([0, 0]), torch.arange(T)

# The two kernels serve the same prefill, without and with --enable-deterministic-inference.
for length in (-1, 16):
    options = {"xai_temperature_len": length}
    extend_attention_fwd(
        q, k, v, usual, k, v, whole, empty, slots, None, True, None, T, 1.0, 1.0, **options
    )
    extend_attention_fwd_unified(
        q, unified, k, v, 1.0, 1.0, whole, whole, slots, empty[:1], T, **options
    )
    print(f"xai_temperature_len={length}: they differ by {(usual - unified).abs().max():.3g}")
