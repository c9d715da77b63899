"""Shows the fault of mamba-ssm in docs/findings.md. It needs no attncheck."""

import torch
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

# The inputs are 0 and nothing decays, so the state stays at 1. A chunk has 64 tokens.
for length in (65, 64):
    zeros = torch.zeros(1, length, 1, 16)
    _, final, varlen = mamba_chunk_scan_combined(
        *(zeros, zeros[..., 0], torch.zeros(1), zeros, zeros, 64),
        initial_states=torch.ones(1, 1, 16, 16),
        cu_seqlens=torch.tensor([0, length]),
        return_final_states=True,
        return_varlen_states=True,
    )
    print(f"{length} tokens: final_states is {final.max()}, and varlen_states is {varlen.max()}")
