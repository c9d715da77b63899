"""Shows the faults of SGLang's and FlashInfer's merges and convolution in docs/findings.md."""

import torch
from flashinfer.triton.cascade import merge_state
from sglang.kernels.ops.attention.merge_state import merge_state_triton
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

# Both parts are empty. vLLM's merge gives 0, and an LSE of -inf.
o, lse = torch.zeros(1, 1, 16), torch.full((1, 1), -torch.inf)
for merge in (merge_state_triton, merge_state):
    merged, merged_lse = merge(o, lse, o, lse)
    print(f"{merge.__name__}: o is {merged.max()}, and the LSE is {merged_lse.max()}")

# SGLang's decoding kernel multiplies for widths up to 4, and does not refuse a larger one.
for width in (4, 5):
    weight = torch.arange(1.0, width + 1).repeat(16, 1)
    pool, slots = torch.ones(1, 16, width - 1), torch.zeros(1, dtype=torch.int32)
    y = causal_conv1d_update(torch.ones(1, 16), pool, weight, conv_state_indices=slots)
    print(f"width {width}: {y.max()}, and should be {weight[0].sum()}")
