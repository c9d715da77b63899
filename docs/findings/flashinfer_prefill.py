"""Shows the faults of FlashInfer's single_prefill_with_kv_cache in docs/findings.md, on Hopper."""

import torch
from flashinfer import single_prefill_with_kv_cache as prefill

torch.set_default_device("cuda")


def full(tokens, value, dtype=torch.bfloat16):
    return torch.full((tokens, 1, 128), value).to(dtype)


def row_without_keys():
    """The first query sees no key."""
    o = prefill(full(2, 0.0), full(1, 0.0), full(1, 192.0), causal=True)
    return f"the first row is {o[0, 0, 0]}, and should be 0"


def very_negative_scores():
    """Each q·k is -131,072, and all keys weigh the same."""
    o = prefill(full(1, 32.0), full(11, -32.0), full(11, 1.0))
    return f"the output is {o[0, 0, 0]}, and should be 1"


def scale_0():
    o = prefill(full(1, 1.0), full(1, 1.0), full(1, 1.0), sm_scale=0.0)
    return f"the output is {o[0, 0, 0]}, and should be 1"


def other_dtype_of_v():
    """V is the start of a longer tensor, so that what is read past its end is memory of ours."""
    dtypes = torch.float16, torch.float32, torch.float8_e4m3fn
    found = {x: prefill(full(1, 0.0), full(1, 0.0), full(4, 1.0, x)[:1]) for x in dtypes}
    return "; ".join(f"{x} gives {o[0, 0, 0]}" for x, o in found.items()) + ", and each should be 1"


for check in (row_without_keys, very_negative_scores, scale_0, other_dtype_of_v):
    print(f"{check.__name__}: {check()}")
