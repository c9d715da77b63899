"""Cosine attention as people write it in PyTorch, against the reference's bound."""

import pytest
import torch
import torch.nn.functional as F

import attncheck

HERE = {"op": "cosine_attention", "profile": "unfused", "in_process": True, "device": "host"}


def unfused(q, k, v, causal, scale, groups=1, mask=None, bias=None):
    """One operation at a time, each rounded to the dtype of the inputs."""
    q, k = (F.normalize(x.unflatten(-1, (groups, -1)), dim=-1).flatten(-2) for x in (q, k))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * scale
    tq, tk = scores.shape[-2:]
    hidden = ~torch.ones(tq, tk, dtype=torch.bool).tril(tk - tq if causal else tk)
    if mask is not None:
        hidden = hidden | ~mask
    if bias is not None:
        scores, hidden = scores + bias, hidden | bias.isinf()
    weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
    return (weights.masked_fill(hidden, 0) @ v).transpose(1, 2)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "keys",
    [
        "hq=2 tq=70 tk=50 d=64 causal=bottom_right",
        "hq=3 hkv=1 tq=33 d=96 groups=3 scale=1 inputs=offset",
        "hq=2 tq=40 d=88 scale=2 inputs=dominant",
        "b=2 hq=2 tq=40 d=32 scale=2 mask=keys bias=per_head bias_inf=yes gain=300",
    ],
)
def test_plain_pytorch_fits_the_unfused_profile(dtype, keys):
    result = attncheck.repro(unfused, f"cosine_attention dtype={dtype} {keys}", **HERE)
    assert result.ok, result


def test_the_epsilon_of_normalize_vanishes_in_fp16():
    case = "cosine_attention tq=9 d=16 inputs=zeros dtype="
    assert attncheck.repro(unfused, case + "bf16", **HERE).ok
    result = attncheck.repro(unfused, case + "fp16", **HERE)
    assert [failure.symptom for failure in result.failures] == ["not_finite"]
